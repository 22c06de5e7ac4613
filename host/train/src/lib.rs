//! The training loop, checkpoints, ranks, evaluation and generation. It runs no recipe or plugin.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod checkpoint;
mod compact;
mod compute;
mod device_choice;
mod devices;
pub mod doctor;
mod engine;
mod evaluate;
mod export;
mod generate;
mod hardware;
mod objective;
mod optimizer;
mod position;
mod profile;
mod ranks;
mod reference;
mod rehearsal;
mod replica;
mod run;
mod run_folder;
mod saved;
pub mod scores;
mod scoring;
mod snapshot;
mod starting_weights;
mod state;
mod stored;
mod tensors;
mod trained;
mod trainer;

pub use compute::out_of_memory;
pub use device_choice::Devices;
pub use export::{Exporter, Storage};
pub use generate::{Decoding, Generator, Progress, Request, Sampling, Stop};
pub use hardware::{Hardware, KernelChoice, LocalDevice, check_kernels, local_device};
pub use objective::Metrics;
pub use profile::ProfileRow;
pub use ranks::{Place, Report};
pub use run::{Ending, Observer, Outcome, RunOptions, Start, check_fit, run};
pub use saved::best_checkpoint;
pub use starting_weights::inherited_inputs;
pub use stored::Stored;
pub use tensors::open_pickle;
pub use trained::Trained;
pub use trainer::{Gradient, Trainer};
