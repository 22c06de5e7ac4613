//! The training loop, checkpoints, ranks, evaluation and generation. It runs no recipe or plugin.

mod adapter;
mod checkpoint;
mod devices;
pub mod doctor;
mod engine;
mod evaluate;
mod export;
mod generate;
mod hardware;
mod metrics;
mod ranks;
mod rehearsal;
mod run;
mod run_folder;
pub mod scores;
mod starting_weights;
mod state;
mod trained;
mod trainer;

pub use devices::Devices;
pub use engine::out_of_memory;
pub use evaluate::Answer;
pub use generate::{Decoding, Generator, Sampling, Stop};
pub use hardware::{Hardware, KernelChoice, check_kernels};
pub use metrics::{Routing, StepMetrics, read_metrics};
pub use ranks::{Place, Report};
pub use run::{Ending, Observer, Outcome, RunOptions, Start, check_fit, run};
pub use starting_weights::inherited_inputs;
pub use trained::Trained;
pub use trainer::{Gradient, Trainer};
