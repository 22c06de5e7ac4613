//! Turns a recipe and its inputs into a validated plan, and checks plans that already exist.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod assemble;
mod data_sources;
mod descriptions;
mod earlier_runs;
mod end_token;
mod evaluation;
mod grants;
mod manifest;
mod memo;
mod narrowing;
mod plugins;
mod recipe_host;
mod records;
mod source_settings;
mod stored_model;
mod table_stream;
mod truncation;
mod verify;

use std::path::Path;
use std::sync::Arc;

use recipec_data::Prepared;
use recipec_plan::exchange::{BuildRequest, Manifest};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::schema::Provenance;
use recipec_plan::{Plan, Problems, Result};
use recipec_sandbox::{Limits, Role, Sandbox};
use recipec_store::inputs::{Binding, LinkPolicy};
use recipec_store::{Cache, Environment, digest};
use recipec_weights::OpenPickle;

pub use crate::evaluation::{Evaluation, evaluation_data};
use crate::grants::Grants;
pub use crate::manifest::required_parameters;
use crate::plugins::Plugins;
use crate::recipe_host::RecipeHost;
pub use crate::stored_model::stored_model;
pub use crate::verify::verify;

/// A component's bytes, and what messages call it.
#[derive(Clone)]
pub struct Component {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// What the user gives to a build, besides the recipe.
pub struct Arguments<'a> {
    pub inputs: &'a [Binding],
    pub settings: &'a [Setting],
    /// Where the plan will lie. Its paths are relative to this.
    pub folder: &'a Path,
    pub limits: Limits,
    pub links: &'a LinkPolicy,
    /// The plan of the run that lies there already. The command that began it also resumes it,
    /// under the rules that it had.
    pub resumed: Option<&'a Plan>,
}

/// What a recipe or plugin says about itself.
pub fn read_manifest(
    component: &Component,
    cache: &Cache,
    limits: Limits,
    problems: &mut Problems,
) -> Result<(Role, Manifest)> {
    let sandbox = Sandbox::new(cache.root(), limits, problems)?;
    let guest = sandbox.load_either(&component.name, &component.bytes)?;
    Ok((guest.role(), manifest::read(&guest, limits)?))
}

/// Runs a recipe and checks its plan against the data. Warnings are added to `problems`; a
/// failure returns them along with every error found.
pub fn compile(
    recipe: &Component,
    plugins: Vec<Component>,
    arguments: &Arguments,
    environment: Environment,
    open_pickle: OpenPickle,
    problems: &mut Problems,
) -> Result<Prepared> {
    let sandbox = Sandbox::new(environment.cache.root(), arguments.limits, problems)?;
    let guest = sandbox.load(&recipe.name, &recipe.bytes, Role::Recipe)?;
    let manifest = manifest::read(&guest, arguments.limits)?;

    let mut request = BuildRequest::default();
    request.parameters = overrides::parameters(arguments.settings, &manifest.parameters, problems);
    let (grants, all_found) = Grants::bind(&manifest, arguments, problems);
    request.inputs = grants.by_input();
    if manifest::required_parameters(&manifest).any(|key| !request.parameters.contains_key(key)) {
        problems.stop_on_error()?;
    }

    let plugins = Plugins::new(sandbox, environment.cache, plugins, &manifest, Some(open_pickle));
    let host = Arc::new(RecipeHost { grants, plugins });
    let reply = guest.call(serde_json::json!(request).to_string(), host.clone(), arguments.limits);
    problems.extend(reply.problems);

    let provenance = Provenance {
        name: manifest.name.clone(),
        digest: digest::of_bytes(&recipe.bytes),
        parameters: request.parameters.into_iter().collect(),
        plugins: host.plugins.digests(),
    };
    if reply.value.is_none() {
        // Mistaken keys can be told even without a draft to apply them to.
        overrides::apply(arguments.settings, &mut serde_json::json!({}), problems);
    }
    let prepared = reply.value.and_then(|text| {
        let draft = assemble::Draft::parse(&text, &guest, &manifest, problems)?;
        let (document, inputs, all_pinned) =
            draft.into_document(provenance, &host, arguments, environment, problems)?;
        let mut found = Problems::default();
        let plan = recipec_plan::from_json(document, &mut found);
        if !(all_found && all_pinned) {
            // The cause is reported already; that the input has no source only follows from it.
            problems.extend(
                found.into_iter().filter(|problem| !assemble::is_about_unbound_input(problem)),
            );
            return None;
        }
        problems.extend(found);
        let mut plan = plan?;
        problems.recover(source_settings::keep(&mut plan, &host.plugins, arguments));
        let foreign = problems.recover(verify::foreign_code(&plan, &inputs))?;
        problems.extend(foreign);
        end_token::make_trainable(&mut plan, &inputs, open_pickle, environment.progress, problems);
        let mut prepared = verify::prepare(plan, inputs, environment, open_pickle, problems)?;
        problems.extend(truncation::too_much_is_cut(&prepared.dataset, arguments));
        // Reading the records has settled the digest of their pictures.
        prepared.plan.inputs = problems.recover(prepared.inputs.relative_to(arguments.folder))?;
        Some(prepared)
    });
    problems.require(prepared)
}
