//! Remembers a plugin's reply. A guest is a pure function of its request and of what it reads, so
//! the reply holds for as long as all of that is the same.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use recipec_plan::{Problems, Result};
use recipec_sandbox::{GuestFile, GuestRecords, Host, Reply};
use recipec_store::{Area, Cache, digest};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::grants::Grants;

/// Raise it whenever the same files would give a guest other records.
const CACHE_VERSION: u32 = 3;

/// With a source's id and a path in it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Access {
    Listing(String, String),
    File(String, String),
    /// The files that reading it as records opens.
    Records(String, String),
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The digest of what each access gave, if it succeeded.
    seen: Vec<(Access, Option<String>)>,
    value: String,
    problems: Problems,
}

/// A plugin's host, which notes what is read.
pub(crate) struct Memo {
    grants: Grants,
    cache: Cache,
    key: String,
    seen: Mutex<BTreeMap<Access, Option<String>>>,
}

impl Memo {
    pub fn new(grants: Grants, cache: &Cache, plugin_digest: &str, request: &str) -> Self {
        let key = json!([CACHE_VERSION, plugin_digest, request, grants.identity()]).to_string();
        Self { grants, cache: cache.clone(), key, seen: Mutex::default() }
    }

    /// The reply of last time, or else that of `call`.
    pub fn reply(self, call: impl FnOnce(Arc<dyn Host>) -> Result<Reply>) -> Result<Reply> {
        let entry = self.cache.recall::<Entry>(Area::Descriptions, &self.key);
        let still_holds =
            |entry: &Entry| entry.seen.iter().all(|(access, seen)| self.look(access) == *seen);
        if let Some(Entry { seen, value, problems }) = entry.filter(still_holds) {
            for (access, _) in seen.iter().filter(|(_, digest)| digest.is_some()) {
                if let Access::File(source, path) = access {
                    // The plan pins what was opened.
                    self.grants.open(source, path)?;
                }
            }
            return Ok(Reply { value: Some(value), problems });
        }
        let memo = Arc::new(self);
        let reply = call(memo.clone())?;
        memo.grants.0.iter().try_for_each(|grant| grant.require_untouched())?;
        if let Some(value) = reply.value.clone().filter(|_| !reply.problems.has_errors()) {
            let seen = memo.seen.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let entry =
                Entry { seen: seen.into_iter().collect(), value, problems: reply.problems.clone() };
            memo.cache.remember(Area::Descriptions, &memo.key, &entry);
        }
        Ok(reply)
    }

    fn look(&self, access: &Access) -> Option<String> {
        match access {
            Access::Listing(source, path) => Some(digest::of_bytes(
                self.grants.entries(source, path).ok()?.join("\0").as_bytes(),
            )),
            Access::Records(source, path) => {
                let names = self.grants.find(source).ok()?.record_files(path).ok()?;
                Some(digest::of_bytes(names.join("\0").as_bytes()))
            }
            Access::File(source, path) => self.grants.digest_of(source, path, &self.cache).ok(),
        }
    }

    fn note(&self, access: Access) {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        seen.entry(access).or_insert_with_key(|access| self.look(access));
    }
}

impl Host for Memo {
    fn entries(&self, source: &str, path: &str) -> Result<Vec<String>> {
        self.note(Access::Listing(source.into(), path.into()));
        self.grants.entries(source, path)
    }

    fn open(&self, source: &str, path: &str) -> Result<Box<dyn GuestFile>> {
        self.note(Access::File(source.into(), path.into()));
        self.grants.open(source, path)
    }

    fn open_records(
        &self,
        source: &str,
        path: &str,
        options: &str,
    ) -> Result<Box<dyn GuestRecords>> {
        self.note(Access::Records(source.into(), path.into()));
        for name in self.grants.find(source)?.record_files(path)? {
            self.note(Access::File(source.into(), name));
        }
        self.grants.open_records(source, path, options)
    }

    fn size_of_records(&self, source: &str, path: &str) -> u64 {
        self.grants.size_of_records(source, path)
    }

    fn describe(&self, plugin: &str, request: &str) -> Reply {
        self.grants.describe(plugin, request)
    }
}
