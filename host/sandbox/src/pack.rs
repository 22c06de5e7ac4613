//! Turns a core module that was built against the WIT into a component.

use recipec_plan::{Code, Problem, Result};
use wit_component::ComponentEncoder;

pub fn pack(name: &str, module: &[u8]) -> Result<Vec<u8>> {
    let encoder = ComponentEncoder::default().validate(true).module(module);
    encoder.and_then(|mut encoder| encoder.encode()).map_err(|error| {
        Problem::error(Code::NotAComponent, format!("cannot make a component: {error:#}"))
            .at(name)
            .hint("build a cdylib that uses recipec-sdk, for wasm32-unknown-unknown")
            .into()
    })
}

/// Whether all of the bytes are one component.
pub fn is_component(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\0asm\x0d") && wit_component::decode(bytes).is_ok()
}
