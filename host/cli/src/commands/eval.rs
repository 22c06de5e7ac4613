//! `eval`.

use recipec_compiler::{Evaluation, evaluation_data};
use recipec_data::HeldOut;
use recipec_plan::split::PARTS;
use recipec_plan::wording::counted;
use recipec_plan::{Code, Problem, Result};
use recipec_store::inputs::{Binding, LinkPolicy};
use recipec_store::{Cache, Environment};

use super::answers::describe_answers;
use super::trained::load;
use crate::arguments::Eval;
use crate::console::Console;
use crate::training_display::shown_rewards;

pub fn eval(arguments: &Eval, console: &Console) -> Result<()> {
    let is_data = |Binding { name, .. }: &Binding| {
        let side = name.trim_start_matches("validation_").trim_start_matches("test_");
        ["data", "validation", "test", "images", "source", "target"].contains(&side)
    };
    let (data, copies): (Vec<_>, Vec<_>) =
        arguments.checkpoint.inputs.iter().cloned().partition(is_data);
    let trained =
        load(&arguments.checkpoint, &copies, Some(&arguments.engine.hardware()), console)?;
    let translates = trained.plan.data.reader.pairs().is_some();
    let chats = trained.chat.is_some();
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
    let evaluation = Evaluation {
        folder: &trained.folder,
        bindings: &data,
        settings: &arguments.settings,
        links: &LinkPolicy::allowing(&arguments.links.allow_read)?,
        part: if arguments.test { HeldOut::Test } else { HeldOut::Validation },
    };
    let (dataset, part) = console
        .reporting(|problems| evaluation_data(&trained.plan, &evaluation, environment, problems))?;

    let samples = dataset.measured_samples(part, arguments.max_samples);
    let asked = arguments.answers.unwrap_or(if translates { samples } else { 0 });
    let answers = trained.generator()?.answer(&dataset, part, asked, arguments.beams)?;
    let is_likelihood = trained.plan.preference().is_none();
    let mut metrics =
        trained.measure(&dataset, (part, arguments.max_samples), &copies, environment)?;
    dataset.take_late_faults().iter().for_each(|fault| console.problem(fault));

    let loss = *metrics.get("loss").ok_or_else(|| {
        Problem::error(Code::EmptyData, format!("the run has no {} split", PARTS[part as usize]))
            .hint("give other data with `--input data=PATH`")
    })?;
    let mut text = format!("loss {loss:.4}{}", shown_rewards(&metrics, ""));
    if is_likelihood {
        metrics.insert("perplexity".to_owned(), loss.exp());
        text += &format!(", perplexity {:.2}", loss.exp());
    }
    let (shown, mut value) = describe_answers(&answers, translates);
    metrics.into_iter().for_each(|(name, number)| value[name] = number.into());
    value["samples"] = samples.into();
    console.result(&format!("{text}, over {}{shown}", counted(samples, "sample")), &value)
}
