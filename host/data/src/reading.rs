//! What a reader needs.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use recipec_plan::Result;
use recipec_plan::schema::Data;

use crate::TextCodec;
use crate::ledger::Accounts;
use crate::text::TextSettings;
use recipec_store::files::Lease;
use recipec_store::inputs::Pinned;
use recipec_store::{Area, Cache, Progress};

pub(crate) struct Reading<'a> {
    pub data: &'a Data,
    pub codec: &'a TextCodec,
    pub cache: &'a Cache,
    pub progress: &'a dyn Progress,
    pub text: TextSettings,
    pub accounts: &'a Accounts,
    /// On the cache entries that have been opened.
    pub leases: &'a Mutex<Vec<Lease>>,
}

impl Reading<'_> {
    /// A cache entry that is made from `source`. It is filed under the source's digest, so it is
    /// kept only if the source stayed the same while `produce` read it.
    pub fn cached<T>(
        &self,
        source: &Pinned,
        (area, key): (Area, &str),
        produce: impl FnOnce(&Path) -> Result<()>,
        open: impl Fn(&Path) -> Result<T>,
    ) -> Result<T> {
        let guarded = |entry: &Path| {
            let produced = produce(entry);
            source.watch().map_or(Ok(()), |watch| watch.require_intact()).and(produced)
        };
        let (opened, lease) = self.cache.entry(area, key, guarded, open)?;
        self.leases.lock().unwrap_or_else(PoisonError::into_inner).push(lease);
        Ok(opened)
    }
}
