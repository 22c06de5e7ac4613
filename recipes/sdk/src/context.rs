//! What a recipe or plugin is given.

use std::collections::BTreeMap;

use recipec_schema::exchange::{DescribeRequest, ExportRequest, Handles};
use recipec_schema::schema::{Export, Model};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::messages::{from_json, to_json};
use crate::{
    BoundSource, Code, ModelParts, Problem, Problems, ProcessorHandle, Result, TokenizerHandle,
    host,
};

/// A recipe's view of the build.
///
/// Where a source is an earlier run, the host describes it from that run's plan, whichever plugin
/// is named.
#[derive(Default)]
pub struct RecipeContext {
    pub(crate) inputs: BTreeMap<String, Vec<BoundSource>>,
    pub(crate) problems: Problems,
}

impl RecipeContext {
    /// The sources that the user bound to an input; none if it is unbound.
    pub fn input(&self, name: &str) -> Vec<BoundSource> {
        self.inputs.get(name).cloned().unwrap_or_default()
    }

    /// The input's name, if it is bound.
    pub fn bound(&self, name: &str) -> Option<String> {
        self.inputs.contains_key(name).then(|| name.to_owned())
    }

    /// Reports a problem and carries on, so that the user sees all problems at once. An error
    /// still fails the build.
    pub fn report(&mut self, problem: Problem) {
        self.problems.push(problem);
    }

    /// Reports each parameter that is set although `reason` leaves it nothing to change.
    pub fn refuse_unused(&mut self, parameters: &[(&str, bool)], reason: &str) {
        for (name, _) in parameters.iter().filter(|(_, is_set)| *is_set) {
            let problem =
                Problem::error(Code::NoEffect, format!("`{name}` has no effect: {reason}"));
            self.report(problem.at(name).hint("leave it out"));
        }
    }

    /// The width of one head. If the heads do not divide the width, that is reported.
    pub fn head_dim(&mut self, width: usize, heads: usize) -> usize {
        if width.is_multiple_of(heads) {
            return width / heads;
        }
        // An even stand-in lets the other checks run without a second complaint about it.
        let stand_in = width.div_ceil(heads).next_multiple_of(2);
        let message = format!("a width of {width} is not divisible by {heads} heads");
        let hint = format!("use a width of {}, or another number of `heads`", stand_in * heads);
        self.report(Problem::error(Code::NotDivisible, message).at("width").hint(hint));
        stand_in
    }

    /// Has a plugin describe the tokenizer in `sources`, and returns its handle.
    pub fn tokenizer(&mut self, plugin: &str, sources: &[BoundSource]) -> Result<TokenizerHandle> {
        self.tokenizer_with_tokens(plugin, sources, &[])
    }

    /// Like [`Self::tokenizer`], and adds the special tokens that it lacks.
    pub fn tokenizer_with_tokens(
        &mut self,
        plugin: &str,
        sources: &[BoundSource],
        tokens: &[&str],
    ) -> Result<TokenizerHandle> {
        let mut request = request(sources, &Map::new())?;
        request.add_tokens = tokens.iter().map(|&token| token.to_owned()).collect();
        self.tokenizer_by_request(plugin, &request)
    }

    /// Like [`Self::tokenizer`], with all that a request can ask.
    pub fn tokenizer_by_request(
        &mut self,
        plugin: &str,
        request: &DescribeRequest,
    ) -> Result<TokenizerHandle> {
        self.describe(plugin, request)?
            .tokenizer
            .ok_or_else(|| lacks(&request.sources, "tokenizer"))
    }

    /// Has a plugin describe an image processor. `options` is a struct or map that it defines.
    pub fn processor(
        &mut self,
        plugin: &str,
        sources: &[BoundSource],
        options: &impl Serialize,
    ) -> Result<ProcessorHandle> {
        self.describe(plugin, &request(sources, options)?)?
            .processor
            .ok_or_else(|| lacks(sources, "image processor"))
    }

    /// Has a plugin describe a stored model, whose parts the recipe may join and edit.
    pub fn model(&mut self, plugin: &str, sources: &[BoundSource]) -> Result<ModelParts> {
        self.describe(plugin, &request(sources, &Map::new())?)?
            .model
            .ok_or_else(|| lacks(sources, "model"))
    }

    /// The same for training on text alone. An image encoder is not loaded, and is exported as it came.
    pub fn language_model(&mut self, plugin: &str, sources: &[BoundSource]) -> Result<ModelParts> {
        self.describe(plugin, &request(sources, &serde_json::json!({ "language_only": true }))?)?
            .model
            .ok_or_else(|| lacks(sources, "model"))
    }

    /// Asks a plugin how to export a finished model. `None` if it knows no such architecture.
    pub fn export(
        &mut self,
        plugin: &str,
        model: &Model,
        tokenizer: &TokenizerHandle,
        processor: Option<&ProcessorHandle>,
    ) -> Result<Option<Export>> {
        let options = ExportRequest::new(model.clone(), tokenizer.clone(), processor.cloned());
        Ok(self.describe(plugin, &request(&[], &options)?)?.export)
    }

    fn describe(&mut self, plugin: &str, request: &DescribeRequest) -> Result<Handles> {
        host::describe(plugin, request, &mut self.problems)
    }
}

fn request(sources: &[BoundSource], options: &impl Serialize) -> Result<DescribeRequest> {
    let mut request = DescribeRequest::default();
    request.sources = sources.to_vec();
    request.options = from_json(&to_json(options))?;
    Ok(request)
}

fn lacks(sources: &[BoundSource], what: &str) -> Problems {
    let input = sources.first().map_or("", |source| &source.input);
    let problem = Problem::error(Code::UnsupportedInput, format!("this input has no {what}"));
    problem.at(input).hint("bind a model that has one").into()
}

/// A plugin's view of one request.
#[derive(Default)]
pub struct PluginContext {
    pub(crate) sources: Vec<BoundSource>,
    pub(crate) options: Map<String, Value>,
    pub(crate) source_configs: Vec<Value>,
    pub(crate) problems: Problems,
}

impl PluginContext {
    /// The sources to describe. The plugin can read no others.
    pub fn sources(&self) -> &[BoundSource] {
        &self.sources
    }

    /// The recipe's options, as the plugin's own type.
    pub fn options<T: DeserializeOwned>(&self) -> Result<T> {
        from_json(&to_json(&self.options))
    }

    /// When asked for an export: the `config` that was described with each of the model's sources.
    pub fn source_configs(&self) -> &[Value] {
        &self.source_configs
    }

    /// Reports a problem and carries on.
    pub fn report(&mut self, problem: Problem) {
        self.problems.push(problem);
    }
}
