//! `build` and `check`, and the steps that `run` shares with them.

use std::path::{Path, PathBuf};

use recipec_compiler::{Arguments, Component};
use recipec_data::{Cache, Environment, Prepared, files, layout};
use recipec_plan::rate::{samples_in, total_steps};
use recipec_plan::schema::Reader;
use recipec_plan::wording::{counted, grouped, suggestion};
use recipec_plan::{Code, Problem, Result, parameters};
use recipec_train::inherited_inputs;
use serde_json::{Value, json};

use super::{WASM_MAGIC, head_of, require_replaceable};
use crate::arguments::{Build, Check, Choices};
use crate::builtins;
use crate::console::Console;
use crate::sandboxing::Sandboxing;

pub fn build(arguments: &Build, console: &Console) -> Result<()> {
    let out = &arguments.out;
    let is_plan = |head: &[u8]| {
        ["\"format\"", "\"recipe\""].iter().all(|key| String::from_utf8_lossy(head).contains(key))
    };
    require_replaceable(out, "a plan", is_plan)?;
    let folder = files::parent(out);
    if out.ends_with(layout::PLAN) && (layout::is_run(folder) || layout::is_checkpoint(folder)) {
        let problem =
            Problem::error(Code::OutputInUse, "this plan belongs to a run, so it is not replaced");
        return Err(problem.at(out.display()).hint("choose another name with `-o`").into());
    }
    let prepared = compile(
        &arguments.recipe,
        &arguments.choices,
        &arguments.sandboxing,
        files::parent(out),
        console,
    )?;
    files::write_atomically(out, prepared.plan_text(files::parent(out))?.as_bytes())?;
    let (text, mut value) = summary(&prepared);
    value["plan"] = out.display().to_string().into();
    console.result(&format!("wrote {}\n{text}", out.display()), &value)
}

pub fn check(arguments: &Check, console: &Console) -> Result<()> {
    let (text, value) = summary(&verify(&arguments.plan, &arguments.choices, console)?);
    console.result(&format!("{} is valid\n{text}", arguments.plan.display()), &value)
}

pub fn fetch(arguments: &Check, console: &Console) -> Result<()> {
    let prepared = verify(&arguments.plan, &arguments.choices, console)?;
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    let inherited = inherited_inputs(&prepared.plan.model, &prepared.inputs, environment)?;
    inherited.iter().chain([&prepared.inputs]).try_for_each(|inputs| inputs.fetch(environment))?;
    console.result(&format!("{} can run offline", arguments.plan.display()), &summary(&prepared).1)
}

pub(super) fn compile(
    recipe: &Path,
    choices: &Choices,
    sandboxing: &Sandboxing,
    folder: &Path,
    console: &Console,
) -> Result<Prepared> {
    let (recipe, plugins) = (find_recipe(recipe, sandboxing, console)?, sandboxing.plugins()?);
    console.origins().settings.clone_from(&choices.settings);
    let arguments = Arguments {
        inputs: &choices.inputs,
        settings: &choices.settings,
        folder,
        limits: sandboxing.limits(),
    };
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    console
        .reporting(|problems| {
            recipec_compiler::compile(&recipe, plugins, &arguments, environment, problems)
        })
        .and_then(|prepared| sandboxing.require_all_used(&prepared.plan.recipe).map(|()| prepared))
        .and_then(|prepared| with_earlier_runs_verified(prepared, environment))
}

/// The file of a plan that is named by itself, or by its run or checkpoint.
pub(super) fn plan_file(plan: &Path, console: &Console) -> PathBuf {
    let path = if plan.is_dir() { plan.join(layout::PLAN) } else { plan.to_owned() };
    console.origins().point_into(&path);
    path
}

pub(super) fn verify(plan: &Path, choices: &Choices, console: &Console) -> Result<Prepared> {
    let path = plan_file(plan, console);
    console.origins().settings.clone_from(&choices.settings);
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    console
        .reporting(|problems| {
            recipec_compiler::verify(
                &path,
                &choices.inputs,
                &choices.settings,
                environment,
                problems,
            )
        })
        .and_then(|prepared| with_earlier_runs_verified(prepared, environment))
}

