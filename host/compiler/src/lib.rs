//! Turns a recipe and its inputs into a validated plan, and checks plans that already exist.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod adapters;
mod assemble;
mod base_recipe;
mod data_sources;
mod derived;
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
use recipec_sandbox::{Host, Limits, Role, Sandbox};
use recipec_store::inputs::{Binding, Inputs, LinkPolicy};
use recipec_store::{Cache, Environment, digest};
use recipec_weights::OpenPickle;

use crate::base_recipe::Base;
pub use crate::evaluation::{Evaluation, evaluation_data, pictures_folder, with_settings};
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
    /// The recipes that another may extend.
    pub built_in: &'a [Component],
    pub limits: Limits,
    pub links: &'a LinkPolicy,
    /// The plan of the run that lies there already. The command that began it also resumes it,
    /// under the rules that it had.
    pub resumed: Option<&'a Plan>,
}

/// What a recipe or plugin says about itself.
pub fn read_manifest(
    (component, built_in): (&Component, &[Component]),
    cache: &Cache,
    limits: Limits,
    problems: &mut Problems,
) -> Result<(Role, Manifest)> {
    let sandbox = Sandbox::new(cache.root(), limits, problems)?;
    let guest = sandbox.load_either(&component.name, &component.bytes)?;
    let mut manifest = manifest::read(&guest, limits)?;
    Base::of(&mut manifest, built_in, &sandbox)?;
    Ok((guest.role(), manifest))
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
    let (mut plan, inputs) = draft(recipe, plugins, arguments, environment, open_pickle, problems)?;
    end_token::make_trainable(&mut plan, &inputs, open_pickle, environment.progress, problems);
    let prepared = verify::prepare(plan, inputs, environment, open_pickle, problems);
    let prepared = prepared.and_then(|mut prepared| {
        problems.extend(truncation::too_much_is_cut(&prepared.dataset, arguments));
        problems.extend(adapters::limit_of_export(&prepared.plan));
        // Reading the records has settled the digest of their pictures.
        prepared.plan.inputs = problems.recover(prepared.inputs.relative_to(arguments.folder))?;
        Some(prepared)
    });
    problems.require(prepared)
}

/// The same for a model that is only to be used: its weights are checked, and no data is read.
pub fn compile_model(
    recipe: &Component,
    plugins: Vec<Component>,
    arguments: &Arguments,
    environment: Environment,
    open_pickle: OpenPickle,
    problems: &mut Problems,
) -> Result<(Plan, Inputs)> {
    let (mut plan, inputs) = draft(recipe, plugins, arguments, environment, open_pickle, problems)?;
    verify::check_weights(&mut plan, &inputs, environment, open_pickle, problems);
    problems.require(Some((plan, inputs)))
}

/// It may come with errors in `problems`, so that later checks can add theirs.
fn draft(
    recipe: &Component,
    plugins: Vec<Component>,
    arguments: &Arguments,
    environment: Environment,
    open_pickle: OpenPickle,
    problems: &mut Problems,
) -> Result<(Plan, Inputs)> {
    let sandbox = Sandbox::new(environment.cache.root(), arguments.limits, problems)?;
    let guest = sandbox.load(&recipe.name, &recipe.bytes, Role::Recipe)?;
    let mut manifest = manifest::read(&guest, arguments.limits)?;
    let base = Base::of(&mut manifest, arguments.built_in, &sandbox)?;

    let mut request = BuildRequest::default();
    request.parameters = overrides::parameters(arguments.settings, &manifest.parameters, problems);
    let (grants, all_found) = Grants::bind(&manifest, arguments, problems);
    request.inputs = grants.by_input();
    if manifest::required_parameters(&manifest).any(|key| !request.parameters.contains_key(key)) {
        problems.stop_on_error()?;
    }

    let plugins = Plugins::new(sandbox, environment.cache, plugins, &manifest, Some(open_pickle));
    let host = Arc::new(RecipeHost { grants, plugins });
    let parameters = request.parameters.clone().into_iter().collect();
    let base_digest =
        base.as_ref().map(|base| (base_recipe::CALLED.to_owned(), base.digest.clone()));
    let served: Arc<dyn Host> = match base {
        Some(base) => base.serving(&mut request, host.clone()),
        None => host.clone(),
    };
    let reply = guest.call(serde_json::json!(request).to_string(), served, arguments.limits);
    problems.extend(reply.problems);
    let overridden = arguments.settings.iter().filter(|setting| setting.is_override());
    let provenance = Provenance {
        name: manifest.name.clone(),
        digest: digest::of_bytes(&recipe.bytes),
        parameters,
        overridden: overridden.map(|setting| setting.key.clone()).collect(),
        plugins: host.plugins.digests().into_iter().chain(base_digest).collect(),
    };

    if reply.value.is_none() {
        // Mistaken keys can be told even without a draft to apply them to.
        overrides::apply(arguments.settings, &mut serde_json::json!({}), problems);
    }
    let drafted = reply.value.and_then(|text| {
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
        problems.recover(source_settings::keep(&mut plan, &host, arguments));
        let foreign = problems.recover(verify::foreign_code(&plan, &inputs))?;
        problems.extend(foreign);
        problems.recover(recipec_weights::peft::settle(&mut plan.model, &inputs, environment))?;
        Some((plan, inputs))
    });
    drafted.map_or_else(|| problems.require(None), Ok)
}
