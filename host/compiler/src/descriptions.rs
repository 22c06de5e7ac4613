//! Keeps what plugins describe, and gives the recipe handles to it.

use std::collections::BTreeMap;

use recipec_plan::exchange::{
    DescribeRequest, Description, Handles, ModelParts, ProcessorHandle, Starts, TokenizerHandle,
};
use recipec_plan::schema::{AddedToken, Codec, Export, Pretrained, Processor, Tokenizer};
use recipec_plan::{Plan, Problems, Result, check_forms, json};
use recipec_store::digest;
use serde_json::{Map, Value};

#[derive(Clone, Default)]
pub(crate) struct Descriptions {
    pub tokenizers: BTreeMap<String, Tokenizer>,
    pub processors: BTreeMap<String, Processor>,
}

/// A plugin's reply, checked as strictly as a plan: a field that is dropped could change results.
pub(crate) fn parse(mut reply: Value, problems: &mut Problems) -> Option<Description> {
    let has_one_form = check_forms(reply.get_mut("model"), problems);
    let fits = json::check(&mut reply, &json::schema_of::<Description>(), "", problems);
    (has_one_form && fits).then(|| serde_json::from_value(reply).ok())?
}

/// What a plugin would say of an earlier run's checkpoint, bound to `input`. Its adapters count
/// as merged. The option `side: source` asks for its encoder's tokenizer.
pub(crate) fn of_run(plan: Plan, input: &str, request: &DescribeRequest) -> Result<Description> {
    let wants_source = request.options.get("side").is_some_and(|side| side == "source");
    let mut tokenizer =
        plan.source_tokenizer()?.filter(|_| wants_source).unwrap_or(plan.tokenizer()?).clone();
    // The template that a run learned to chat in is now its model's own.
    let reader = plan.data.reader.conversations().filter(|reader| reader.end_of_turn.is_none());
    tokenizer.chat_template =
        reader.and_then(|reader| reader.template.clone()).or(tokenizer.chat_template);
    let mut description = Description::from(tokenizer);
    description.processor = plan.processor()?.cloned().map(Processor::Image);
    let mut model = plan.model;
    model.decoder.added_rows = 0;
    let mut described = ModelParts::default();
    let pretrained = described.pretrained.insert(Pretrained::new(input, model.parts(), None));
    pretrained.carried_parameters = model.carried_parameters();
    described.config = model.export.as_ref().and_then(config_of);
    described.export = model.export.filter(|export| !export.copies.is_empty());
    described.vision = model.vision;
    described.connector = model.connector;
    described.encoder = model.encoder;
    described.decoder = Some(model.decoder);
    described.starts = plan.data.reader.pairs().map(|pairs| {
        let mut starts = Starts::default();
        starts.source = pairs.source_start;
        starts.target = pairs.target_start;
        starts.prefix.clone_from(&pairs.prefix);
        starts
    });
    description.model = Some(described);
    Ok(description)
}

fn config_of(export: &Export) -> Option<Value> {
    let mut files = export.files.clone();
    let mut config = files.remove("config.json")?;
    if export.carries {
        config.as_object_mut()?.insert(ModelParts::FILES.to_owned(), Value::from_iter(files));
    }
    Some(config)
}

impl Descriptions {
    pub fn keep(&mut self, description: Description, request: &DescribeRequest) -> Handles {
        let mut handles = Handles::default();
        handles.tokenizer =
            description.tokenizer.map(|tokenizer| self.keep_tokenizer(tokenizer, request));
        handles.processor = description.processor.map(|processor| self.keep_processor(processor));
        handles.model = description.model;
        handles.export = description.export;
        handles
    }

    fn keep_tokenizer(
        &mut self,
        mut tokenizer: Tokenizer,
        request: &DescribeRequest,
    ) -> TokenizerHandle {
        let mut handle = TokenizerHandle::default();
        for content in &request.add_tokens {
            handle.added.insert(content.clone(), id_of(&mut tokenizer, content));
        }
        if request.add_ends {
            tokenizer.special.bos =
                tokenizer.special.bos.or_else(|| Some(id_of(&mut tokenizer, "<s>")));
            tokenizer.special.eos =
                tokenizer.special.eos.or_else(|| Some(id_of(&mut tokenizer, "</s>")));
        }
        if let Codec::Table(table) = &tokenizer.codec {
            handle.row_len = Some(table.row_len());
            handle.rows = Some(table.rows);
        }
        handle.vocab_size = tokenizer.vocab_size;
        handle.vocabulary = vocabulary_of(&tokenizer);
        handle.special = tokenizer.special;
        handle.has_chat_template = tokenizer.chat_template.is_some();
        handle.chat_template.clone_from(&tokenizer.chat_template);
        let template = tokenizer.chat_template.as_deref().unwrap_or_default();
        let named =
            tokenizer.added_tokens.iter().filter(|it| it.special && template.contains(&it.content));
        handle.template_tokens = named.map(|token| token.content.clone()).collect();
        handle.id = insert(&mut self.tokenizers, "tokenizer", tokenizer);
        handle
    }

    fn keep_processor(&mut self, processor: Processor) -> ProcessorHandle {
        let Processor::Image(image) = &processor;
        let mut handle = ProcessorHandle::default();
        handle.token = image.prompt.token.clone();
        handle.marker = image.prompt.marker.clone();
        handle.config = image.config.clone();
        handle.orientation = Some(image.orientation);
        handle.deep_gray = Some(image.deep_gray);
        handle.id = insert(&mut self.processors, "processor", processor);
        handle
    }

    /// Those that a draft's reader names.
    pub fn used_by(mut self, reader: &Value) -> Self {
        self.tokenizers
            .retain(|id, _| reader["tokenizer"] == *id || reader["source_tokenizer"] == *id);
        self.processors.retain(|id, _| reader["processor"] == *id);
        self
    }
}

/// A digest of each id's text.
fn vocabulary_of(tokenizer: &Tokenizer) -> String {
    let pipeline = match &tokenizer.codec {
        Codec::HuggingFace { pipeline } => pipeline,
        Codec::Bytes => &recipec_data::bytes_pipeline(),
        Codec::Table(_) => &Map::new(),
    };
    let listed = pipeline.get("model").map_or(&Value::Null, |model| &model["vocab"]);
    let by_text = listed
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(text, id)| Some((id.as_u64()?, text.as_str())));
    let with_scores = (0..)
        .zip(listed.as_array().into_iter().flatten())
        .filter_map(|(id, pair)| Some((id, pair[0].as_str()?)));
    let added =
        tokenizer.added_tokens.iter().map(|token| (token.id.into(), token.content.as_str()));
    let texts = BTreeMap::from_iter(by_text.chain(with_scores).chain(added));
    digest::of_bytes(
        serde_json::json!([tokenizer.vocab_size, Vec::from_iter(texts)]).to_string().as_bytes(),
    )
}

/// Adds the token if it is new.
fn id_of(tokenizer: &mut Tokenizer, content: &str) -> u32 {
    tokenizer.added_id(content).unwrap_or_else(|| {
        let id = tokenizer.vocab_size as u32;
        tokenizer.added_tokens.push(AddedToken::special(id, content));
        tokenizer.vocab_size += 1;
        id
    })
}

/// Equal descriptions get one id.
fn insert<T: PartialEq>(kept: &mut BTreeMap<String, T>, kind: &str, value: T) -> String {
    if let Some((id, _)) = kept.iter().find(|(_, known)| **known == value) {
        return id.clone();
    }
    let id = format!("{kind}-{}", kept.len() + 1);
    kept.insert(id.clone(), value);
    id
}
