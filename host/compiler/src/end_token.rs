//! Lets a model learn to stop under LoRA, which freezes the row of its end token.

use recipec_data::{Chat, TextCodec};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::{Code, Plan, Problem, Problems, lower};
use recipec_store::Progress;
use recipec_store::inputs::Inputs;
use recipec_weights::OpenPickle;

const NEIGHBOURS: usize = 4;
/// In SmolLM2, `<|im_end|>` and an unused token are at 0.9999, and after its tuning at 0.991.
const TWIN_COSINE: f32 = 0.999;

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The rows of tokens that were never seen stay near zero, or all drift the same way. An input row
/// barely moves from its twins even when the token is learned, since little follows an end.
fn is_untrained(
    plan: &Plan,
    inputs: &Inputs,
    (spec, is_output): (&ParameterSpec, bool),
    id: usize,
    open_pickle: OpenPickle,
    progress: &dyn Progress,
) -> Option<bool> {
    let count = spec.shape[0] - spec.added_rows;
    if id >= count {
        return Some(true);
    }
    let around = |row: usize| row.saturating_sub(NEIGHBOURS)..count.min(row + NEIGHBOURS + 1);
    let ranges = [around(id), around(count - 1), around(count / 4)];
    let rows =
        recipec_weights::rows(&plan.model, inputs, &spec.name, &ranges, open_pickle, progress)?;
    let numbered = || ranges.iter().cloned().flatten().zip(rows.iter().flatten());
    let own = &rows[0][id - ranges[0].start];
    let usual = rows[2].iter().map(|row| dot(row, row)).sum::<f32>() / rows[2].len() as f32;
    let is_twin =
        |row: &[f32]| dot(own, row) > TWIN_COSINE * (dot(own, own) * dot(row, row)).sqrt();
    let has_twin = numbered().any(|(other, row)| other != id && is_twin(row));
    Some(dot(own, own) < 0.01 * usual || (is_output && has_twin))
}

/// What cannot be read here is reported by the checks that follow.
pub(crate) fn make_trainable(
    plan: &mut Plan,
    inputs: &Inputs,
    open_pickle: OpenPickle,
    progress: &dyn Progress,
    problems: &mut Problems,
) -> Option<()> {
    plan.model
        .lora
        .as_ref()
        .filter(|_| plan.data.reader.conversations().is_some() && !plan.data.has_first_rules())?;
    let specs = lower(&plan.model).parameters;
    let [embedding, head] = ["embedding", "head"]
        .map(|name| specs.iter().find(|spec| spec.name == format!("decoder.{name}.weight")));
    let output = head.or(embedding).filter(|spec| !spec.is_trained)?;
    let codec = TextCodec::new(plan.tokenizer().ok()?).ok()?;
    let id = *Chat::of(plan, &codec).ok()??.end_ids(&codec).ok()?.first()?;
    let mut tables = embedding.into_iter().chain(head);
    tables.find(|spec| {
        codec.is_special(id)
            && is_untrained(
                plan,
                inputs,
                (spec, spec.name == output.name),
                id as usize,
                open_pickle,
                progress,
            ) == Some(true)
    })?;

    let module = output.name.trim_end_matches(".weight");
    plan.model.lora.as_mut()?.modules_to_save.push(module.to_owned());
    let token = codec.decode(&[id]).ok()?;
    let message = format!(
        "the model has never learned `{token}`, which ends an answer, so `{module}` trains beside the adapters"
    );
    let hint = "to train fewer weights, start from an instruct model, or choose a `template` that ends with the model's own token";
    problems
        .push(Problem::note(Code::NoEffect, message).at("model.lora.modules_to_save").hint(hint));
    Some(())
}
