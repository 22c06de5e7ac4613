//! What an export has to ask of the pretrained model itself. A checkpoint may be a stranger's, or old.

use std::path::{Path, PathBuf};

use recipec_data::export::{
    carried_code, foreign_code, remove_code, source_settings, unrecorded_source,
};
use recipec_plan::schema::{Pretrained, SourceSettings};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Plan, Problem, Problems, Result};
use recipec_store::Environment;
use recipec_store::inputs::{Binding, Inputs, LinkPolicy, Location};

/// `folder` is the plan's.
pub(super) fn place_of(
    model: &Pretrained,
    plan: &Plan,
    folder: &Path,
    copies: &[Binding],
) -> Option<PathBuf> {
    let copy = copies.iter().find(|copy| copy.name == model.input).map(|copy| copy.source.clone());
    copy.or_else(|| Location::recorded(plan.inputs.get(&model.input)?.first()?, folder))
}

fn rebinding(input: &str) -> String {
    format!("if the pretrained model has moved, add `--input {input}=SOURCE`")
}

pub(super) fn consult(
    plan: &mut Plan,
    folder: &Path,
    copies: &[Binding],
    environment: Environment,
    problems: &mut Problems,
) -> Result<()> {
    if let Some(Pretrained { input, .. }) = unrecorded_source(plan).cloned() {
        plan.source_settings = settings_of(plan, &input, folder, copies, environment).unwrap_or_else(|_| {
            let message = "the pretrained model cannot be read, so the export lacks its generation settings";
            problems.push(Problem::warning(Code::MissingInput, message).hint(rebinding(&input)));
            None
        });
    }
    if carried_code(plan).is_empty() {
        return Ok(());
    }
    let find = |model: &Pretrained| {
        let message = "the export carries code, and the model that it must come from is not there";
        let place =
            place_of(model, plan, folder, copies).and_then(|place| Location::find(&place).ok());
        place.ok_or_else(|| {
            Problem::error(Code::MissingInput, message).hint(rebinding(&model.input))
        })
    };
    let models = plan.model.pretrained.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    let foreign = foreign_code(plan, &Vec::from_iter(&models))?;
    remove_code(plan, &foreign);
    let [foreign, own] = [foreign, carried_code(plan)]
        .map(|code| Vec::from_iter(code.iter().map(ToString::to_string)));
    if !foreign.is_empty() {
        let message =
            format!("left out, as code that is not the pretrained model's: {}", listed(foreign));
        problems.push(Problem::warning(Code::ExportedCode, message).hint("distrust this run"));
    }
    if !own.is_empty() {
        let message = format!("the export holds the pretrained model's code: {}", listed(own));
        let note = Problem::note(Code::ExportedCode, message);
        problems.push(note.hint("transformers runs it under `trust_remote_code`"));
    }
    Ok(())
}

fn settings_of(
    plan: &Plan,
    input: &str,
    folder: &Path,
    copies: &[Binding],
    environment: Environment,
) -> Result<Option<SourceSettings>> {
    // With a tokenizer from elsewhere, the model's settings do not hold.
    if plan.inputs.contains_key("tokenizer") {
        return Ok(None);
    }
    let mut sources = plan.inputs.clone();
    let mut copies = copies.to_vec();
    sources.retain(|name, _| name == input);
    copies.retain(|copy| copy.name == input);
    let inputs = Inputs::verify(&sources, folder, &copies, environment)?;
    let location = inputs.only(input).and_then(|pinned| pinned.location());
    source_settings(location.as_slice(), true, &LinkPolicy::allowing(&[])?)
}