fn with_earlier_runs_verified(prepared: Prepared, environment: Environment) -> Result<Prepared> {
    inherited_inputs(&prepared.plan.model, &prepared.inputs, environment).map(|_| prepared)
}

/// The built-in that `path` names, unless a file does.
fn builtin_named(path: &Path) -> Option<Component> {
    let name = path.to_str().filter(|_| !path.is_file())?;
    builtins::recipes()
        .into_iter()
        .find(|recipe| recipe.name == name.strip_suffix(".wasm").unwrap_or(name))
}

pub(super) fn is_recipe(path: &Path) -> bool {
    (builtin_named(path).is_some() && !layout::is_run(path))
        || path.extension().is_some_and(|ending| ending == "wasm")
        || head_of(path).starts_with(WASM_MAGIC)
}

pub(super) fn find_recipe(
    path: &Path,
    sandboxing: &Sandboxing,
    console: &Console,
) -> Result<Component> {
    let name = path.display().to_string();
    if let Some(recipe) = builtin_named(path) {
        let message =
            format!("there is no file `{name}`, so the built-in `{}` is used", recipe.name);
        console.problem(&Problem::note(Code::BuiltIn, message));
        return Ok(recipe);
    }
    if !path.exists() {
        let known = builtins::recipes().into_iter().map(|recipe| recipe.name);
        let problem = Problem::error(
            Code::UnknownComponent,
            format!("`{name}` is no file and no built-in recipe"),
        );
        return Err(problem.hint(suggestion(name.trim_end_matches(".wasm"), known)).into());
    }
    sandboxing.read(name, path)
}

pub(super) fn summary(prepared: &Prepared) -> (String, Value) {
    let Prepared { plan, dataset, .. } = prepared;
    let decoder = &plan.model.decoder;
    let ((weights, trained), tokens) = (parameters::count(&plan.model), dataset.training_tokens());
    let steps = total_steps(&plan.train, dataset.samples_per_epoch());
    let (batch, seq_len) = (plan.train.global_batch, plan.data.seq_len);
    let epochs = samples_in(&plan.train, steps) as f64 / dataset.samples_per_epoch() as f64;
    let samples = match &plan.data.reader {
        Reader::Text { .. } => format!("{batch} × {seq_len} tokens"),
        Reader::Conversations(reader) if reader.packing => {
            format!("{batch} packs of up to {seq_len} tokens")
        }
        Reader::Conversations(_) => format!("{batch} conversations"),
        Reader::Pairs(_) => format!("{batch} pairs"),
        Reader::Table(reader) => format!(
            "{batch} {}",
            if reader.group_by.is_some() { "sequences of rows" } else { "rows" }
        ),
    };
    let extras = [
        plan.model.vision.as_ref().map(|_| ", with an image encoder".to_owned()),
        plan.model
            .encoder
            .as_ref()
            .map(|encoder| format!(", with {} encoder layers", encoder.blocks.layers)),
        decoder
            .blocks
            .mlp
            .experts
            .map(|experts| format!(", {} of {} experts", experts.top_k, experts.count)),
    ];
    let extras: String = extras.into_iter().flatten().collect();
    let text = [
        format!(
            "  model  {} parameters{}: {} layers of width {}, vocabulary {}{extras}",
            grouped(weights),
            if trained < weights {
                format!(" ({} trained)", grouped(trained))
            } else {
                String::new()
            },
            decoder.blocks.layers,
            decoder.blocks.width,
            grouped(decoder.vocab_size as u64)
        ),
        format!(
            "  data   {}{} training tokens",
            if dataset.is_sampled() { "about " } else { "" },
            grouped(tokens)
        ),
        format!("  run    {} of {samples}, {epochs:.1} epochs", counted(steps, "step")),
    ];
    (
        text.join("\n"),
        json!({ "parameters": weights, "trained_parameters": trained, "training_tokens": tokens, "steps": steps, "epochs": epochs }),
    )
}
