//! The training loop, checkpoints, evaluation and generation. It runs no recipe or plugin.

mod checkpoint;
mod engine;
mod generate;
mod machine;
mod metrics;
mod optimizer;
mod run;
mod run_folder;
mod sampling;
mod tensor_file;
mod trainer;

pub use engine::KernelChoice;
pub use generate::{Generator, Stop};
pub use machine::Devices;
pub use metrics::StepMetrics;
pub use run::{Ending, Observer, Outcome, RunOptions, Start, run};
pub use sampling::Sampling;
pub use trainer::Trainer;
