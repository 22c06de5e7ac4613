//! Calls plugins for a recipe, and keeps what they describe.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use recipec_data::digest;
use recipec_plan::exchange::{DescribeRequest, Handles, TokenizerHandle};
use recipec_plan::schema::Tokenizer;
use recipec_plan::wording::suggestion;
use recipec_plan::{Code, Problem, Problems, Result, json, schema_of};
use recipec_sandbox::{Guest, Limits, Role, Sandbox};
use serde_json::Value;

use crate::grants::Grants;
use crate::{Component, manifest};

pub(crate) struct Plugins {
    sandbox: Sandbox,
    available: Vec<Component>,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    digests: BTreeMap<String, String>,
    tokenizers: BTreeMap<String, Tokenizer>,
}

impl Plugins {
    pub fn new(sandbox: Sandbox, available: Vec<Component>) -> Self {
        Self { sandbox, available, used: Mutex::default() }
    }

    fn used(&self) -> MutexGuard<'_, Used> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The digest of each plugin that was called.
    pub fn digests(&self) -> BTreeMap<String, String> {
        self.used().digests.clone()
    }

    pub fn tokenizers(&self) -> BTreeMap<String, Tokenizer> {
        self.used().tokenizers.clone()
    }

    /// The JSON of the handles to what the plugin describes.
    pub fn describe(
        &self,
        name: &str,
        request: &str,
        grants: &Grants,
        problems: &mut Problems,
    ) -> Result<String> {
        let plugin = self.available.iter().find(|plugin| plugin.name == name).ok_or_else(|| {
            Problem::error(Code::UnknownComponent, format!("there is no plugin `{name}`"))
                .hint(suggestion(name, self.available.iter().map(|plugin| &plugin.name)))
        })?;
        let parsed: DescribeRequest = serde_json::from_str(request).map_err(|error| {
            Problem::error(
                Code::GuestFailed,
                format!("the request to `{name}` is not valid: {error}"),
            )
        })?;
        let grants = grants.narrowed_to(&parsed.sources)?;
        let guest = self.sandbox.load(name, &plugin.bytes, Role::Plugin)?;
        manifest::read(&guest)?;
        self.used().digests.insert(name.to_owned(), digest::of_bytes(&plugin.bytes));

        let reply = guest.call(request.to_owned(), Arc::new(grants), Limits::default());
        let mut found = reply.problems;
        let description = reply.value.and_then(|text| json::parse(&text, name, &mut found));
        let handles =
            description.and_then(|description| self.keep(description, &guest, &mut found));
        let handles = found.require(handles)?;
        problems.extend(found);
        Ok(serde_json::json!(handles).to_string())
    }

    fn keep(&self, description: Value, guest: &Guest, problems: &mut Problems) -> Option<Handles> {
        let Value::Object(parts) = description else {
            problems.push(guest.failure("its description is not a JSON object"));
            return None;
        };
        let mut handles = Handles::default();
        for (key, mut part) in parts.into_iter().filter(|(_, part)| !part.is_null()) {
            if key != "tokenizer" {
                problems
                    .push(guest.failure(format!("it describes `{key}`, which this release lacks")));
            } else if json::check(&mut part, &schema_of::<Tokenizer>(), &key, problems) {
                let tokenizer = serde_json::from_value(part)
                    .map_err(|error| problems.push(guest.failure(error)));
                handles.tokenizer = Some(self.keep_tokenizer(tokenizer.ok()?));
            }
        }
        Some(handles)
    }

    fn keep_tokenizer(&self, tokenizer: Tokenizer) -> TokenizerHandle {
        let tokenizers = &mut self.used().tokenizers;
        let mut handle = TokenizerHandle::default();
        handle.id = format!("tokenizer-{}", tokenizers.len() + 1);
        (handle.vocab_size, handle.special) = (tokenizer.vocab_size, tokenizer.special);
        tokenizers.insert(handle.id.clone(), tokenizer);
        handle
    }
}
