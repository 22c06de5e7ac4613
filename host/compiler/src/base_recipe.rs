//! Lets a recipe start from a built-in one that it has not linked, as one in Python cannot.

use std::sync::Arc;

use recipec_plan::exchange::{BuildRequest, DescribeRequest, Manifest};
use recipec_plan::wording::suggestion;
use recipec_plan::{Code, Problem, Problems, Result, json};
use recipec_sandbox::{Guest, GuestFile, GuestRecords, Host, Limits, Reply, Role, Sandbox};
use recipec_store::digest;
use serde_json::{Map, Value};

use crate::recipe_host::RecipeHost;
use crate::{Component, manifest};

/// What a recipe calls it by, in place of a plugin's name.
pub(crate) const CALLED: &str = "(base)";

pub(crate) struct Base {
    pub digest: String,
    guest: Guest,
    schema: Value,
    /// Its parameters that the extending recipe has not declared too.
    inherited: Vec<String>,
    limits: Limits,
}

impl Base {
    /// Adds its inputs, plugins and parameters to the manifest that names it.
    pub fn of(
        own: &mut Manifest,
        built_in: &[Component],
        sandbox: &Sandbox,
    ) -> Result<Option<Self>> {
        let Some(name) = &own.extends else { return Ok(None) };
        let component = built_in.iter().find(|it| it.name == *name).ok_or_else(|| {
            Problem::error(
                Code::UnknownComponent,
                format!("there is no built-in recipe `{name}` to extend"),
            )
            .hint(suggestion(name, built_in.iter().map(|it| &it.name)))
        })?;
        let guest = sandbox.load(name, &component.bytes, Role::Recipe)?;
        let Manifest { mut inputs, mut plugins, parameters, .. } =
            manifest::read(&guest, sandbox.limits)?;
        inputs.retain(|input| own.inputs.iter().all(|it| it.name != input.name));
        own.inputs.extend(inputs);
        plugins.retain(|plugin| !own.plugins.contains(plugin));
        own.plugins.extend(plugins);

        let mut declared = own.parameters["properties"].as_object().cloned().unwrap_or_default();
        let mut inherited = Vec::new();
        for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
            declared.entry(key).or_insert_with(|| {
                inherited.push(key.clone());
                schema.clone()
            });
        }
        let mut schema = own.parameters.as_object().cloned().unwrap_or_default();
        schema.insert("properties".to_owned(), declared.into());
        own.parameters = schema.into();
        let digest = digest::of_bytes(&component.bytes);
        Ok(Some(Self { digest, guest, schema: parameters, inherited, limits: sandbox.limits }))
    }

    /// Takes its own parameters out of the request.
    pub fn serving(self, request: &mut BuildRequest, host: Arc<RecipeHost>) -> Arc<dyn Host> {
        let mut own = request.clone();
        own.parameters.retain(|key, _| self.inherited.contains(key));
        request.parameters.retain(|key, _| !self.inherited.contains(key));
        Arc::new(Extending { base: self, request: own, host })
    }
}

struct Extending {
    base: Base,
    request: BuildRequest,
    host: Arc<RecipeHost>,
}

impl Extending {
    /// The user's settings win over the recipe's `defaults`.
    fn build(&self, defaults: Map<String, Value>) -> Reply {
        let mut parameters =
            Value::from_iter(defaults.into_iter().chain(self.request.parameters.clone()));
        let mut problems = Problems::default();
        if !json::check(&mut parameters, &self.base.schema, "", &mut problems) {
            return Reply { value: None, problems };
        }
        let request =
            serde_json::json!({ "inputs": self.request.inputs, "parameters": parameters });
        self.base.guest.call(request.to_string(), self.host.clone(), self.base.limits)
    }
}

impl Host for Extending {
    fn entries(&self, source: &str, path: &str) -> Result<Vec<String>> {
        self.host.entries(source, path)
    }

    fn open(&self, source: &str, path: &str) -> Result<Box<dyn GuestFile>> {
        self.host.open(source, path)
    }

    fn open_records(
        &self,
        source: &str,
        path: &str,
        options: &str,
    ) -> Result<Box<dyn GuestRecords>> {
        self.host.open_records(source, path, options)
    }

    fn size_of_records(&self, source: &str, path: &str) -> u64 {
        self.host.size_of_records(source, path)
    }

    fn describe(&self, plugin: &str, request: &str) -> Reply {
        if plugin != CALLED {
            return self.host.describe(plugin, request);
        }
        let mut problems = Problems::default();
        let request = json::parse(request, CALLED, &mut problems).map(serde_json::from_value);
        match request {
            Some(Ok(DescribeRequest { options, .. })) => self.build(options),
            _ => self.host.describe(plugin, ""),
        }
    }
}
