//! Calls plugins for a recipe, and keeps what they describe.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use recipec_data::read_plan;
use recipec_plan::exchange::{DescribeRequest, Description, Manifest, ModelParts};
use recipec_plan::wording::{byte_size, suggestion};
use recipec_plan::{Code, Problem, Problems, Result, json};
use recipec_sandbox::{Role, Sandbox, failure};
use recipec_store::inputs::Location;
use recipec_store::{Cache, digest, layout};
use recipec_weights::OpenPickle;
use serde_json::{Map, Value};

use crate::descriptions::{self, Descriptions};
use crate::grants::{Grant, Grants};
use crate::memo::Memo;
use crate::{Component, manifest, narrowing};

const MOST_ADDED_TOKENS: usize = 1000;

pub(crate) struct Plugins {
    sandbox: Sandbox,
    cache: Cache,
    available: Vec<Component>,
    /// Of the recipe that calls them.
    caller: Manifest,
    /// Without it no weights are read, as for a model that is only costed.
    open_pickle: Option<OpenPickle>,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    digests: BTreeMap<String, String>,
    descriptions: Descriptions,
    /// By the tokenizer's id.
    tokenizer_sources: BTreeMap<String, Vec<Arc<Grant>>>,
    tokenizer_defaults: BTreeMap<String, Map<String, Value>>,
    /// By the input that holds the model.
    model_configs: BTreeMap<String, Value>,
    /// The length of each reply, by its digest.
    replies: BTreeMap<String, u64>,
}

impl Plugins {
    pub fn new(
        sandbox: Sandbox,
        cache: &Cache,
        available: Vec<Component>,
        caller: &Manifest,
        open_pickle: Option<OpenPickle>,
    ) -> Self {
        Self {
            sandbox,
            cache: cache.clone(),
            available,
            caller: caller.clone(),
            open_pickle,
            used: Mutex::default(),
        }
    }

    fn used(&self) -> MutexGuard<'_, Used> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The digest of each plugin that was called.
    pub fn digests(&self) -> BTreeMap<String, String> {
        self.used().digests.clone()
    }

    pub fn descriptions(&self) -> Descriptions {
        self.used().descriptions.clone()
    }

    pub fn sources_of_tokenizer(&self, id: &str) -> Vec<Arc<Grant>> {
        self.used().tokenizer_sources.get(id).cloned().unwrap_or_default()
    }

    pub fn tokenizer_defaults(&self, id: &str) -> Map<String, Value> {
        self.used().tokenizer_defaults.get(id).cloned().unwrap_or_default()
    }

    /// The request, and if it is for an export, the configs of what that model started from.
    fn with_source_configs(&self, request: &str, parsed: &DescribeRequest) -> String {
        let Some(model) = parsed.options.get("export") else { return request.to_owned() };
        let pretrained = Vec::from_iter(model["pretrained"].as_array().into_iter().flatten());
        let is_source =
            |input: &&String| pretrained.iter().any(|weights| weights["input"] == **input);
        let configs = &self.used().model_configs;
        let mut request = parsed.clone();
        request.source_configs =
            configs.keys().filter(is_source).map(|input| configs[input].clone()).collect();
        serde_json::json!(request).to_string()
    }

