//! All of an export but its weights: what it keeps of its source, and what serves it as it was trained.

mod code;
mod source;
mod tokenizer;

use recipec_plan::schema::{Part, Pretrained};
use recipec_plan::{Plan, Result};

pub use self::code::{CarriedCode, carried_code, foreign_code, remove_code};
pub use self::source::{source_dtype, source_settings};
pub use self::tokenizer::{serving_files, turn_end};
use crate::{Chat, TextCodec};

/// The ids that end a generation: the template's first, then the tokenizer's and the source's.
pub fn stop_ids(plan: &Plan, codec: &TextCodec, chat: Option<&Chat>) -> Result<Vec<u32>> {
    let mut ids = chat.map_or(Ok(Vec::new()), |chat| chat.end_ids(codec))?;
    let stated = plan.source_settings.iter().filter_map(|it| it.generation.get("eos_token_id"));
    let stated = stated
        .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    let stated =
        stated.filter_map(|id| id.as_u64()).filter(|&id| id < codec.spec().vocab_size as u64);
    for id in codec.spec().special.eos.into_iter().chain(stated.map(|id| id as u32)) {
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    Ok(ids)
}

/// The source of the language model, if the plan is from before its settings were kept.
pub fn unrecorded_source(plan: &Plan) -> Option<&Pretrained> {
    let mut all = plan.model.pretrained.iter().filter(|_| plan.source_settings.is_none());
    all.find(|it| it.parts.contains(&Part::Decoder) && it.stored.is_some())
}

pub fn needs_its_source(plan: &Plan) -> bool {
    unrecorded_source(plan).is_some()
        || !carried_code(plan).is_empty()
        || plan.model.carried_parameters() > 0
}
