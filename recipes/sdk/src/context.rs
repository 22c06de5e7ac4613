//! What a recipe or plugin is given.

use std::collections::BTreeMap;

use recipec_plan::exchange::{DescribeRequest, Handles};

use crate::abi::{from_json, lift, plugins, to_json};
use crate::{BoundSource, Code, Problem, Problems, Result, TokenizerHandle};

/// A recipe's view of the build.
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

    /// Reports a problem and carries on, so that the user sees all problems at once. An error
    /// still fails the build.
    pub fn report(&mut self, problem: Problem) {
        self.problems.push(problem);
    }

    /// Has a plugin describe the tokenizer in `sources`, and returns its handle.
    pub fn tokenizer(&mut self, plugin: &str, sources: &[BoundSource]) -> Result<TokenizerHandle> {
        let mut request = DescribeRequest::default();
        request.sources = sources.to_vec();
        let reply = plugins::describe(plugin, &to_json(&request));
        self.problems.extend(reply.problems.into_iter().map(lift));
        let Some(handles) = reply.value else { return Err(std::mem::take(&mut self.problems)) };
        from_json::<Handles>(&handles)?.tokenizer.ok_or_else(|| {
            Problem::error(Code::GuestFailed, format!("`{plugin}` described no tokenizer")).into()
        })
    }
}

/// A plugin's view of one request.
#[derive(Default)]
pub struct PluginContext {
    pub(crate) sources: Vec<BoundSource>,
    pub(crate) problems: Problems,
}

impl PluginContext {
    /// The sources to describe. The plugin can read no others.
    pub fn sources(&self) -> &[BoundSource] {
        &self.sources
    }

    /// Reports a problem and carries on.
    pub fn report(&mut self, problem: Problem) {
        self.problems.push(problem);
    }
}
