//! The generated bindings, and the glue that the export macros call. Not a public interface.

use recipec_plan::exchange::{BuildRequest, DescribeRequest, InputDeclaration, Manifest};
use recipec_plan::{FORMAT, schema_of};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::plugin::exports::recipec::abi::describer::Guest as Describer;
pub use self::recipe::exports::recipec::abi::builder::Guest as Builder;
use self::recipe::recipec::abi::types;
pub use self::recipe::recipec::abi::types::Reply;
#[cfg(target_family = "wasm")]
pub(crate) use self::recipe::recipec::abi::{inputs, log, plugins};
use crate::{
    Code, Description, Draft, PluginContext, Problem, Problems, Recipe, RecipeContext, Result,
    Severity, host,
};

#[allow(unsafe_code)]
pub mod recipe {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "recipe",
        pub_export_macro: true,
        export_macro_name: "export_recipe",
        default_bindings_module: "::recipec_sdk::abi::recipe",
    });
}

#[allow(unsafe_code)]
pub mod plugin {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "plugin",
        pub_export_macro: true,
        export_macro_name: "export_plugin",
        default_bindings_module: "::recipec_sdk::abi::plugin",
        with: {
            "recipec:abi/types@1.0.0": crate::abi::recipe::recipec::abi::types,
            "recipec:abi/log@1.0.0": crate::abi::recipe::recipec::abi::log,
            "recipec:abi/inputs@1.0.0": crate::abi::recipe::recipec::abi::inputs,
        },
    });
}

fn manifest(name: &str, summary: &str) -> Manifest {
    let mut manifest = Manifest::default();
    (manifest.format, manifest.name, manifest.summary) = (FORMAT, name.into(), summary.into());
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
            (input.name, input.summary) = (name.into(), summary.into());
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
        (context.sources, context.options) = (request.sources, request.options);
        describe(&mut context)
    });
    reply(description, context.problems)
}

fn reply(result: Result<impl Serialize>, mut problems: Problems) -> Reply {
    let value = problems.recover(result).map(|value| to_json(&value));
    Reply { value, problems: problems.into_iter().map(lower).collect() }
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the exchanged types have only string keys")
}

pub(crate) fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        Problem::error(Code::InvalidValue, format!("cannot read the host's message: {error}"))
            .into()
    })
}

fn lower(problem: Problem) -> types::Problem {
    let severity = match problem.severity {
        Severity::Error => types::Severity::Error,
        Severity::Warning => types::Severity::Warning,
        Severity::Note => types::Severity::Note,
    };
    let Problem { code, message, at, hint, .. } = problem;
    types::Problem { severity, code, message, at, hint }
}

#[cfg(target_family = "wasm")]
pub(crate) fn lift(raw: types::Problem) -> Problem {
    let severity = match raw.severity {
        types::Severity::Error => Severity::Error,
        types::Severity::Warning => Severity::Warning,
        types::Severity::Note => Severity::Note,
    };
    let mut problem = Problem::new(severity, raw.code, raw.message);
    (problem.at, problem.hint) = (raw.at, raw.hint);
    problem
}
