//! An output replaces only an empty file or one that is wholly of its own kind, so that a slip of
//! `-o` loses nothing.

use std::path::Path;

use recipec_data::text;
use recipec_plan::{Code, Problem, Result, json_schema};
use recipec_store::{files, layout};
use serde_json::{Map, Value};

/// Larger than any plan, report or component.
const MOST_BYTES: u64 = 1 << 28;

#[derive(Clone, Copy)]
pub(super) enum Output {
    Plan,
    Report,
    Component,
}

/// It need not be valid: the user may be building again to undo an edit.
fn is_plan(text: &str) -> bool {
    serde_json::from_str(text).is_ok_and(|fields: Map<String, Value>| {
        ["format", "recipe", "inputs", "model"].iter().all(|key| fields.contains_key(*key))
            && fields.keys().all(|key| json_schema()["properties"].get(key).is_some())
    })
}

pub(super) fn in_use(path: &Path, reason: &str) -> Result<()> {
    let problem = Problem::error(Code::OutputInUse, format!("{reason}, so it is not replaced"));
    Err(problem.at(path.display()).hint("choose another name with `-o`").into())
}

impl Output {
    fn is_kind_of(self, bytes: &[u8]) -> bool {
        match self {
            Self::Plan => text::decode(bytes).is_some_and(|text| is_plan(&text)),
            Self::Report => str::from_utf8(bytes).is_ok_and(recipec_report::is_report),
            Self::Component => recipec_sandbox::is_component(bytes),
        }
    }

    pub fn require_free(self, path: &Path) -> Result<()> {
        let (folder, name) = (files::parent(path), files::name_of(path));
        let is_of_run = (layout::is_run(folder) || layout::is_checkpoint(folder))
            && match self {
                Self::Report if name == layout::REPORT => false,
                _ => [layout::PLAN, layout::METRICS, layout::SAMPLES, layout::REPORT]
                    .contains(&&*name),
            };
        if is_of_run {
            return in_use(path, "this file belongs to a run");
        }
        let is_replaceable = |bytes: Vec<u8>| bytes.is_empty() || self.is_kind_of(&bytes);
        if !path.exists()
            || (path.is_file() && files::read_limited(path, MOST_BYTES).is_ok_and(is_replaceable))
        {
            return Ok(());
        }
        let kind = ["a plan", "a report", "a component"][self as usize];
        in_use(path, &format!("this exists and is not {kind}"))
    }

    /// The place is looked at again, since making the content may have taken long.
    pub fn write(self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.require_free(path).and_then(|()| files::write_atomically(path, bytes))
    }
}
