//! Describes a tokenizer: bytes, and a token that ends each document.

use recipec_sdk::schema::{AddedToken, Codec, Tokenizer};
use recipec_sdk::{Description, PluginContext, Result};

recipec_sdk::plugin! {
    name: "my-project",
    summary: "Bytes, with an end token",
    describe: describe,
}

/// What a recipe may pass.
#[derive(serde::Deserialize)]
struct Options {
    end: Option<String>,
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let Options { end } = context.options()?;
    let mut tokenizer = Tokenizer::new(Codec::Bytes, 257);
    tokenizer.added_tokens.push(AddedToken::special(256, end.as_deref().unwrap_or("<end>")));
    tokenizer.special.eos = Some(256);
    Ok(tokenizer.into())
}

#[cfg(test)]
mod tests {
    use recipec_sdk::testing::Bench;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_end_token_can_be_chosen() {
        let description = Bench::new().describe(describe, json!({ "end": "</s>" })).unwrap();
        assert_eq!(description.tokenizer.unwrap().added_id("</s>"), Some(256));
    }
}
