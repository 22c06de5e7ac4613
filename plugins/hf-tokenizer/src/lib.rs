//! The `hf-tokenizer` plugin: describes a `tokenizer.json`, a `vocab.json` with its `merges.txt`,
//! or a SentencePiece or YouTokenToMe model, together with the
//! added and special tokens in the files beside them.

mod files;
mod overrides;
mod pipeline;
mod tokens;

use recipec_sdk::schema::{Codec, Tokenizer};
use recipec_sdk::{Code, Description, PluginContext, Problem, Result};

use crate::files::Files;
use crate::pipeline::Pipeline;

/// Tokenizer classes that pad on the left unless told. An export's generic class does not.
const PADDING_LEFT: [&str; 4] = ["CodeLlama", "Cohere", "Gemma", "Llama"];

recipec_sdk::plugin! {
    name: "hf-tokenizer",
    summary: "tokenizer.json, vocab.json and merges.txt, or a SentencePiece or YouTokenToMe .model",
    describe: describe,
}

pub fn describe(context: &mut PluginContext) -> Result<Description> {
    let files = Files::find(context.sources())?;
    let mut pipeline = Pipeline::read(&files, context)?;
    overrides::apply(&files, &mut pipeline)?;
    let tokens = tokens::resolve(&files, &pipeline)?;
    if tokens.special.eos.is_none() {
        context.report(
            Problem::warning(Code::BadTokenizer, "the tokenizer names no token to end a document")
                .at("tokenizer")
                .hint("bind its folder, with an `eos_token` in tokenizer_config.json"),
        );
    }
    let codec = Codec::HuggingFace { pipeline: pipeline.stages };
    let mut tokenizer = Tokenizer::new(codec, tokens.vocab_size);
    tokenizer.special = tokens.special;
    tokenizer.add_bos = tokens.add_bos;
    tokenizer.added_tokens = tokens.added;
    tokenizer.chat_template = chat_template(&files)?;

    let mut description = Description::from(tokenizer);
    let class = files.object(files::CONFIG)?.remove("tokenizer_class").unwrap_or_default();
    if PADDING_LEFT.iter().any(|start| class.as_str().is_some_and(|class| class.starts_with(start)))
    {
        description.tokenizer_defaults.insert("padding_side".to_owned(), "left".into());
    }
    Ok(description)
}

/// In the order that transformers' processors look. The config may list several by name.
fn chat_template(files: &Files) -> Result<Option<String>> {
    let stated = |role| -> Result<_> {
        let value = files.object(role)?.remove("chat_template").unwrap_or_default();
        let named =
            value.as_array().and_then(|all| all.iter().find(|entry| entry["name"] == "default"));
        Ok(named.map_or(&value, |entry| &entry["template"]).as_str().map(str::to_owned))
    };
    Ok(stated(files::PROCESSOR_TEMPLATE)?
        .or(files.text(files::TEMPLATE)?)
        .or(stated(files::CONFIG)?))
}

fn bad_tokenizer(file: &str, message: impl Into<String>) -> Problem {
    Problem::error(Code::BadTokenizer, message)
        .at(file)
        .hint("copy the tokenizer's files again, or save them anew with `save_pretrained`")
}
