//! Costs a stored model from its config alone.

use std::path::Path;

use recipec_compiler::{Arguments, stored_model};
use recipec_plan::estimate::{Disk, Flops, Load};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::schema::{DeviceCount, Lora, Model, Optimizer, Parallel, Part, Train};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result, json, json_schema, lower};
use recipec_store::Cache;
use recipec_store::inputs::{Binding, LinkPolicy};
use serde_json::json;

use super::{Page, cost};
use crate::arguments::Explain;
use crate::console::Console;

const PLUGIN: &str = "hf-model";
const USUAL_SEQ_LEN: usize = 2048;
const SETTINGS: [&str; 8] = [
    "seq_len",
    "lora_rank",
    "train.micro_batch",
    "train.recompute",
    "train.precision",
    "parallel.devices",
    "parallel.shard",
    "parallel.memory",
];

struct Assumed {
    seq_len: Option<usize>,
    lora_rank: usize,
    train: Train,
    parallel: Parallel,
}

fn assumed(settings: &[Setting], problems: &mut Problems) -> Result<Assumed> {
    for Setting { key, .. } in settings.iter().filter(|setting| !SETTINGS.contains(&&*setting.key))
    {
        let problem =
            Problem::error(Code::NoEffect, format!("`{key}` has no part in costing a model"))
                .at(key);
        problems.push(problem.hint(format!("the settings are {}", listed(SETTINGS))));
    }
    problems.stop_on_error()?;
    let size = |least: u32| json!({ "type": "integer", "minimum": least, "maximum": 1 << 24 });
    let schema =
        json!({ "type": "object", "properties": { "seq_len": size(1), "lora_rank": size(0) } });
    let sizes = overrides::parameters(settings, &schema, problems);
    let mut sections = json!({ "train": { "micro_batch": 1 }, "parallel": {} });
    overrides::apply(settings, &mut sections, problems);
    for name in ["train", "parallel"] {
        json::check(&mut sections[name], &json_schema()["properties"][name], name, problems);
    }
    let mut read = || {
        let size =
            |name: &str| sizes.get(name).and_then(|size| size.as_u64()).map(|size| size as usize);
        let mut train: Train = serde_json::from_value(sections["train"].take()).ok()?;
        let parallel: Parallel = serde_json::from_value(sections["parallel"].take()).ok()?;
        let devices = if let DeviceCount::Exactly(count) = parallel.devices { count } else { 1 };
        train.global_batch = train.micro_batch * devices;
        Some(Assumed {
            seq_len: size("seq_len"),
            lora_rank: size("lora_rank").unwrap_or(0),
            train,
            parallel,
        })
    };
    problems.require(read())
}

/// As the built-in recipes do it: the connector trains whole, and all else is frozen.
fn adapt(model: &mut Model, rank: usize) {
    let names = |keep: fn(&Part) -> bool| {
        Vec::from_iter(model.parts().into_iter().filter(keep).map(|part| part.name().to_owned()))
    };
    let targets = names(|part| [Part::Encoder, Part::Decoder].contains(part));
    let frozen = names(|part| *part != Part::Connector);
    model.lora = Some(Lora::new(rank, 1.0, targets));
    model.frozen = frozen;
}

pub(super) fn explain_model(
    Explain { subject, choices, sandboxing }: &Explain,
    console: &Console,
) -> Result<()> {
    console.origins().settings.clone_from(&choices.settings);
    if !choices.inputs.is_empty() {
        let problem =
            Problem::error(Code::NoEffect, "a model is costed without inputs").at("--input");
        return Err(problem
            .hint("to count your data in, use `recipec explain RECIPE --input …`")
            .into());
    }
    let Assumed { seq_len, lora_rank, train, parallel } =
        console.reporting(|problems| assumed(&choices.settings, problems))?;
    let inputs = [Binding { name: "model".to_owned(), source: subject.clone() }];
    let arguments = Arguments {
        inputs: &inputs,
        settings: &[],
        folder: Path::new("."),
        limits: sandboxing.limits(),
        links: &LinkPolicy::allowing(&choices.links.allow_read)?,
        resumed: None,
    };
    let plugin = sandboxing.plugins()?.into_iter().find(|plugin| plugin.name == PLUGIN);
    let plugin = plugin.expect("it is built in");
    let cache = Cache::from_environment()?;
    let mut model =
        console.reporting(|problems| stored_model(plugin, &arguments, &cache, problems))?;
    if lora_rank > 0 {
        adapt(&mut model, lora_rank);
    }
    let longest = model.decoder.positions.max_len().unwrap_or(USUAL_SEQ_LEN);
    let tokens = seq_len.unwrap_or(longest.min(USUAL_SEQ_LEN)) as u64;
    let source = if model.encoder.is_some() { tokens } else { 0 };
    let tiles = u64::from(model.vision.is_some());
    let pixels = model.vision.as_ref().map_or(0, |vision| vision.image_size.pow(2) as u64);
    let sample = Load { source, tiles, pixels, ..Load::of_text(tokens) };

    let (graph, optimizer) = (lower(&model), Optimizer::default());
    let flops = Flops::of(&graph).for_sample(sample);
    let mut page = Page::default();
    cost::parameters(&mut page, &model, &graph);
    page.heading("Sample");
    let extra = if source > 0 {
        " on each side"
    } else if tiles > 0 {
        " and one tile of a picture"
    } else {
        ""
    };
    page.text(format!("{tokens} tokens{extra}, {flops:.2e} FLOPs"));
    page.field("flops_per_sample", flops);
    cost::memory(&mut page, &graph, (&train, &optimizer, &parallel), &|samples| {
        sample.times(samples as u64)
    })?;
    cost::disk(&mut page, Disk::of(&model, &optimizer), None);
    page.show(console)
}
