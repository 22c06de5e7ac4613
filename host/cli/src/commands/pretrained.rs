//! Opens a model for transformers as a built-in recipe would start from it.

use std::path::Path;

use recipec_compiler::{Arguments, Component, compile_model, stored_model};
use recipec_data::text::{Layout, Records, TextInput, TextSettings};
use recipec_plan::overrides::Setting;
use recipec_plan::schema::Model;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::inputs::{Binding, LinkPolicy, Location};
use recipec_store::{Cache, Environment, files, layout};
use recipec_train::{Stored, open_pickle};

use super::recipe_name::find_recipe;
use crate::arguments::{Links, Subject};
use crate::builtins;
use crate::console::Console;
use crate::sandboxing::Sandboxing;

const PLUGIN: &str = "hf-model";

/// What the command will give the model, where that is known.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Material {
    Text,
    Conversations,
    Either,
}

impl Material {
    pub fn of(data: &Path, settings: &[Setting]) -> Self {
        let name = files::name_of(data);
        let holds_text = || -> Option<bool> {
            let file = TextInput::on_disk(data.into(), &name)
                .open(TextSettings::new("utf-8", None).ok()?, |_| {});
            let record = Records::new(file.ok()?).ok()?.next_record().ok()??.parse().ok()?;
            Some(record.contains_key("text"))
        };
        let is_text = Layout::of_name(&name) == Some(Layout::Plain)
            || settings.iter().any(|setting| setting.key == "data.fields.text")
            || (!data.to_string_lossy().starts_with("hf:")
                && matches!(Location::find(data), Ok(Location::Megatron(_))));
        match is_text.then_some(true).or_else(holds_text) {
            Some(true) => Self::Text,
            Some(false) => Self::Conversations,
            None => Self::Either,
        }
    }
}

pub(super) fn is_pretrained(path: &Path) -> bool {
    let has = |name| path.join(name).is_file();
    path.to_string_lossy().starts_with("hf:")
        || (!has(layout::PLAN) && (has("config.json") || has("adapter_config.json")))
}

/// From its config alone.
pub(super) fn describe(
    source: &Path,
    links: &Links,
    sandboxing: &Sandboxing,
    console: &Console,
) -> Result<Model> {
    let arguments = Arguments {
        inputs: &[Binding { name: "model".to_owned(), source: source.to_owned() }],
        settings: &[],
        folder: Path::new("."),
        built_in: &[],
        limits: sandboxing.limits(),
        links: &LinkPolicy::allowing(&links.allow_read)?,
        resumed: None,
    };
    let plugin = sandboxing.plugins()?.into_iter().find(|plugin| plugin.name == PLUGIN);
    let cache = Cache::from_environment()?;
    console.reporting(|problems| {
        stored_model(plugin.expect("it is built in"), &arguments, &cache, problems)
    })
}

fn usual_recipe(model: &Model, material: Material) -> &'static str {
    match &model.connector {
        _ if model.encoder.is_some() => "translate",
        _ if material == Material::Text => "gpt",
        Some(connector) if connector.marks_padding => "molmo",
        Some(_) => "llava",
        None => "finetune",
    }
}

/// `inputs` are further ones for its recipe, such as an `adapter` or a `template`.
pub(super) fn open(
    (subject, inputs): (&Subject, &[Binding]),
    material: Material,
    sandboxing: &Sandboxing,
    console: &Console,
) -> Result<Stored> {
    let source = &subject.checkpoint.run;
    if subject.checkpoint.best {
        let problem = Problem::error(Code::NoEffect, "a pretrained model has no checkpoints");
        return Err(problem.at("--best").hint("leave it out").into());
    }
    let mut settings =
        Vec::from_iter(subject.settings.iter().filter(|it| !it.is_override()).cloned());
    let has = |key: &str| {
        subject.settings.iter().any(|it| it.key == key) || inputs.iter().any(|it| it.name == key)
    };
    // Only weights beside adapters are quantized. A new adapter changes nothing.
    if settings.iter().any(|it| it.key == "quantize" && it.text != "none")
        && !has("adapter")
        && !has("lora_rank")
    {
        settings.push(Setting { key: "lora_rank".to_owned(), text: "1".to_owned() });
    }
    let arguments = Arguments {
        inputs: &[&[Binding { name: "model".to_owned(), source: source.clone() }], inputs].concat(),
        settings: &settings,
        folder: Path::new("."),
        built_in: &builtins::recipes(),
        limits: sandboxing.limits(),
        links: &LinkPolicy::allowing(&subject.links.allow_read)?,
        resumed: None,
    };
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    let compile = |recipe: Component| {
        // The recipe's notes are about training on its sample.
        let mut remarks = Problems::default();
        compile_model(
            &recipe,
            sandboxing.plugins()?,
            &arguments,
            environment,
            open_pickle,
            &mut remarks,
        )
        .map_err(without_sample)
    };
    let recipe = match &subject.recipe {
        Some(recipe) => find_recipe(recipe, sandboxing, console)?,
        None => builtins::recipe(usual_recipe(
            &describe(source, &subject.links, sandboxing, console)?,
            material,
        )),
    };
    let may_be_text =
        subject.recipe.is_none() && recipe.name == "finetune" && material == Material::Either;
    let (mut plan, mut inputs) = compile(recipe)?;
    if may_be_text && !has("template") && plan.tokenizer()?.chat_template.is_none() {
        (plan, inputs) = compile(builtins::recipe("gpt"))?;
    }
    Stored::untrained(plan, &inputs, environment)
}

fn without_sample(problems: Problems) -> Problems {
    let mut kept = Problems::default();
    kept.extend(problems.into_iter().filter(|it| it.code != Code::EmbeddedSample.name()));
    kept
}
