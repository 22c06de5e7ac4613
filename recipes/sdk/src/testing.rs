//! Runs a recipe or plugin natively, in a unit test.
//!
//! Files are given as text. Records are one to a line, and cells are divided by plain commas.
//! Unless [`Bench::reply`] says otherwise, every plugin answers with a tokenizer of 257 ids and an
//! image processor, and knows no model or export.

use std::collections::BTreeMap;

use recipec_schema::json::{self, schema_of};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::host::{WORLD, World};
use crate::messages::from_json;
use crate::{
    BoundSource, Description, Draft, Handles, PluginContext, Problems, Recipe, RecipeContext,
    Result,
};

#[derive(Default)]
pub struct Bench {
    world: World,
    sources: Vec<BoundSource>,
}

impl Bench {
    pub fn new() -> Self {
        Self::default()
    }

    /// Binds a file to an input.
    pub fn file(self, input: &str, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.source(input, ("file", name), &[("", content)])
    }

    /// Binds a folder, given as paths with their contents.
    pub fn folder(self, input: &str, files: &[(&str, impl AsRef<[u8]>)]) -> Self {
        self.source(input, ("folder", ""), files)
    }

    fn source(
        mut self,
        input: &str,
        (kind, name): (&str, &str),
        files: &[(&str, impl AsRef<[u8]>)],
    ) -> Self {
        let mut source = BoundSource::default();
        source.id = format!("{input}/{}", self.sources.len());
        source.input = input.into();
        source.kind = kind.into();
        source.name = name.into();
        for (path, content) in files {
            self.world.files.insert((source.id.clone(), path.to_string()), content.as_ref().into());
        }
        self.sources.push(source);
        self
    }

    /// What a plugin answers.
    pub fn reply(mut self, plugin: &str, handles: Handles) -> Self {
        self.world.replies.insert(plugin.to_owned(), handles);
        self
    }

    /// Checks the parameters as the host does, and builds. A reported error fails it.
    pub fn build<P: DeserializeOwned + JsonSchema>(
        &self,
        recipe: &Recipe,
        build: fn(&mut RecipeContext, P) -> Result<Draft>,
        mut parameters: Value,
    ) -> Result<Draft> {
        WORLD.set(World { declared: recipe.manifest().plugins, ..self.world.clone() });
        let mut context = RecipeContext { inputs: BTreeMap::new(), problems: Problems::default() };
        for source in &self.sources {
            context.inputs.entry(source.input.clone()).or_default().push(source.clone());
        }
        json::check(&mut parameters, &schema_of::<P>(), "", &mut context.problems);
        context.problems.stop_on_error()?;
        let draft = build(&mut context, from_json(&parameters.to_string())?);
        let draft = context.problems.recover(draft);
        context.problems.require(draft)
    }

    /// Has a plugin describe all the sources. A reported error fails it.
    pub fn describe(
        &self,
        describe: fn(&mut PluginContext) -> Result<Description>,
        options: Value,
    ) -> Result<Description> {
        WORLD.set(self.world.clone());
        let sources = self.sources.clone();
        let options = from_json(&options.to_string())?;
        let mut context = PluginContext { sources, options, ..PluginContext::default() };
        let description = describe(&mut context);
        let description = context.problems.recover(description);
        context.problems.require(description)
    }
}
