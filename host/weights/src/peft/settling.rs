//! Makes a model's LoRA settings those of the adapter that it starts from.

use std::collections::BTreeSet;

use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Lora, Model};
use recipec_plan::tensor_map::Mapping;
use recipec_plan::wording::listed;
use recipec_plan::{Result, lower};
use recipec_store::inputs::Inputs;
use recipec_store::{Environment, files};
use serde_json::Value;

use super::layout::{PREFIX, loaded_mappings, module_of};
use super::reader::{MERGE_IT, misfit, open_file};

const MOST_CONFIG_BYTES: u64 = 16 << 20;

type Names = BTreeSet<String>;

fn modules(mapping: &Mapping) -> Vec<String> {
    mapping.parameters.iter().map(|spec| module_of(&spec.name).to_owned()).collect()
}

fn adapted_by(model: &Model, targets: &[String]) -> Names {
    let mut model = model.clone();
    model.lora = Some(Lora::new(1, 1.0, targets.to_vec()));
    let adapters = lower(&model).parameters.into_iter().filter(|spec| spec.is_adapter);
    adapters.map(|spec: ParameterSpec| module_of(&spec.name).to_owned()).collect()
}

fn in_any_block(name: &str) -> String {
    let steps = name.split('.').map(|step| if step.parse::<usize>().is_ok() { "*" } else { step });
    Vec::from_iter(steps).join(".")
}

/// The shortest list that covers just these.
fn targets_for(model: &Model, wanted: &Names) -> Result<Vec<String>> {
    let general = Names::from_iter(wanted.iter().map(|name| in_any_block(name)));
    let exact = Vec::from_iter(wanted.iter().cloned());
    let lists = [Vec::from_iter(general), vec![Lora::ALL_LINEAR.to_owned()], exact.clone()];
    let found =
        lists.into_iter().find(|list| !list.is_empty() && adapted_by(model, list) == *wanted);
    found.ok_or_else(|| match Vec::from_iter(wanted.difference(&adapted_by(model, &exact))) {
        others if others.is_empty() => {
            misfit("the adapter is for no layer of this model", MERGE_IT)
        }
        others => misfit(format!("these take no adapter here: {}", listed(others)), MERGE_IT),
    })
}

/// One scale serves all of a model's adapters.
fn require_one_scale(config: &Value, lora: &Lora) -> Result<()> {
    let patterns = ["rank_pattern", "alpha_pattern"].map(|name| config[name].as_object());
    for module in patterns.into_iter().flatten().flat_map(|pattern| pattern.keys()) {
        let own = |pattern: &str, usual: &str| {
            config[pattern][module].as_f64().or(config[usual].as_f64())
        };
        let rank = own("rank_pattern", "r")
            .map(|it| if config["use_rslora"] == true { it.sqrt() } else { it });
        let scale = own("alpha_pattern", "lora_alpha").zip(rank).map(|(alpha, rank)| alpha / rank);
        if !scale.is_some_and(|scale| (scale / lora.scale() - 1.0).abs() < 1e-9) {
            return Err(misfit(
                format!("the adapter scales `{module}` otherwise than the rest"),
                MERGE_IT,
            ));
        }
    }
    Ok(())
}

/// Writes `targets`, and adds to `modules_to_save`. Opening the adapter then checks the result.
pub fn settle(model: &mut Model, inputs: &Inputs, environment: Environment) -> Result<()> {
    let Some(mut lora) = model.lora.clone() else { return Ok(()) };
    let Some((input, export)) = lora.adapter.clone().zip(model.export.as_ref()) else {
        return Ok(());
    };
    let Some(pinned) = inputs.only(&input) else { return Ok(()) };
    let file = open_file(pinned, &input, environment)?;
    let config =
        files::read_limited(&pinned.path().join("adapter_config.json"), MOST_CONFIG_BYTES)?;
    let config = config.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&config);
    let config: Value = serde_json::from_slice(config).unwrap_or_default();
    require_one_scale(&config, &lora)?;

    let stacks = Vec::from_iter(
        config["target_parameters"].as_array().into_iter().flatten().filter_map(Value::as_str),
    );
    let has = |name: &str| file.info(&format!("{PREFIX}{name}")).is_some();
    let (specs, mut wanted) = (lower(model).parameters, Names::new());
    for mapping in loaded_mappings(export, &specs) {
        let has_halves = match mapping.stacked {
            Some(_) => stacks.iter().any(|ending| mapping.name.ends_with(ending)),
            None => {
                mapping.name.ends_with(".weight")
                    && has(&format!("{}.lora_A.weight", module_of(&mapping.name)))
            }
        };
        if has_halves {
            wanted.extend(modules(&mapping));
        } else if has(&mapping.name) {
            lora.modules_to_save.extend(mapping.parameters.iter().map(|spec| spec.name.clone()));
        }
    }
    lora.targets = targets_for(model, &wanted)?;
    model.lora = Some(lora);
    Ok(())
}
