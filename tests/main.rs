//! Tests of whole commands, through the built binary and its committed components.

mod building;
mod corpora;
mod generating;
mod parity;
mod reference;
mod refusals;
mod support;
mod tokenizers;
mod training;
