//! Costs a stored model from its config alone.

use recipec_plan::estimate::{Disk, Flops, Graphs, Job, Load};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::schema::{DeviceCount, Lora, Model, Optimizer, Parallel, Part, Quantize, Train};
use recipec_plan::wording::{counted, suggestion};
use recipec_plan::{Code, Problem, Problems, Result, json, json_schema, lower};
use serde::Deserialize;
use serde_json::json;

use super::duration::duration;
use super::{Page, cost};
use crate::arguments::Explain;
use crate::commands::pretrained::describe;
use crate::console::Console;

const USUAL_SEQ_LEN: usize = 2048;
const USUAL_SAMPLES: u64 = 1000;
const SETTINGS: [&str; 16] = [
    "seq_len",
    "stage",
    "freeze",
    "lora_rank",
    "lora_dropout",
    "lora_targets",
    "quantize",
    "optimizer.kind",
    "train.steps",
    "train.global_batch",
    "train.micro_batch",
    "train.recompute",
    "train.precision",
    "parallel.devices",
    "parallel.shard",
    "parallel.memory",
];

#[derive(Deserialize)]
struct Assumed {
    seq_len: Option<usize>,
    stage: Option<u32>,
    freeze: Option<Vec<String>>,
    lora_rank: Option<usize>,
    lora_dropout: Option<f64>,
    lora_targets: Option<String>,
    quantize: Option<String>,
    train: Train,
    optimizer: Optimizer,
    parallel: Parallel,
}

fn assumed(settings: &[Setting], problems: &mut Problems) -> Result<Assumed> {
    for Setting { key, .. } in settings.iter().filter(|setting| !SETTINGS.contains(&&*setting.key))
    {
        let problem =
            Problem::error(Code::NoEffect, format!("`{key}` has no part in costing a model"))
                .at(key);
        problems.push(problem.hint(format!("the settings are {}", SETTINGS.join(", "))));
    }
    problems.stop_on_error()?;
    let size = |least: u32| json!({ "type": "integer", "minimum": least, "maximum": 1 << 24 });
    let properties = json!({
        "seq_len": size(1),
        "stage": { "type": "integer", "minimum": 1, "maximum": 2 },
        "freeze": { "type": "array", "items": { "type": "string" } },
        "lora_rank": size(0),
        "lora_dropout": { "type": "number", "minimum": 0, "exclusiveMaximum": 1 },
        "lora_targets": { "type": "string", "enum": [Lora::ALL_LINEAR] },
        "quantize": { "type": "string", "enum": ["none", "nf4"] },
    });
    let parameters = overrides::parameters(
        settings,
        &json!({ "type": "object", "properties": properties }),
        problems,
    );
    let mut all = json!({ "train": { "micro_batch": 1 }, "optimizer": {}, "parallel": {} });
    overrides::apply(settings, &mut all, problems);
    for name in ["train", "optimizer", "parallel"] {
        json::check(&mut all[name], &json_schema()["properties"][name], name, problems);
    }
    parameters.into_iter().for_each(|(name, value)| all[name] = value);

    let mut assumed: Assumed = problems.require(serde_json::from_value(all).ok())?;
    let devices =
        if let DeviceCount::Exactly(count) = assumed.parallel.devices { count } else { 1 };
    if !settings.iter().any(|setting| setting.key == "train.global_batch") {
        assumed.train.global_batch = assumed.train.micro_batch * devices;
    }
    Ok(assumed)
}

