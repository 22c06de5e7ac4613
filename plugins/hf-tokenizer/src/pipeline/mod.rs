//! The stages that turn text into ids, in the form of `tokenizer.json`.

mod protobuf;
mod sentencepiece;
mod youtokentome;

use recipec_sdk::schema::{AddedToken, SpecialTokens};
use recipec_sdk::{Code, PluginContext, Problem, Result};
use serde_json::{Map, Value, json};

use crate::bad_tokenizer;
use crate::files::{CONFIG, Files, MERGES, MODEL, TOKENIZER, VOCAB};

/// `truncation` and `padding` are left out: they would cut and pad whole documents.
const STAGES: [&str; 5] = ["normalizer", "pre_tokenizer", "model", "post_processor", "decoder"];

pub struct Pipeline {
    pub stages: Map<String, Value>,
    /// The added tokens that `tokenizer.json` lists.
    pub added: Vec<AddedToken>,
    /// Those that a `.model` file names.
    pub special: SpecialTokens,
}

impl Pipeline {
    /// In the order of `STAGES`.
    pub fn new(stages: [Value; 5]) -> Self {
        let stages = STAGES.map(str::to_owned).into_iter().zip(stages).collect();
        Self { stages, added: Vec::new(), special: SpecialTokens::default() }
    }

    pub fn read(files: &Files, context: &mut PluginContext) -> Result<Self> {
        if files.has(TOKENIZER) {
            return Self::from_tokenizer_json(files.object(TOKENIZER)?, context);
        }
        if let Some(model) = files.bytes(MODEL)? {
            let model = model.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&model);
            let is_text = model.first().is_some_and(u8::is_ascii_digit);
            let read = if is_text { youtokentome::read(model) } else { sentencepiece::read(model) };
            let hint =
                "bind a SentencePiece model of the unigram or BPE kind, or a YouTokenToMe model";
            return Ok(read.map_err(|cause| {
                bad_tokenizer("tokenizer", format!("the .model file cannot be read: {cause}"))
                    .hint(hint)
            })?);
        }
        let missing = match (files.has(VOCAB), files.text(MERGES)?) {
            (true, Some(merges)) => return Self::from_vocab_and_merges(files, &merges),
            (true, None) => "there is a vocab.json but no merges.txt",
            (false, Some(_)) => "there is a merges.txt but no vocab.json",
            (false, None) => {
                "there is no tokenizer.json, no .model file, and no vocab.json with merges.txt"
            }
        };
        Err(Problem::error(Code::MissingInput, missing)
            .at("tokenizer")
            .hint("bind the tokenizer's folder, or repeat `--input tokenizer=FILE` for each file")
            .into())
    }

    fn from_tokenizer_json(
        mut file: Map<String, Value>,
        context: &mut PluginContext,
    ) -> Result<Self> {
        let mut take = |key: &str| file.remove(key).unwrap_or_default();
        let mut stages: Map<_, _> =
            STAGES.map(|key| (key.to_owned(), take(key))).into_iter().collect();
        let model = &mut stages["model"];
        if !model["vocab"].is_object() && !model["vocab"].is_array() {
            return Err(bad_tokenizer(TOKENIZER, "the file has no `model.vocab`").into());
        }
        if let Some(dropout) = model["dropout"].as_f64().filter(|&dropout| dropout > 0.0) {
            model["dropout"] = Value::Null;
            let message = format!("BPE dropout of {dropout} is turned off: text is tokenized once");
            context.report(Problem::warning(Code::NoEffect, message).at(TOKENIZER));
        }
        let added: Option<_> = serde_json::from_value(take("added_tokens"))
            .map_err(|error| bad_tokenizer(TOKENIZER, format!("bad `added_tokens`: {error}")))?;
        Ok(Self { stages, added: added.unwrap_or_default(), special: SpecialTokens::default() })
    }

    /// The two files say nothing of the other stages, so these are GPT-2's.
    fn from_vocab_and_merges(files: &Files, merges: &str) -> Result<Self> {
        let config = files.object(CONFIG)?;
        if let Some(class) = config.get("tokenizer_class").and_then(Value::as_str)
            && !["GPT2", "Roberta", "Bart", "CodeGen"].iter().any(|like| class.starts_with(like))
        {
            let message = format!("a {class} splits text in a way that vocab.json does not record");
            return Err(bad_tokenizer(CONFIG, message).hint("bind its tokenizer.json").into());
        }
        let vocab = files.object(VOCAB)?;
        let mut pairs = Vec::new();
        for (index, line) in merges.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let at = || format!("{MERGES}:{}", index + 1);
            match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
                [] => {}
                [first, ..] if index == 0 && first.starts_with("#version") => {}
                [left, right] if vocab.contains_key(&format!("{left}{right}")) => {
                    pairs.push(json!([left, right]));
                }
                _ => {
                    let message = format!("`{line}` is not a pair that makes a token of {VOCAB}");
                    return Err(bad_tokenizer(&at(), message).into());
                }
            }
        }
        // Beyond the 256 bytes and a few special tokens, every token comes from a merge.
        let unmade = vocab.len().saturating_sub(256 + pairs.len());
        if unmade > 16 + vocab.len() / 200 {
            let message = format!(
                "it has {} merges, so {unmade} tokens of {VOCAB} can never be made",
                pairs.len()
            );
            return Err(bad_tokenizer(MERGES, message).into());
        }
        let add_prefix_space = config.get("add_prefix_space") == Some(&Value::Bool(true));
        let byte_level = json!({
            "type": "ByteLevel",
            "add_prefix_space": add_prefix_space,
            "trim_offsets": true,
            "use_regex": true,
        });
        let mut model = json!({ "type": "BPE" });
        model["vocab"] = vocab.into();
        model["merges"] = pairs.into();
        Ok(Self::new([Value::Null, byte_level.clone(), model, Value::Null, byte_level]))
    }

    /// The model's id for a token. A unigram vocabulary is a list of pieces with their scores.
    pub fn id_of(&self, content: &str) -> Option<u32> {
        match &self.stages["model"]["vocab"] {
            Value::Array(pieces) => pieces.iter().position(|piece| piece[0] == content)?.try_into(),
            vocab => (vocab[content].as_u64()? as usize).try_into(),
        }
        .ok()
    }

    /// One more than the model's highest id.
    pub fn size(&self) -> u32 {
        let size = match &self.stages["model"]["vocab"] {
            Value::Object(vocab) => {
                vocab.values().filter_map(Value::as_u64).max().map_or(0, |id| id.saturating_add(1))
            }
            pieces => pieces.as_array().map_or(0, Vec::len) as u64,
        };
        size.try_into().unwrap_or(u32::MAX)
    }

    /// The token that the post-processor puts before a text.
    pub fn leading_token(&self) -> Option<&str> {
        fn leading(stage: &Value) -> Option<&str> {
            match stage["processors"].as_array() {
                Some(stages) => stages.iter().find_map(leading),
                None => {
                    stage["single"][0]["SpecialToken"]["id"].as_str().or(stage["cls"][0].as_str())
                }
            }
        }
        leading(&self.stages["post_processor"])
    }
}