    /// The JSON of the handles to what the plugin describes.
    pub fn describe(
        &self,
        name: &str,
        request: &str,
        grants: &Grants,
        problems: &mut Problems,
    ) -> Result<String> {
        if !self.caller.plugins.iter().any(|declared| declared == name) {
            let message =
                format!("the recipe calls the plugin `{name}`, which its manifest does not name");
            return Err(Problem::error(Code::AccessDenied, message)
                .hint("add it to the recipe's `plugins`")
                .into());
        }
        let mut found = Problems::default();
        let value = json::parse(request, name, &mut found);
        let parsed: DescribeRequest =
            serde_json::from_value(found.require(value)?).map_err(|error| {
                Problem::error(
                    Code::GuestFailed,
                    format!("the request to `{name}` is not valid: {error}"),
                )
            })?;
        if parsed.add_tokens.len() > MOST_ADDED_TOKENS {
            let message = format!("the recipe asks to add over {MOST_ADDED_TOKENS} tokens");
            return Err(Problem::error(Code::GuestLimit, message)
                .hint("put them in the tokenizer's files")
                .into());
        }
        let grants = grants.narrowed_to(&parsed.sources)?;
        let sources = grants.0.clone();
        let mut description = match &sources[..] {
            [grant] if let Location::Checkpoint(folder, _) = &grant.location => {
                grant.opened().extend(layout::CHECKPOINT_FILES.map(str::to_owned));
                descriptions::of_run(
                    read_plan(&folder.path().join(layout::PLAN))?,
                    &grant.input,
                    &parsed,
                )?
            }
            _ => self.call(name, request, &parsed, grants, problems)?,
        };
        if let ([grant], Some(parts)) = (&sources[..], &mut description.model) {
            self.fit_to_files(parts, grant)?;
            self.used()
                .model_configs
                .extend(parts.config.take().map(|config| (grant.input.clone(), config)));
        }
        let mut used = self.used();
        let defaults = std::mem::take(&mut description.tokenizer_defaults);
        let handles = used.descriptions.keep(description, &parsed);
        narrowing::check_handles(&self.caller, &handles)?;
        if let Some(tokenizer) = &handles.tokenizer {
            used.tokenizer_sources.entry(tokenizer.id.clone()).or_insert(sources);
            used.tokenizer_defaults.entry(tokenizer.id.clone()).or_insert(defaults);
        }
        Ok(serde_json::json!(handles).to_string())
    }

    fn fit_to_files(&self, parts: &mut ModelParts, grant: &Grant) -> Result<()> {
        let stored = parts.pretrained.as_ref().and_then(|pretrained| pretrained.stored.as_ref());
        let (Location::Folder(folder), Some(stored), Some(open_pickle)) =
            (&grant.location, stored, self.open_pickle)
        else {
            return Ok(());
        };
        stored.files.iter().try_for_each(|file| grant.resolve(file).map(drop))?;
        recipec_weights::fit_to_files(parts, folder, open_pickle, &self.cache)
    }

    /// The host keeps what plugins describe, so the limit holds for all replies together.
    fn count_reply(&self, text: &str) -> Result<()> {
        let mut used = self.used();
        let most = self.sandbox.limits.reply_bytes;
        used.replies.insert(digest::of_bytes(text.as_bytes()), text.len() as u64);
        let message =
            format!("the plugins' replies went past their limit of {}", byte_size(most as f64));
        let problem = Problem::error(Code::GuestLimit, message)
            .hint("if you expect them to need more, raise `--sandbox-reply`");
        if used.replies.values().sum::<u64>() > most { Err(problem.into()) } else { Ok(()) }
    }

    fn call(
        &self,
        name: &str,
        request: &str,
        parsed: &DescribeRequest,
        grants: Grants,
        problems: &mut Problems,
    ) -> Result<Description> {
        let plugin = self.available.iter().find(|plugin| plugin.name == name).ok_or_else(|| {
            let known = suggestion(name, self.available.iter().map(|plugin| &plugin.name));
            Problem::error(Code::UnknownComponent, format!("there is no plugin `{name}`"))
                .hint(format!("add it with `--plugin {name}=FILE`; {known}"))
        })?;
        let digest = digest::of_bytes(&plugin.bytes);
        self.used().digests.insert(name.to_owned(), digest.clone());
        let limits = self.sandbox.limits;
        let request = self.with_source_configs(request, parsed);
        let reply = Memo::new(grants, &self.cache, &digest, &request).reply(|host| {
            let guest = self.sandbox.load(name, &plugin.bytes, Role::Plugin)?;
            let model = parsed.options.get("export").cloned().unwrap_or_default();
            narrowing::check_model(&manifest::read(&guest, limits)?, model)?;
            Ok(guest.call(request.clone(), host, limits))
        })?;
        reply.value.iter().try_for_each(|text| self.count_reply(text))?;
        let mut found = reply.problems;
        let description = reply.value.and_then(|text| {
            descriptions::parse(json::parse(&text, name, &mut found)?, &mut found)
        });
        if description.is_none() && !found.has_errors() {
            found.push(failure(name, "its description is not valid"));
        }
        let description = found.require(description)?;
        problems.extend(found);
        Ok(description)
    }
}