/// As the built-in recipes do it: the connector trains whole, and all else is frozen.
fn adapt(model: &mut Model, assumed: &Assumed) -> Result<()> {
    let Some(rank) = assumed.lora_rank.filter(|&rank| rank > 0) else {
        let given = [
            ("quantize", assumed.quantize.as_deref() == Some("nf4")),
            ("lora_dropout", assumed.lora_dropout.is_some()),
            ("lora_targets", assumed.lora_targets.is_some()),
        ];
        return given.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(key, _)| {
            let problem =
                Problem::error(Code::NoEffect, format!("`{key}` is for training adapters"));
            Err(problem.at(key).hint("add `--set lora_rank=16`").into())
        });
    };
    let names = |keep: &dyn Fn(&Part) -> bool| {
        Vec::from_iter(model.parts().into_iter().filter(keep).map(|part| part.name().to_owned()))
    };
    let language = names(&|part| [Part::Encoder, Part::Decoder].contains(part));
    let mut lora =
        Lora::new(rank, 1.0, assumed.lora_targets.clone().map_or(language, |all| vec![all]));
    lora.dropout = assumed.lora_dropout.unwrap_or(0.0);
    model.frozen = names(&|part| *part != Part::Connector || assumed.lora_targets.is_some());
    model.lora = Some(lora);
    let is_quantized =
        assumed.quantize.as_ref().map_or(model.is_stored_in_four_bits(), |kind| kind == "nf4");
    model.quantize = is_quantized.then(Quantize::default);
    Ok(())
}

/// As `llava` does it, whose stages both leave the tower alone. `molmo` trains all.
fn freeze(model: &mut Model, assumed: &Assumed) -> Result<()> {
    let has_stages = model.connector.as_ref().is_some_and(|connector| !connector.marks_padding);
    if assumed.stage.is_some() && !has_stages {
        let problem = Problem::error(Code::NoEffect, "only what `llava` trains has stages");
        return Err(problem.at("stage").hint("leave it out").into());
    }
    let usual = [(has_stages, Part::Vision), (assumed.stage == Some(1), Part::Decoder)];
    model.frozen.extend(usual.iter().filter(|it| it.0).map(|it| it.1.name().to_owned()));
    let Some(patterns) = &assumed.freeze else { return Ok(()) };
    let own_name =
        |name: &String| if name == "language" { "decoder".to_owned() } else { name.clone() };
    model.frozen = patterns.iter().map(own_name).collect();
    let specs = lower(model).parameters;
    let unmatched =
        model.frozen.iter().find(|pattern| !specs.iter().any(|spec| spec.matches(pattern)));
    unmatched.map_or(Ok(()), |pattern| {
        let problem =
            Problem::error(Code::UnknownReference, format!("no parameter matches `{pattern}`"));
        Err(problem
            .at("freeze")
            .hint(suggestion(pattern, specs.iter().map(|spec| &spec.name)))
            .into())
    })
}

pub(super) fn explain_model(
    Explain { subject, choices, sandboxing, gpu }: &Explain,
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
    let assumed = console.reporting(|problems| assumed(&choices.settings, problems))?;
    let mut model = describe(subject, &choices.links, sandboxing, console)?;
    adapt(&mut model, &assumed).and_then(|()| freeze(&mut model, &assumed))?;
    let Assumed { seq_len, train, optimizer, parallel, .. } = assumed;
    let longest = model.decoder.positions.max_len().unwrap_or(USUAL_SEQ_LEN);
    let tokens = seq_len.unwrap_or(longest.min(USUAL_SEQ_LEN)) as u64;
    let source = if model.encoder.is_some() { tokens } else { 0 };
    let tiles = u64::from(model.vision.is_some());
    let pixels = model.vision.as_ref().map_or(0, |vision| vision.image_size.pow(2) as u64);
    let sample = Load { source, tiles, pixels, ..Load::of_text(tokens) };

    let graphs = Graphs { model: lower(&model), teacher: None };
    let flops = Flops::of(&graphs.model).for_sample(sample);
    let mut page = Page::default();
    cost::parameters(&mut page, &model, &graphs);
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
    let samples =
        train.steps.map_or(USUAL_SAMPLES, |steps| steps.saturating_mul(train.global_batch as u64));
    let all = (&*counted(samples, "such sample"), flops * samples as f64);
    duration(&mut page, all, (&train, &parallel), gpu.as_deref())?;
    let heaviest = |samples: usize| sample.times(samples as u64);
    let job = |on_gpu| Job::new(&graphs.model, (&train, &optimizer, &parallel), on_gpu, &heaviest);
    cost::memory(&mut page, [false, true].map(job), &parallel)?;
    cost::disk(&mut page, Disk::of(&model, &optimizer), None);
    page.show(console)
}
