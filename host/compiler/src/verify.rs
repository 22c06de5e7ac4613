//! Checks a stored plan, hand-edited or not, as thoroughly as a fresh one.

use std::path::Path;

use recipec_data::inputs::{Binding, Inputs};
use recipec_data::{Dataset, Prepared, files, read_json};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::{Plan, Problems, Result};

use crate::Environment;

/// `copies` rebind inputs, and `settings` may change execution settings. No guest runs.
pub fn verify(
    path: &Path,
    copies: &[Binding],
    settings: &[Setting],
    environment: &Environment,
    problems: &mut Problems,
) -> Result<Prepared> {
    let Environment { cache, progress } = *environment;
    let prepared = read_json(path, problems).and_then(|mut document| {
        overrides::apply_execution(settings, &mut document, problems);
        let plan = Plan::from_json(document, problems)?;
        let inputs = problems.recover(Inputs::verify(
            &plan,
            files::parent(path),
            copies,
            cache,
            progress,
        ))?;
        let dataset = Dataset::open(&plan, &inputs, cache, progress, problems)?;
        Some(Prepared { plan, inputs, dataset })
    });
    problems.require(prepared)
}
