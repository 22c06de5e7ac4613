//! Trains a small decoder on the bytes of a text.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Data, Decoder, Mlp, MlpKind, Model, Norm, NormKind, Positions,
    Reader,
};
use recipec_sdk::{Draft, RecipeContext, Result};

recipec_sdk::recipe! {
    name: "my-project",
    summary: "A small byte-level decoder",
    inputs: { "data": "Text to train on" },
    plugins: ["bytes"],
    build: build,
}

/// Each field is a `--set` key, and its comment is its help.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Parameters {
    /// The number of blocks; 2 unless set.
    #[schemars(range(min = 1, max = 64))]
    layers: Option<usize>,
}

fn build(context: &mut RecipeContext, parameters: Parameters) -> Result<Draft> {
    let tokenizer = context.tokenizer("bytes", &[])?;
    let blocks = Blocks::new(
        parameters.layers.unwrap_or(2),
        64,
        Norm::new(NormKind::Rms, 1e-5),
        Attention::new(4, 2, 16),
        Mlp::new(MlpKind::Gated, 192, Activation::Silu),
    );
    let decoder = Decoder::new(tokenizer.vocab_size, Positions::rope(10_000.0), blocks);
    let data = Data::new(Reader::text(tokenizer.id), "data", 128);
    let mut draft = Draft::new(Model::new(decoder), data);
    draft.train.epochs = Some(1.0);
    draft.optimizer.lr = 3e-3;
    Ok(draft)
}

#[cfg(test)]
mod tests {
    use recipec_sdk::testing::Bench;
    use serde_json::json;

    use super::*;

    #[test]
    fn layers_can_be_set_within_their_range() {
        let bench = Bench::new().file("data", "corpus.txt", "Some text");
        let draft = bench.build(&RECIPE, build, json!({ "layers": 3 })).unwrap();
        assert_eq!(draft.model.decoder.blocks.layers, 3);
        assert!(bench.build(&RECIPE, build, json!({ "layers": 0 })).is_err());
    }
}
