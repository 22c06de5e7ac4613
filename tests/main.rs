//! Tests of whole commands, through the built binary and its committed components.

mod building;
mod compatibility;
mod conversations;
mod corpora;
mod costs;
mod explaining;
mod failures;
mod families;
mod file_forms;
mod founding;
mod generating;
#[cfg(feature = "cuda")]
mod gpu;
mod hostile;
mod hub;
mod interface;
mod kernels;
mod losing_nothing;
mod mistakes;
mod outsiders;
mod parity;
mod pictures;
mod promise;
mod ranks;
mod reference;
mod refusals;
mod reports;
mod scanning;
mod sharding;
mod stages;
mod support;
mod tables;
mod tokenizers;
mod training;
mod translation;
mod tuning;
