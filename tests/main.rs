//! Tests of whole commands, through the built binary and its committed components.

mod building;
mod conversations;
mod corpora;
mod families;
mod generating;
mod hub;
mod parity;
mod pictures;
mod reference;
mod refusals;
mod stages;
mod support;
mod tokenizers;
mod training;
