//! One training sample as the model sees it.

use recipec_plan::schema::{Codec, Table};
use recipec_plan::{Plan, Result};
use serde::{Deserialize, Serialize};

use crate::{ColumnCoder, Dataset, Detokenizer, Sample, SourceCodec, TextCodec};

/// A longer run of one special token, such as a picture's, is counted instead of spelt out.
const LONGEST_RUN: usize = 3;
/// The first samples may be bad ones that a sampled scan passed over.
const SAMPLES_TRIED: u64 = 16;
const LONGEST_PASSAGE: usize = 600;

#[derive(Debug, Default, Serialize)]
pub struct Preview {
    /// What the encoder reads, if there is one.
    pub source: Option<String>,
    pub passages: Vec<Passage>,
    pub tokens: usize,
    pub supervised_tokens: usize,
    pub tiles: usize,
    /// In preference training, `chosen` or `rejected`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<&'static str>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Passage {
    pub text: String,
    /// Whether the model learns to write it.
    pub supervised: bool,
}

impl Preview {
    /// Without the middle of each long text.
    pub fn shortened(mut self) -> Self {
        let texts = self.passages.iter_mut().map(|passage| &mut passage.text);
        for text in texts.chain(&mut self.source).filter(|text| text.len() > LONGEST_PASSAGE) {
            let start = text.floor_char_boundary(LONGEST_PASSAGE / 2);
            text.replace_range(
                start..text.ceil_char_boundary(text.len() - LONGEST_PASSAGE / 2),
                " […] ",
            );
        }
        self
    }
}

impl Dataset {
    /// The first few that training takes.
    pub fn first_samples(&self) -> impl Iterator<Item = Result<Sample>> {
        let mut stream = self.training();
        (0..SAMPLES_TRIED).flat_map(move |number| match stream.batch(number..number + 1) {
            Ok(batch) => {
                let shown = batch
                    .into_iter()
                    .enumerate()
                    .filter(|(place, it)| *place == 0 || it.verdict.is_some());
                shown.map(|(_, sample)| Ok(sample)).collect()
            }
            Err(problems) => vec![Err(problems)],
        })
    }

    pub fn preview_of(&self, plan: &Plan, sample: &Sample) -> Result<Preview> {
        let ids = sample.tokens.iter().copied().chain(sample.labels.last().copied().flatten());
        let marks = [false].into_iter().chain(sample.labels.iter().map(Option::is_some));
        let tokens: Vec<_> = ids.zip(marks).collect();
        let pieces = match &self.codec.spec().codec {
            Codec::Table(table) => cells(table, &tokens),
            _ => words(&self.codec, &tokens)?,
        };
        let passage = |run: &[(String, bool)]| Passage {
            text: run.iter().map(|(text, _)| &**text).collect(),
            supervised: run[0].1,
        };
        let source = SourceCodec::of(plan)?.map(|sources| sources.codec().decode(&sample.source));
        Ok(Preview {
            source: source.transpose()?,
            passages: pieces.chunk_by(|a, b| a.1 == b.1).map(passage).collect(),
            tokens: sample.tokens.len() + sample.source.len(),
            supervised_tokens: sample.supervised(),
            tiles: sample.tiles.len(),
            verdict: sample
                .verdict
                .as_ref()
                .map(|it| if it.is_desirable { "chosen" } else { "rejected" }),
        })
    }
}

fn words(codec: &TextCodec, tokens: &[(u32, bool)]) -> Result<Vec<(String, bool)>> {
    let mut text = Detokenizer::after(codec, &[]);
    let mut pieces = Vec::new();
    for run in tokens.chunk_by(|a, b| a == b) {
        let (id, is_supervised) = run[0];
        let is_counted = run.len() > LONGEST_RUN && codec.is_special(id);
        for _ in 0..if is_counted { 1 } else { run.len() } {
            pieces.push((text.push(id)?, is_supervised));
        }
        pieces.extend(is_counted.then(|| (format!("×{} ", run.len()), is_supervised)));
    }
    Ok(pieces)
}

/// A line for each row. The token before a row, and the last of all, end a row or a group.
fn cells(table: &Table, tokens: &[(u32, bool)]) -> Vec<(String, bool)> {
    let coders = ColumnCoder::all_of(table);
    let row = |tokens: &[(u32, bool)]| {
        let mut ids = tokens.iter().map(|(id, _)| *id);
        let cell = |coder: &ColumnCoder| {
            let ids = Vec::from_iter(ids.by_ref().take(coder.places()));
            format!("{}={}", coder.column.name, coder.decode(&ids))
        };
        (Vec::from_iter(coders.iter().map(cell)).join(" ") + "\n", tokens[0].1)
    };
    let mut rows = Vec::from_iter(tokens[1..].chunks(table.row_len()).map(row));
    rows.last_mut().and_then(|(last, _)| last.pop());
    rows
}
