//! The `bytes` plugin: one id for each byte, and one that ends a document.

use recipec_sdk::schema::{AddedToken, Codec, Tokenizer};
use recipec_sdk::{Description, PluginContext, Result};

const END_OF_TEXT: u32 = 256;

recipec_sdk::plugin! {
    name: "bytes",
    summary: "A byte-level tokenizer that needs no files",
    describe: describe,
}

fn describe(_: &mut PluginContext) -> Result<Description> {
    let mut tokenizer = Tokenizer::new(Codec::Bytes, END_OF_TEXT as usize + 1);
    tokenizer.added_tokens.push(AddedToken::special(END_OF_TEXT, "<|endoftext|>"));
    tokenizer.special.eos = Some(END_OF_TEXT);
    Ok(tokenizer.into())
}
