//! The settings that all built-in recipes start from.

use recipec_sdk::schema::{Conversations, Data, Model, Reader, ScheduleKind};
use recipec_sdk::{Draft, InlineFile, RecipeContext};

#[derive(Clone, Copy)]
pub struct Pace {
    /// One epoch if it is not given.
    pub steps: Option<u64>,
    pub global_batch: usize,
    pub micro_batch: usize,
    pub lr: f64,
}

impl Pace {
    pub fn steps(steps: u64, global_batch: usize, micro_batch: usize, lr: f64) -> Self {
        Self { steps: Some(steps), global_batch, micro_batch, lr }
    }

    pub fn one_epoch(global_batch: usize, micro_batch: usize, lr: f64) -> Self {
        Self { steps: None, global_batch, micro_batch, lr }
    }
}

/// A short warmup and a cosine, with regular validation and checkpoints.
pub fn usual_draft(model: Model, data: Data, pace: Pace) -> Draft {
    let mut draft = Draft::new(model, data);
    (draft.train.steps, draft.train.epochs) = (pace.steps, pace.steps.is_none().then_some(1.0));
    draft.train.global_batch = pace.global_batch;
    draft.train.micro_batch = pace.micro_batch;
    draft.optimizer.lr = pace.lr;
    draft.optimizer.schedule.kind = ScheduleKind::Cosine;
    draft.optimizer.schedule.warmup_ratio = Some(0.03);
    draft.eval.every = Some(250);
    draft.eval.max_samples = Some(512);
    draft.checkpoint.every = Some(500);
    draft.checkpoint.every_minutes = Some(30.0);
    draft.checkpoint.keep = Some(3);
    draft
}

/// Takes the validation and test inputs, or else 5% of the training data for validation.
pub fn held_out(context: &RecipeContext, mut data: Data, [validation, test]: [&str; 2]) -> Data {
    data.validation = context.bound(validation);
    data.test = context.bound(test);
    if data.validation.is_none() {
        data.split = "95,5".to_owned();
    }
    data
}

/// Conversations of up to 2048 tokens, unless `seq_len` is given.
pub fn conversations(
    context: &RecipeContext,
    reader: Conversations,
    model: &Model,
    seq_len: Option<usize>,
) -> Data {
    let longest = model.decoder.positions.max_len().map_or(2048, |length| length.min(2048));
    let data = Data::new(Reader::Conversations(reader), "data", seq_len.unwrap_or(longest));
    held_out(context, data, ["validation", "test"])
}

/// Supplies an input that the user left unbound.
pub fn embed(draft: &mut Draft, input: &str, name: &str, text: String) {
    draft.inline.insert(input.to_owned(), vec![InlineFile::text(name, text)]);
}
