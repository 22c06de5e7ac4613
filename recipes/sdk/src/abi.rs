//! The glue that the export macros call. Not a public interface.

use recipec_schema::FORMAT;
use recipec_schema::exchange::{BuildRequest, DescribeRequest, InputDeclaration, Manifest};
use recipec_schema::json::schema_of;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bindings::lower;
pub use crate::bindings::plugin::exports::recipec::abi::describer::Guest as Describer;
pub use crate::bindings::recipe::exports::recipec::abi::builder::Guest as Builder;
pub use crate::bindings::recipe::recipec::abi::types::Reply;
use crate::messages::{from_json, to_json};
use crate::{Description, Draft, PluginContext, Problems, Recipe, RecipeContext, Result, host};

fn manifest(name: &str, summary: &str) -> Manifest {
    let mut manifest = Manifest::default();
    manifest.format = FORMAT;
    manifest.name = name.into();
    manifest.summary = summary.into();
    manifest.keeps_unknown_fields = true;
    manifest
}

pub fn plugin_manifest(name: &str, summary: &str) -> String {
    to_json(&manifest(name, summary))
}

/// An input's name and summary, and its default if it has one.
pub type Input = (&'static str, &'static str, &'static [&'static str]);

pub const fn declare(
    [name, summary]: [&'static str; 2],
    bases: &'static [Recipe],
    inputs: &'static [Input],
    plugins: &'static [&'static str],
) -> Recipe {
    Recipe { name, summary, bases, inputs, plugins }
}

impl Recipe {
    /// Its own inputs replace those of the same name that it extends.
    pub(crate) fn manifest(&self) -> Manifest {
        let mut manifest = manifest(self.name, self.summary);
        for base in self.bases.iter().map(Self::manifest) {
            manifest.inputs.extend(base.inputs);
            manifest.plugins.extend(base.plugins);
        }
        for &(name, summary, default) in self.inputs {
            let mut input = InputDeclaration::default();
            input.name = name.into();
            input.summary = summary.into();
            input.default = default.first().map(|&source| source.into());
            manifest.inputs.retain(|inherited| inherited.name != name);
            manifest.inputs.push(input);
        }
        manifest.plugins.extend(self.plugins.iter().map(|&plugin| plugin.into()));
        manifest
    }
}

pub fn recipe_manifest<P: JsonSchema>(
    recipe: &Recipe,
    _build: fn(&mut RecipeContext, P) -> Result<Draft>,
) -> String {
    let mut manifest = recipe.manifest();
    manifest.parameters = schema_of::<P>();
    to_json(&manifest)
}

pub fn build<P: DeserializeOwned>(
    request: &str,
    build: fn(&mut RecipeContext, P) -> Result<Draft>,
) -> Reply {
    host::log_panics();
    let mut context = RecipeContext::default();
    let draft = from_json(request).and_then(|request: BuildRequest| {
        context.inputs = request.inputs;
        build(&mut context, from_json(&to_json(&request.parameters))?)
    });
    reply(draft, context.problems)
}

pub fn describe(request: &str, describe: fn(&mut PluginContext) -> Result<Description>) -> Reply {
    host::log_panics();
    let mut context = PluginContext::default();
    let description = from_json(request).and_then(|request: DescribeRequest| {
        context.sources = request.sources;
        context.options = request.options;
        context.source_configs = request.source_configs;
        describe(&mut context)
    });
    reply(description, context.problems)
}

fn reply(result: Result<impl Serialize>, mut problems: Problems) -> Reply {
    let value = problems.recover(result).map(|value| to_json(&value));
    Reply { value, problems: problems.into_iter().map(lower).collect() }
}
