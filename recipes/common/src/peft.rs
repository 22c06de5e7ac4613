//! Reads the config of the peft adapter that is bound to `adapter`.

use recipec_sdk::schema::Lora;
use recipec_sdk::{Code, Problem, RecipeContext, Result};
use serde_json::Value;

const INPUT: &str = "adapter";
const CONFIG: &str = "adapter_config.json";

/// These are read here or by the host, or say what the tensors show, or change nothing.
const KNOWN: &str = "r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern target_parameters \
    base_model_name_or_path target_modules exclude_modules modules_to_save layers_pattern \
    layers_to_transform fan_in_fan_out ensure_weight_tying peft_version task_type inference_mode \
    revision auto_mapping megatron_core qalora_group_size eva_config";

fn is_plain_lora(key: &str, value: &Value) -> bool {
    match (key, value) {
        ("peft_type", kind) => kind == "LORA",
        ("bias", kind) => kind == "none",
        // The others, such as PiSSA, also change the base's weights.
        ("init_lora_weights", Value::String(kind)) => {
            ["gaussian", "eva", "orthogonal"].contains(&kind.as_str())
        }
        ("init_lora_weights", _) | (_, Value::Null | Value::Bool(false)) => true,
        (_, Value::Object(fields)) if fields.is_empty() => true,
        _ => KNOWN.split_whitespace().any(|known| known == key),
    }
}

/// Its targets stand in until the host has seen its tensors.
pub(crate) fn bound_adapter(context: &RecipeContext) -> Result<Option<Lora>> {
    let refusal = |code, message: String, hint: &str| {
        Err(Problem::error(code, message).at(format!("inputs.{INPUT}")).hint(hint).into())
    };
    let config = match &context.input(INPUT)[..] {
        [] => return Ok(None),
        [source] if source.kind == "folder" => recipec_sdk::read_object(source, CONFIG)?,
        _ => None,
    };
    let Some(config) = config else {
        let hint = "bind what peft saved; of a run, what `recipec export RUN --adapter` writes";
        return refusal(
            Code::UnsupportedInput,
            format!("this is not one folder with an {CONFIG}"),
            hint,
        );
    };
    if let Some((key, value)) = config.iter().find(|(key, value)| !is_plain_lora(key, value)) {
        let message =
            format!("only plain LoRA can train on, and this adapter has `{key}`: {value}");
        return refusal(
            Code::UnsupportedModel,
            message,
            "merge it with peft, and bind that as `model`",
        );
    }

    let config = Value::Object(config);
    if context.bound("model").is_none() {
        let base = config["base_model_name_or_path"].as_str().unwrap_or("SOURCE");
        let scheme = if base.starts_with(['/', '.']) { "" } else { "hf:" };
        let hint = format!("bind its base too, with `--input model={scheme}{base}`");
        return refusal(Code::MissingInput, "an adapter needs its `model`".to_owned(), &hint);
    }
    let rank = config["r"].as_u64().filter(|rank| (1..=65_536).contains(rank));
    let Some((rank, alpha)) = rank.zip(config["lora_alpha"].as_f64()) else {
        let message = format!("{CONFIG} states no `r` and `lora_alpha`");
        return refusal(Code::MissingKey, message, "copy the file again");
    };
    let factor = if config["use_rslora"] == true { (rank as f64).sqrt() } else { 1.0 };
    let mut lora = Lora::new(rank as usize, alpha * factor, vec![Lora::ALL_LINEAR.to_owned()]);
    lora.dropout = config["lora_dropout"].as_f64().unwrap_or(0.0);
    lora.adapter = Some(INPUT.to_owned());
    Ok(Some(lora))
}
