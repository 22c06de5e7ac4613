//! The tokenizers of the two languages: given, the model's own, or trained on the data.

use recipec_sdk::{DescribeRequest, RecipeContext, Result, TokenizerHandle};

use crate::parameters::{Parameters, Preset};

const SIDES: [&str; 2] = ["source", "target"];

/// One tokenizer that is bound serves both sides. `sample` stands in for unbound data.
pub fn choose(
    context: &mut RecipeContext,
    set: &Parameters,
    preset: &Preset,
    sample: &[String; 2],
) -> Result<[TokenizerHandle; 2]> {
    let [source, target, model] =
        ["source_tokenizer", "target_tokenizer", "model"].map(|input| context.bound(input));
    let given =
        [source.clone().or(target.clone()), target.or(source)].map(|input| input.or(model.clone()));
    if let [Some(source), Some(target)] = given {
        let unused = [
            ("vocab_size", set.vocab_size.is_some()),
            ("shared_tokenizer", set.shared_tokenizer.is_some()),
        ];
        context.refuse_unused(&unused, "the tokenizers are given");
        let mut describe = |input: String, side: &str| {
            let mut request = DescribeRequest::default();
            request.sources = context.input(&input);
            request.add_ends = model.is_none();
            request.options.insert("side".to_owned(), side.into());
            context.tokenizer_by_request("hf-tokenizer", &request)
        };
        return Ok([describe(source, SIDES[0])?, describe(target, SIDES[1])?]);
    }
    let mut train = |sides: &[usize]| {
        let mut request = DescribeRequest::default();
        request.sources = sides.iter().flat_map(|&side| context.input(SIDES[side])).collect();
        request
            .options
            .insert("vocab_size".to_owned(), set.vocab_size.unwrap_or(preset.vocab_size).into());
        request.options.insert(
            "text".to_owned(),
            sides.iter().map(|&side| &*sample[side]).collect::<String>().into(),
        );
        context.tokenizer_by_request("bpe", &request)
    };
    match set.shared_tokenizer {
        Some(false) => Ok([train(&[0])?, train(&[1])?]),
        _ => train(&[0, 1]).map(|shared| [shared.clone(), shared]),
    }
}
