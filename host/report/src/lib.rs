//! What a run tells of itself: `metrics.jsonl`, TensorBoard's events, and `report.html`.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod brief;
mod chart;
mod curves;
mod events;
mod journal;
mod metrics;
mod page;
mod samples;

pub use journal::Journal;
pub use metrics::{StepMetrics, expert_load, now, read_metrics, record_held_out};
pub use page::{is_report, write_report};
pub use samples::{Answer, record_answers};
