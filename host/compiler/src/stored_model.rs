//! Describes a stored model without a recipe, its data or its weights, so that it can be costed.

use recipec_plan::exchange::{DescribeRequest, Handles, InputDeclaration, Manifest};
use recipec_plan::schema::Model;
use recipec_plan::{Code, Problem, Problems, Result, lower, oversized};
use recipec_sandbox::Sandbox;
use recipec_store::Cache;
use serde_json::json;

use crate::grants::Grants;
use crate::plugins::Plugins;
use crate::{Arguments, Component};

/// `arguments` bind one input, which `plugin` describes.
pub fn stored_model(
    plugin: Component,
    arguments: &Arguments,
    cache: &Cache,
    problems: &mut Problems,
) -> Result<Model> {
    let mut manifest = Manifest::default();
    manifest.plugins.push(plugin.name.clone());
    manifest.keeps_unknown_fields = true;
    for binding in arguments.inputs {
        let mut input = InputDeclaration::default();
        input.name.clone_from(&binding.name);
        manifest.inputs.push(input);
    }
    let (grants, _) = Grants::bind(&manifest, arguments, problems);
    problems.stop_on_error()?;
    let mut request = DescribeRequest::default();
    request.sources = grants.by_input().into_values().flatten().collect();

    let name = plugin.name.clone();
    let sandbox = Sandbox::new(cache.root(), arguments.limits, problems)?;
    let plugins = Plugins::new(sandbox, cache, vec![plugin], &manifest, None);
    let handles = plugins.describe(&name, &json!(request).to_string(), &grants, problems)?;
    let parts = serde_json::from_str(&handles)
        .ok()
        .and_then(|handles: Handles| handles.model)
        .unwrap_or_default();
    let mut model = Model::new(parts.decoder.ok_or_else(|| {
        Problem::error(Code::UnsupportedModel, "this has no language model in it")
            .hint("build a plan that uses it, and explain that")
    })?);
    model.vision = parts.vision;
    model.connector = parts.connector;
    model.encoder = parts.encoder;
    model.pretrained.extend(parts.pretrained);
    match oversized(&model) {
        Some(problem) => Err(problem.into()),
        None => lower(&model).problems.require(Some(model)),
    }
}
