//! Tests of whole commands, through the built binary and its committed components.

mod building;
mod conversations;
mod corpora;
mod families;
mod founding;
mod generating;
mod gpu;
mod hub;
mod kernels;
mod parity;
mod pictures;
mod ranks;
mod reference;
mod refusals;
mod sharding;
mod stages;
mod support;
mod tables;
mod tokenizers;
mod training;
mod translation;
mod tuning;
