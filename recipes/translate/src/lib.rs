//! The `translate` recipe: trains an encoder-decoder on pairs of lines.

mod model;
mod parameters;
mod sample;
mod tokenizers;

use recipec_recipe_common::{Pace, embed, held_out, require_known_family, usual_draft};
use recipec_sdk::schema::{Data, Pairs, Reader, ScheduleKind};
use recipec_sdk::{Code, Draft, Problem, RecipeContext, Result};

pub use crate::parameters::Parameters;
use crate::parameters::Size;

recipec_sdk::recipe! {
    name: "translate",
    summary: "Train an encoder-decoder to translate, fresh or from T5",
    inputs: {
        "source": "A sentence on each line, or Megatron files; an embedded sample if unbound",
        "target": "Their translations, line for line",
        "source_tokenizer": "tokenizer.json or a .model; the model's, or else trained, if unbound",
        "target_tokenizer": "Likewise; the source's if only that is bound",
        "model": "A T5 model or an earlier run to continue, with its tokenizer",
        "adapter": "A peft adapter of `model`, to go on training",
        "validation_source": "Validation sources, in place of 5% of the pairs",
        "validation_target": "Their translations",
        "test_source": "Test sources, measured after the last step",
        "test_target": "Their translations",
    },
    plugins: ["bpe", "hf-model", "hf-tokenizer"],
    export_if: feature = "component",
    build: build,
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, set: Parameters) -> Result<Draft> {
    let has_data = context.bound("source").is_some();
    let is_pretrained = context.bound("model").is_some();
    if has_data != context.bound("target").is_some() {
        let problem = Problem::error(
            Code::MissingInput,
            "`source` and `target` go together, and only one is bound",
        );
        return Err(problem
            .hint("give both `--input source=FILE` and `--input target=FILE`")
            .into());
    }
    require_known_family(context)?;
    let preset = set.size.unwrap_or(if has_data { Size::Mini } else { Size::Tiny }).preset();
    let sample = if has_data { Default::default() } else { sample::texts() };
    let tokenizers = tokenizers::choose(context, &set, &preset, &sample)?;
    let (mut model, starts) = match is_pretrained {
        true => model::pretrained(context, &set, &tokenizers)?,
        false => model::fresh(context, &set, &preset, &tokenizers),
    };
    if let Some(dropout) = set.dropout.or((has_data && !is_pretrained).then_some(0.1)) {
        model.decoder.set_dropout(dropout);
        model.encoder.iter_mut().for_each(|encoder| encoder.set_dropout(dropout));
    }
    set.tuning.apply(context, &mut model, &[])?;
    let [source, target] = tokenizers;
    model.export =
        context.export("hf-model", &model, &target, None)?.filter(|_| source.id == target.id);
    if let Some(config) =
        model.export.as_mut().and_then(|export| export.files.get_mut("config.json"))
    {
        config["decoder_start_token_id"] = starts.target.into();
    }

    let mut pairs = Pairs::new(source.id, target.id, "target", starts.target);
    pairs.validation = context.bound("validation_target");
    pairs.test = context.bound("test_target");
    pairs.source_start = starts.source;
    pairs.prefix = set.prefix.unwrap_or(starts.prefix);
    pairs.bucket_batches = set.bucket_batches.unwrap_or(8);
    let usual_len = if is_pretrained {
        model.decoder.positions.max_len().unwrap_or(512)
    } else {
        preset.seq_len
    };
    let data = Data::new(Reader::Pairs(pairs), "source", set.seq_len.unwrap_or(usual_len));
    let pace = if is_pretrained { Pace::one_epoch(16, 16, 3e-4) } else { preset.pace };
    let mut draft =
        usual_draft(model, held_out(context, data, ["validation_source", "test_source"]), pace);
    if !is_pretrained {
        draft.train.label_smoothing = 0.1;
        draft.optimizer.betas = [0.9, 0.98];
        draft.optimizer.schedule.kind = ScheduleKind::InverseSqrt;
        draft.optimizer.schedule.warmup_ratio = Some(0.1);
    }
    if !has_data {
        let [english, german] = sample;
        embed(&mut draft, "source", "animals.en", english);
        embed(&mut draft, "target", "animals.de", german);
        draft.eval.answers = 200;
    }
    Ok(draft)
}
