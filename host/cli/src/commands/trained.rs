//! Loads the checkpoint that a command names.

use recipec_plan::Result;
use recipec_store::inputs::Binding;
use recipec_store::{Cache, Environment};
use recipec_train::{Hardware, Trained, best_checkpoint};

use crate::arguments::Checkpoint;
use crate::console::Console;

pub(super) fn load(
    Checkpoint { run, best, .. }: &Checkpoint,
    copies: &[Binding],
    hardware: Option<&Hardware>,
    console: &Console,
) -> Result<Trained> {
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    console.reporting(|problems| {
        let path = if *best { best_checkpoint(run, problems)? } else { run.clone() };
        Trained::load(&path, copies, hardware, environment, problems)
    })
}
