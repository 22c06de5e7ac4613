//! The training loop, checkpoints, evaluation and generation. It runs no recipe or plugin.

mod checkpoint;
mod engine;
mod evaluate;
mod export;
mod generate;
mod machine;
mod metrics;
mod optimizer;
mod run;
mod run_folder;
mod sampling;
mod starting_weights;
mod trained;
mod trainer;

pub use engine::KernelChoice;
pub use evaluate::Answer;
pub use generate::{Generator, Stop};
pub use machine::Devices;
pub use metrics::StepMetrics;
pub use run::{Ending, Observer, Outcome, RunOptions, Start, run};
pub use sampling::Sampling;
pub use starting_weights::inherited_inputs;
pub use trained::Trained;
pub use trainer::Trainer;
