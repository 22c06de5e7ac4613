//! `eval`.

use recipec_compiler::{Evaluation, evaluation_data};
use recipec_data::HeldOut;
use recipec_plan::split::PARTS;
use recipec_plan::wording::counted;
use recipec_plan::{Code, Problem, Result};
use recipec_store::inputs::{Binding, LinkPolicy};
use recipec_store::{Cache, Environment};
use recipec_train::Trained;

use super::answers::describe_answers;
use super::pretrained::{Material, is_pretrained};
use super::trained::open;
use crate::arguments::{Eval, USUAL_MAX_TOKENS};
use crate::console::Console;
use crate::training_display::shown_rewards;

pub fn eval(arguments: &Eval, console: &Console) -> Result<()> {
    let is_data = |Binding { name, .. }: &Binding| {
        let side = name.trim_start_matches("validation_").trim_start_matches("test_");
        ["data", "validation", "test", "images", "source", "target"].contains(&side)
    };
    let subject = &arguments.subject;
    let (data, copies): (Vec<_>, Vec<_>) =
        subject.checkpoint.inputs.iter().cloned().partition(is_data);
    let records = data.iter().find(|binding| binding.name != "images");
    if records.is_none() && is_pretrained(&subject.checkpoint.run) {
        let problem =
            Problem::error(Code::MissingInput, "a pretrained model has no data of its own");
        return Err(problem.hint("give some with `--input data=PATH`").into());
    }
    let material =
        records.map_or(Material::Either, |it| Material::of(&it.source, &subject.settings));
    let stored = open((subject, &copies), material, &arguments.sandboxing, console)?;
    let translates = stored.plan.data.reader.pairs().is_some();
    let (chats, answers) = (stored.chat.is_some(), translates || arguments.answers.is_some());
    let unused = [
        ("`--answers`", arguments.answers.is_some() && !(translates || chats)),
        ("`--beams`", arguments.beams.is_some() && !answers),
        ("`--batch`", subject.batch.is_some() && !answers),
        ("`--max-tokens`", arguments.max_tokens.is_some() && !answers),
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
        folder: &stored.folder,
        bindings: &data,
        links: &LinkPolicy::allowing(&subject.links.allow_read)?,
        part: if arguments.test { HeldOut::Test } else { HeldOut::Validation },
    };
    let (dataset, part) = console
        .reporting(|problems| evaluation_data(&stored.plan, &evaluation, environment, problems))?;

    let samples = dataset.measured_samples(part, arguments.max_samples);
    let asked = arguments.answers.unwrap_or(if translates { samples } else { 0 });
    let is_likelihood = stored.plan.preference().is_none();
    let trained = console
        .reporting(|problems| Trained::load(stored, &subject.engine.hardware(), problems))?;
    let max_tokens = arguments.max_tokens.or((!translates).then_some(USUAL_MAX_TOKENS));
    let answers = trained.generator()?.with_batch(subject.batch.map(Into::into)).answer(
        &dataset,
        part,
        asked,
        (arguments.beams, max_tokens),
    )?;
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
