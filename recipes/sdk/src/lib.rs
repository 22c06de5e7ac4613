//! Write recipec recipes and plugins in Rust.
//!
//! A recipe is a function from its parameters and inputs to a [`Draft`], exported with
//! [`recipe!`]. A plugin is a function from some sources to a [`Description`], exported with
//! [`plugin!`].
//!
//! ```
//! use recipec_sdk::schema::*;
//! use recipec_sdk::{Draft, RecipeContext, Result};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Parameters {
//!     /// The number of blocks.
//!     layers: Option<usize>,
//! }
//!
//! fn build(context: &mut RecipeContext, parameters: Parameters) -> Result<Draft> {
//!     let tokenizer = context.tokenizer("bytes", &[])?;
//!     let blocks = Blocks::new(
//!         parameters.layers.unwrap_or(2),
//!         64,
//!         Norm::new(NormKind::Rms, 1e-5),
//!         Attention::new(4, 2, 16),
//!         Mlp::new(MlpKind::Gated, 192, Activation::Silu),
//!     );
//!     let decoder = Decoder::new(tokenizer.vocab_size, Positions::rope(10_000.0), blocks);
//!     let data = Data::new(Reader::text(tokenizer.id), "data", 128);
//!     let mut draft = Draft::new(Model::new(decoder), data);
//!     draft.train.epochs = Some(1.0);
//!     Ok(draft)
//! }
//!
//! recipec_sdk::recipe! {
//!     name: "small-rope",
//!     summary: "A small byte-level decoder",
//!     inputs: { "data": "Text to train on" },
//!     plugins: ["bytes"],
//!     build: build,
//! }
//!
//! let draft = recipec_sdk::testing::Bench::new()
//!     .file("data", "corpus.txt", "Some text")
//!     .build(&RECIPE, build, serde_json::json!({ "layers": 3 }));
//! assert_eq!(draft.unwrap().model.decoder.blocks.layers, 3);
//! ```
//!
//! A draft is only data. Even its free-form parts take JSON and nothing else:
//!
//! ```
//! let mut export = recipec_sdk::schema::Export::default();
//! let lowercase = |text: &str| text.to_lowercase();
//! export.files.insert("config.json".into(), serde_json::json!({ "clean": lowercase("A") }));
//! ```
//!
//! So a live object, such as the function itself, does not compile:
//!
//! ```compile_fail,E0277
//! let mut export = recipec_sdk::schema::Export::default();
//! let lowercase = |text: &str| text.to_lowercase();
//! export.files.insert("config.json".into(), serde_json::json!({ "clean": lowercase }));
//! ```

#[doc(hidden)]
pub mod abi;
#[doc(hidden)]
pub mod bindings;
mod context;
mod files;
#[cfg_attr(not(target_family = "wasm"), path = "stand_in.rs")]
mod host;
mod messages;
#[cfg(not(target_family = "wasm"))]
pub mod testing;

pub use context::{PluginContext, RecipeContext};
pub use files::{entries, read, read_object, records};
pub use recipec_schema::exchange::{
    BoundSource, DescribeRequest, Description, Draft, ExportRequest, Handles, InlineFile,
    ModelParts, ProcessorHandle, Starts, TokenizerHandle,
};
pub use recipec_schema::{Code, Problem, Problems, Result, Severity, cells, schema};

/// Shows a line to the user, as a note.
pub fn log(line: impl std::fmt::Display) {
    host::log(&line.to_string());
}

/// What a recipe asks for. [`recipe!`] defines it as the constant `RECIPE`.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    name: &'static str,
    summary: &'static str,
    bases: &'static [Recipe],
    inputs: &'static [abi::Input],
    plugins: &'static [&'static str],
}

/// Exports a `fn(&mut RecipeContext, P) -> Result<Draft>` as a recipe. `P` is a struct that
/// derives `Deserialize` and `JsonSchema`; its fields are the recipe's parameters.
///
/// All between `summary` and `build` is optional:
///
/// - `extends` takes over the inputs and plugins of another crate's `RECIPE`.
/// - An input may end in `= "hf:ORG/REPO"`, which is bound if the user binds nothing.
/// - `plugins` are all that it may call.
/// - `export_if` is a `cfg` condition, for a crate that other recipes use as a library.
#[macro_export]
macro_rules! recipe {
    (
        name: $name:literal,
        summary: $summary:literal,
        $(extends: $base:path,)?
        $(inputs: { $($input:literal: $about:literal $(= $default:literal)?),* $(,)? },)?
        $(plugins: [$($plugin:literal),* $(,)?],)?
        $(export_if: $condition:meta,)?
        build: $build:path $(,)?
    ) => {
        /// The inputs and plugins that this recipe asks for.
        pub const RECIPE: $crate::Recipe = $crate::abi::declare(
            [$name, $summary],
            &[$($base)?],
            &[$($(($input, $about, &[$($default)?])),*)?],
            &[$($($plugin),*)?],
        );

        #[doc(hidden)]
        pub struct ExportedRecipe;

        impl $crate::abi::Builder for ExportedRecipe {
            fn manifest() -> String {
                $crate::abi::recipe_manifest(&RECIPE, $build)
            }

            fn build(request: String) -> $crate::abi::Reply {
                $crate::abi::build(&request, $build)
            }
        }

        #[cfg(all(target_family = "wasm" $(, $condition)?))]
        #[allow(unsafe_code)]
        const _: () = {
            $crate::bindings::recipe::export_recipe!(ExportedRecipe);
        };
    };
}

/// Exports a `fn(&mut PluginContext) -> Result<Description>` as a plugin.
#[macro_export]
macro_rules! plugin {
    (name: $name:literal, summary: $summary:literal, describe: $describe:path $(,)?) => {
        #[doc(hidden)]
        pub struct ExportedPlugin;

        impl $crate::abi::Describer for ExportedPlugin {
            fn manifest() -> String {
                $crate::abi::plugin_manifest($name, $summary)
            }

            fn describe(request: String) -> $crate::abi::Reply {
                $crate::abi::describe(&request, $describe)
            }
        }

        #[cfg(target_family = "wasm")]
        #[allow(unsafe_code)]
        const _: () = {
            $crate::bindings::plugin::export_plugin!(ExportedPlugin);
        };
    };
}
