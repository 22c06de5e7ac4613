//! The `tabular` recipe: trains a GPT on the rows of a table, to make up more like them.

mod sample;

use std::collections::BTreeMap;

use recipec_recipe_common::{MAX, Pace, Size, Sizes, Style, embed, held_out, usual_draft};
use recipec_sdk::schema::{Data, Decoder, Model, Positions, Reader, Rows};
use recipec_sdk::{DescribeRequest, Draft, RecipeContext, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Many more would teach a small table by heart.
const MOST_EPOCHS: u64 = 20;

recipec_sdk::recipe! {
    name: "tabular",
    summary: "Train a GPT on a table, to generate rows like its own",
    inputs: {
        "data": "CSV files with a header; an embedded sample if unbound",
        "validation": "Validation rows, in place of 5% of `data`",
        "test": "Test rows, measured after the last step",
    },
    plugins: ["hf-model", "tabular"],
    export_if: feature = "component",
    build: build,
}

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// By a column's name, how it is coded: {"price": {"type": "float", "base": 32}}.
    columns: Option<BTreeMap<String, Column>>,
    /// A key column. Its rows form one sequence, in the file's order.
    group_by: Option<String>,
    /// Defaults for the model, batch and rate; `mini` with data, `tiny` without.
    size: Option<Size>,
    #[serde(flatten)]
    sizes: Sizes,
    /// The most tokens in one sample; one row, or with `group_by` at least four, unless set.
    #[schemars(range(min = 1, max = MAX))]
    seq_len: Option<usize>,
    /// Dropout on embeddings, attention and residual branches; 0.1 unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    dropout: Option<f64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Column {
    /// Inferred unless set; `skip` leaves the column out.
    #[serde(rename = "type")]
    kind: Option<Kind>,
    /// The digits of a number.
    #[schemars(range(min = 1, max = 64))]
    code_len: Option<usize>,
    /// Their base.
    #[schemars(range(min = 2, max = 65_536))]
    base: Option<usize>,
    /// How a float's codes are spread; `quantile` unless set.
    transform: Option<Transform>,
    /// Whether a comma in a number is its point; inferred unless set.
    decimal_comma: Option<bool>,
    /// How its dates or times are written, as in `%d/%m/%Y`; inferred unless set.
    format: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Category,
    Int,
    Float,
    Time,
    Skip,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Transform {
    Quantile,
    YeoJohnson,
    Robust,
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, set: Parameters) -> Result<Draft> {
    let preset = set.size.unwrap_or(Size::usual(context, "data")).preset();
    let sample = if context.bound("data").is_none() { sample::rows() } else { Vec::new() };
    let mut request = DescribeRequest::default();
    request.sources =
        ["data", "validation", "test"].iter().flat_map(|input| context.input(input)).collect();
    let options = [
        ("columns", json!(set.columns.unwrap_or_default())),
        ("group_by", json!(set.group_by)),
        ("rows", json!(sample)),
    ];
    request.options.extend(options.map(|(key, value)| (key.to_owned(), value)));
    let tokenizer = context.tokenizer_by_request("tabular", &request)?;

    let row_len = tokenizer.row_len.unwrap_or(1);
    let seq_len = set.seq_len.unwrap_or(if set.group_by.is_some() {
        preset.seq_len.max(4 * row_len)
    } else {
        row_len
    });
    let blocks = set.sizes.blocks(context, preset.shape, Style::Gpt2);
    let mut decoder = Decoder::new(
        tokenizer.vocab_size.next_multiple_of(128),
        Positions::learned(seq_len),
        blocks,
    );
    decoder.set_dropout(set.dropout.unwrap_or(0.1));
    decoder.tied_head = true;
    let mut model = Model::new(decoder);
    model.export = context.export("hf-model", &model, &tokenizer, None)?;

    let Pace { steps, global_batch, micro_batch, .. } = preset.pace;
    let samples = tokenizer.rows.unwrap_or(0) / (seq_len / row_len).max(1) as u64;
    let is_small = steps.is_some_and(|steps| MOST_EPOCHS * samples < steps * global_batch as u64);
    let micro_batch = (micro_batch * preset.seq_len / seq_len).clamp(1, global_batch);
    let pace = Pace { micro_batch, ..preset.pace };
    let data = Data::new(Reader::Table(Rows::new(tokenizer.id, set.group_by)), "data", seq_len);
    let mut draft = usual_draft(model, held_out(context, data, ["validation", "test"]), pace);
    if is_small {
        draft.train.steps = None;
        draft.train.epochs = Some(MOST_EPOCHS as f64);
    }
    if !sample.is_empty() {
        embed(
            &mut draft,
            "data",
            "fruit.csv",
            sample.iter().map(|row| row.join(",") + "\n").collect(),
        );
    }
    Ok(draft)
}
