//! Calls plugins for a recipe, and keeps what they describe.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use recipec_data::inputs::Location;
use recipec_data::{digest, layout, read_plan};
use recipec_plan::exchange::{DescribeRequest, Description};
use recipec_plan::wording::suggestion;
use recipec_plan::{Code, Problem, Problems, Result, json};
use recipec_sandbox::{Limits, Role, Sandbox};

use crate::descriptions::{self, Descriptions};
use crate::grants::Grants;
use crate::{Component, manifest};

/// A plugin that fits itself to data reads all of it, which a gzipped file makes ten times as much.
const FUEL_PER_BYTE: u64 = 5000;

pub(crate) struct Plugins {
    sandbox: Sandbox,
    available: Vec<Component>,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    digests: BTreeMap<String, String>,
    descriptions: Descriptions,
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

    pub fn descriptions(&self) -> Descriptions {
        self.used().descriptions.clone()
    }

    /// The JSON of the handles to what the plugin describes.
    pub fn describe(
        &self,
        name: &str,
        request: &str,
        grants: &Grants,
        problems: &mut Problems,
    ) -> Result<String> {
        let parsed: DescribeRequest = serde_json::from_str(request).map_err(|error| {
            Problem::error(
                Code::GuestFailed,
                format!("the request to `{name}` is not valid: {error}"),
            )
        })?;
        let grants = grants.narrowed_to(&parsed.sources)?;
        let description = match &grants.0[..] {
            [grant] if let Location::Checkpoint(folder) = &grant.location => {
                grant.opened().extend(layout::CHECKPOINT_FILES.map(str::to_owned));
                descriptions::of_run(
                    read_plan(&folder.path().join(layout::PLAN))?,
                    &grant.input,
                    &parsed,
                )?
            }
            _ => self.call(name, request, grants, problems)?,
        };
        Ok(serde_json::json!(self.used().descriptions.keep(description, &parsed)).to_string())
    }

    fn call(
        &self,
        name: &str,
        request: &str,
        grants: Grants,
        problems: &mut Problems,
    ) -> Result<Description> {
        let plugin = self.available.iter().find(|plugin| plugin.name == name).ok_or_else(|| {
            Problem::error(Code::UnknownComponent, format!("there is no plugin `{name}`"))
                .hint(suggestion(name, self.available.iter().map(|plugin| &plugin.name)))
        })?;
        let guest = self.sandbox.load(name, &plugin.bytes, Role::Plugin)?;
        manifest::read(&guest)?;
        self.used().digests.insert(name.to_owned(), digest::of_bytes(&plugin.bytes));

        let mut limits = Limits::default();
        limits.fuel += FUEL_PER_BYTE * grants.local_bytes();
        let reply = guest.call(request.to_owned(), Arc::new(grants), limits);
        let mut found = reply.problems;
        let description = reply.value.and_then(|text| {
            descriptions::parse(json::parse(&text, name, &mut found)?, &mut found)
        });
        if description.is_none() && !found.has_errors() {
            found.push(guest.failure("its description is not valid"));
        }
        let description = found.require(description)?;
        problems.extend(found);
        Ok(description)
    }
}
