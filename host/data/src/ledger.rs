//! Where each record went. What is found is counted by the readers, and what is used by the splits.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use recipec_plan::Problem;
use serde::{Deserialize, Serialize};

/// Faults whose messages agree up to the first colon, told by the first of them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Kind {
    pub first: Problem,
    pub count: u64,
    pub places: Vec<String>,
}

/// Of records. Long texts and Megatron's files have none, and are used whole.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Ledger {
    pub found: u64,
    pub train: u64,
    pub validation: u64,
    pub test: u64,
    /// By reason.
    pub left_out: BTreeMap<String, u64>,
    /// The fields that no reader has a use for, and how many records have each.
    pub unread: BTreeMap<String, u64>,
}

/// What the readers of one plan keep together.
#[derive(Default)]
pub(crate) struct Accounts {
    ledger: Mutex<Ledger>,
    /// The bad records that are left out, after the digest of their source.
    pub skipped: Mutex<Vec<(String, Kind)>>,
}

impl Accounts {
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    pub(crate) fn enter(&mut self, part: usize, count: u64) {
        *[&mut self.train, &mut self.validation, &mut self.test][part] += count;
    }

    pub(crate) fn leave_out(&mut self, reason: &str, count: u64) {
        if count > 0 {
            *self.left_out.entry(reason.to_owned()).or_default() += count;
        }
    }
}
