//! The components that ship in the binary. `scripts/build-components` makes them.

use recipec_compiler::Component;

macro_rules! embedded {
    ($folder:literal: $($name:literal),*) => {
        vec![$(Component {
            name: $name.to_owned(),
            bytes: include_bytes!(concat!("../components/", $folder, "/", $name, ".wasm")).to_vec(),
        }),*]
    };
}

pub fn recipes() -> Vec<Component> {
    embedded!["recipes": "gpt", "mixtral", "finetune", "preference", "llava", "molmo", "tabular", "translate"]
}

pub fn recipe(name: &str) -> Component {
    recipes().into_iter().find(|recipe| recipe.name == name).expect("it is built in")
}

pub fn plugins() -> Vec<Component> {
    embedded!["plugins": "bpe", "bytes", "hf-model", "hf-tokenizer", "image", "tabular"]
}
