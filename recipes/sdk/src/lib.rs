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
//!     build: build,
//! }
//! ```

#[doc(hidden)]
pub mod abi;
mod context;
mod files;

pub use context::{PluginContext, RecipeContext};
pub use files::{entries, read, read_object, records};
pub use recipec_plan::exchange::DescribeRequest;
pub use recipec_plan::exchange::{
    BoundSource, Description, Draft, ExportRequest, InlineFile, ModelParts, ProcessorHandle,
    Starts, TokenizerHandle,
};
pub use recipec_plan::{Code, Problem, Problems, Result, Severity, cells, schema};

/// Exports a `fn(&mut RecipeContext, P) -> Result<Draft>` as a recipe. `P` is a struct that
/// derives `Deserialize` and `JsonSchema`; its fields are the recipe's parameters.
#[macro_export]
macro_rules! recipe {
    (
        name: $name:literal,
        summary: $summary:literal,
        inputs: { $($input:literal: $about:literal),* $(,)? },
        build: $build:path $(,)?
    ) => {
        #[doc(hidden)]
        pub struct ExportedRecipe;

        impl $crate::abi::Builder for ExportedRecipe {
            fn manifest() -> String {
                $crate::abi::recipe_manifest($name, $summary, &[$(($input, $about)),*], $build)
            }

            fn build(request: String) -> $crate::abi::Reply {
                $crate::abi::build(&request, $build)
            }
        }

        #[cfg(target_family = "wasm")]
        #[allow(unsafe_code)]
        const _: () = {
            $crate::abi::recipe::export_recipe!(ExportedRecipe);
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
            $crate::abi::plugin::export_plugin!(ExportedPlugin);
        };
    };
}
