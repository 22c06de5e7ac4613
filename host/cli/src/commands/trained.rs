//! Opens the checkpoint, or the pretrained model, that a command names.

use recipec_compiler::with_settings;
use recipec_plan::{Code, Problem, Result};
use recipec_store::inputs::Binding;
use recipec_store::{Cache, Environment};
use recipec_train::{Stored, best_checkpoint};

use super::pretrained::{self, Material, is_pretrained};
use crate::arguments::{Checkpoint, Subject};
use crate::console::Console;
use crate::sandboxing::Sandboxing;

pub(super) fn open_checkpoint(
    Checkpoint { run, best, .. }: &Checkpoint,
    copies: &[Binding],
    console: &Console,
) -> Result<Stored> {
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    console.reporting(|problems| {
        let path = if *best { best_checkpoint(run, problems)? } else { run.clone() };
        Stored::open(&path, copies, environment, problems)
    })
}

/// `inputs` are those that are no data. Its plan reads data as the subject's settings say.
pub(super) fn open(
    (subject, inputs): (&Subject, &[Binding]),
    material: Material,
    sandboxing: &Sandboxing,
    console: &Console,
) -> Result<Stored> {
    console.origins().settings.clone_from(&subject.settings);
    let mut reading = subject.settings.clone();
    let mut stored = if is_pretrained(&subject.checkpoint.run) {
        reading.retain(|setting| setting.is_override());
        pretrained::open((subject, inputs), material, sandboxing, console)?
    } else if subject.recipe.is_some() {
        let problem = Problem::error(Code::NoEffect, "a run has its recipe already");
        return Err(problem.at("--recipe").hint("leave it out").into());
    } else {
        sandboxing.require_unused()?;
        open_checkpoint(&subject.checkpoint, inputs, console)?
    };
    if !reading.is_empty() {
        stored.plan =
            console.reporting(|problems| with_settings(&stored.plan, &reading, problems))?;
    }
    Ok(stored)
}
