//! The components that ship in the binary. `scripts/build-components` makes them.

use recipec_compiler::Component;

macro_rules! embedded {
    ($($name:literal),*) => {
        vec![$(Component {
            name: $name.to_owned(),
            bytes: include_bytes!(concat!("../components/", $name, ".wasm")).to_vec(),
        }),*]
    };
}

pub fn recipes() -> Vec<Component> {
    embedded!["gpt", "llava"]
}

pub fn plugins() -> Vec<Component> {
    embedded!["bytes", "hf-model", "hf-tokenizer", "image"]
}
