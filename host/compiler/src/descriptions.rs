//! Keeps what plugins describe, and gives the recipe handles to it.

use std::collections::BTreeMap;

use recipec_plan::exchange::{Description, Handles, ModelParts, ProcessorHandle, TokenizerHandle};
use recipec_plan::schema::{AddedToken, Part, Pretrained, Processor, Tokenizer};
use recipec_plan::{Plan, Problems, Result, json, schema_of};
use serde_json::Value;

#[derive(Clone, Default)]
pub(crate) struct Descriptions {
    pub tokenizers: BTreeMap<String, Tokenizer>,
    pub processors: BTreeMap<String, Processor>,
}

/// A plugin's reply, checked as strictly as a plan: a field that is dropped could change results.
pub(crate) fn parse(mut reply: Value, problems: &mut Problems) -> Option<Description> {
    json::check(&mut reply, &schema_of::<Description>(), "", problems)
        .then(|| serde_json::from_value(reply).ok())?
}

/// What a plugin would say of an earlier run's checkpoint, bound to `input`.
pub(crate) fn of_run(plan: Plan, input: &str) -> Result<Description> {
    let mut tokenizer = plan.tokenizer()?.clone();
    // The template that a run learned to chat in is now its model's own.
    let reader = plan.data.reader.conversations().filter(|reader| reader.end_of_turn.is_none());
    tokenizer.chat_template =
        reader.and_then(|reader| reader.template.clone()).or(tokenizer.chat_template);
    let mut description = Description::from(tokenizer);
    description.processor = plan.processor()?.cloned().map(Processor::Image);
    let mut model = plan.model;
    model.decoder.added_rows = 0;
    let has_eyes = model.vision.is_some();
    let parts = if has_eyes {
        vec![Part::Vision, Part::Connector, Part::Decoder]
    } else {
        vec![Part::Decoder]
    };
    let mut described = ModelParts::default();
    described.pretrained = Some(Pretrained::new(input, parts, None));
    (described.vision, described.connector, described.decoder) =
        (model.vision, model.connector, Some(model.decoder));
    description.model = Some(described);
    Ok(description)
}

impl Descriptions {
    pub fn keep(&mut self, description: Description, add_tokens: &[String]) -> Handles {
        let mut handles = Handles::default();
        handles.tokenizer =
            description.tokenizer.map(|tokenizer| self.keep_tokenizer(tokenizer, add_tokens));
        handles.processor = description.processor.map(|processor| self.keep_processor(processor));
        (handles.model, handles.export) = (description.model, description.export);
        handles
    }

    fn keep_tokenizer(
        &mut self,
        mut tokenizer: Tokenizer,
        add_tokens: &[String],
    ) -> TokenizerHandle {
        let mut handle = TokenizerHandle::default();
        for content in add_tokens {
            let id = tokenizer.added_id(content).unwrap_or_else(|| {
                let id = tokenizer.vocab_size as u32;
                tokenizer.added_tokens.push(AddedToken::special(id, content));
                tokenizer.vocab_size += 1;
                id
            });
            handle.added.insert(content.clone(), id);
        }
        (handle.vocab_size, handle.special) = (tokenizer.vocab_size, tokenizer.special);
        handle.has_chat_template = tokenizer.chat_template.is_some();
        handle.id = insert(&mut self.tokenizers, "tokenizer", tokenizer);
        handle
    }

    fn keep_processor(&mut self, processor: Processor) -> ProcessorHandle {
        let Processor::Image(image) = &processor;
        let mut handle = ProcessorHandle::default();
        (handle.token, handle.config) = (image.prompt.token.clone(), image.config.clone());
        (handle.orientation, handle.deep_grey) = (Some(image.orientation), Some(image.deep_grey));
        handle.id = insert(&mut self.processors, "processor", processor);
        handle
    }

    /// Those that a draft's reader names.
    pub fn used_by(mut self, reader: &Value) -> Self {
        self.tokenizers.retain(|id, _| reader["tokenizer"] == *id);
        self.processors.retain(|id, _| reader["processor"] == *id);
        self
    }
}

fn insert<T>(kept: &mut BTreeMap<String, T>, kind: &str, value: T) -> String {
    let id = format!("{kind}-{}", kept.len() + 1);
    kept.insert(id.clone(), value);
    id
}
