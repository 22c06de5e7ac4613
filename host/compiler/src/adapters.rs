//! What `build` settles and foretells about LoRA adapters.

use recipec_plan::schema::{Lora, Part};
use recipec_plan::{Code, Plan, Problem, lower};
use recipec_weights::peft::Layout;
use serde_json::{Value, json};

use crate::Arguments;

/// Adapters beside weights that all train would save nothing, so a draft that freezes nothing has
/// not meant that, unless the user has said so.
pub(crate) fn freeze_base(model: &mut Value, arguments: &Arguments) {
    let is_meant = arguments.settings.iter().any(|setting| setting.key == "freeze")
        || arguments.resumed.is_some_and(|plan| plan.model.frozen.is_empty());
    let is_unsaid = model["frozen"].as_array().map_or(model["frozen"].is_null(), Vec::is_empty);
    let Some(targets) = model["lora"]["targets"].as_array().filter(|_| is_unsaid && !is_meant)
    else {
        return;
    };
    let is_frozen = |part: &&str| {
        let mut targets = targets.iter().filter_map(Value::as_str);
        *part != Part::Connector.name() || targets.any(|it| it == Lora::ALL_LINEAR)
    };
    let pretrained = model["pretrained"].as_array().into_iter().flatten();
    let parts =
        pretrained.filter_map(|it| it["parts"].as_array()).flatten().filter_map(Value::as_str);
    model["frozen"] = json!(Vec::from_iter(parts.filter(is_frozen)));
}

/// So that nobody learns it only after training.
pub(crate) fn limit_of_export(plan: &Plan) -> Option<Problem> {
    let model = &plan.model;
    if model.export.is_none() {
        let message =
            "transformers has no architecture with this mix of blocks, so the run will not export";
        let note = Problem::note(Code::UnsupportedModel, message)
            .hint("`eval` and `generate` will take it");
        return (!model.pretrained.is_empty()).then_some(note);
    }
    model.lora.as_ref()?;
    let reason = Layout::of(model, &lower(model).parameters).err()?;
    let hint = match model.pretrained.iter().any(|it| it.stored.is_none()) {
        true => {
            "to go on with a run's adapter, export it with `--adapter`, and bind that as `adapter` beside its `model`"
        }
        false => "it will export with the adapters merged in",
    };
    Some(
        Problem::note(Code::Conflict, format!("the run will not export as an adapter: {reason}"))
            .hint(hint),
    )
}
