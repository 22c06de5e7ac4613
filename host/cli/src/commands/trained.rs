//! `eval` and `export`, and loading a checkpoint for them and for `generate`.

use recipec_data::inputs::Binding;
use recipec_data::{Cache, Environment, HeldOut};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Result};
use recipec_report::Answer;
use recipec_train::{Hardware, Trained, best_checkpoint, scores};
use serde_json::{Value, json};

use crate::arguments::{Checkpoint, Eval, Export};
use crate::console::Console;

const ANSWERS_SHOWN: usize = 8;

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

pub fn export(arguments: &Export, console: &Console) -> Result<()> {
    let trained = load(&arguments.checkpoint, &arguments.checkpoint.inputs, None, console)?;
    if arguments.adapter {
        trained.export_adapter(&arguments.out)
    } else {
        trained.export(&arguments.out)
    }?;
    let copies = trained.plan.model.export.iter().flat_map(|export| export.copies.keys());
    let code: Vec<_> = copies.filter(|name| !arguments.adapter && name.ends_with(".py")).collect();
    if !code.is_empty() {
        let note = Problem::note(
            Code::UnsupportedModel,
            format!("the export holds the plan's Python code, unchecked: {}", listed(code)),
        );
        console.problem(&note.hint("read it before you load the model with `trust_remote_code`"));
    }
    let out = arguments.out.display().to_string();
    console.result(&format!("wrote {out}"), &json!({ "export": out }))
}

pub fn eval(arguments: &Eval, console: &Console) -> Result<()> {
    let is_data = |binding: &Binding| {
        ["data", "validation", "test", "images", "source", "target"].contains(&&*binding.name)
    };
    let (data, copies): (Vec<_>, Vec<_>) =
        arguments.checkpoint.inputs.iter().cloned().partition(is_data);
    let has_other_data = data.iter().any(|binding| binding.name != "images");
    let part = if arguments.test && !has_other_data { HeldOut::Test } else { HeldOut::Validation };
    let trained =
        load(&arguments.checkpoint, &copies, Some(&arguments.engine.hardware()), console)?;
    let (translates, chats) = (trained.plan.data.reader.pairs().is_some(), trained.chat.is_some());
    let unused = [
        ("`--answers`", arguments.answers.is_some() && !(translates || chats)),
        ("`--beams`", arguments.beams.is_some() && !translates && arguments.answers.is_none()),
        ("`images`", !chats && data.iter().any(|binding| binding.name == "images")),
    ];
    if let Some((what, _)) = unused.into_iter().find(|(_, is_unused)| *is_unused) {
        let problem = Problem::error(
            Code::NoEffect,
            format!("{what} changes nothing for this model and these options"),
        );
        return Err(problem.hint("leave it out").into());
    }
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    let dataset = console.reporting(|problems| {
        recipec_compiler::evaluation_data(
            &trained.plan,
            &trained.folder,
            &data,
            &arguments.settings,
            environment,
            problems,
        )
    })?;

    let loss =
        trained.mean_loss(dataset.held_out(part, arguments.max_samples))?.ok_or_else(|| {
            Problem::error(Code::EmptyData, "the run has no such split")
                .hint("give data with `--input data=PATH`")
        })?;
    let samples = dataset.measured_samples(part, arguments.max_samples);
    let asked = arguments.answers.unwrap_or(if translates { samples } else { 0 });
    let answers = trained.generator()?.answer(&dataset, part, asked, arguments.beams)?;
    dataset.take_late_faults().iter().for_each(|fault| console.problem(fault));
    let text = format!("loss {loss:.4}, perplexity {:.2}, over {samples} samples", loss.exp());
    let (shown, mut value) = describe_answers(&answers, translates);
    (value["loss"], value["perplexity"], value["samples"]) =
        (loss.into(), loss.exp().into(), samples.into());
    console.result(&format!("{text}{shown}"), &value)
}

/// The share of exact answers, or the scores of translations, with the first few, as lines to append and as JSON fields.
pub(super) fn describe_answers(answers: &[Answer], are_translations: bool) -> (String, Value) {
    if answers.is_empty() {
        return (String::new(), json!({}));
    }
    let exact = answers.iter().filter(|answer| answer.given == answer.expected).count();
    let share = exact as f64 / answers.len() as f64;
    let line = |Answer { place, expected, given }: &Answer| match given == expected {
        true => format!("\n  ✓ {place}: {given:?}"),
        false => format!("\n  ✗ {place}: {given:?}, not {expected:?}"),
    };
    let lines: String = answers.iter().take(ANSWERS_SHOWN).map(line).collect();
    let mut value = json!({ "exact_share": share, "answers": answers });
    let mut text = format!(
        "\n{exact} of {} held-out answers are exact ({:.1}%)",
        answers.len(),
        100.0 * share
    );
    if are_translations {
        let pairs: Vec<_> =
            answers.iter().map(|answer| [&*answer.given, &*answer.expected]).collect();
        let (bleu, chrf) = (scores::bleu(&pairs), scores::chrf(&pairs));
        (value["bleu"], value["chrf"]) = (bleu.into(), chrf.into());
        text = format!(
            "\nBLEU {bleu:.1}, chrF {chrf:.1}, over {} held-out translations",
            answers.len()
        );
    }
    (text + &lines, value)
}
