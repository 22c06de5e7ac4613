//! Text corpora as streams of tokens, and the windows that pretraining cuts from them.

mod blend;
mod cutter;
mod indexed;
pub(crate) mod megatron;
mod tokenize;
mod windows;
mod writer;

use std::sync::Arc;

use recipec_plan::schema::Source;
use recipec_plan::split::Split;
use recipec_plan::{Code, Problem, Problems, Result};

pub(crate) use self::blend::Blend;
pub(crate) use self::indexed::TokenFile;
use self::windows::Span;
pub(crate) use self::windows::{Epoch, Pool};
pub(crate) use self::writer::TokenWriter;
use crate::Reading;
use crate::division::{files_by_part, parts_of};
use crate::text::{Layout, TextInput};
use recipec_store::inputs::{Inputs, Pinned};

/// A token file, and how a split divides it.
struct Shard {
    file: Arc<TokenFile>,
    /// A corpus of documents is divided between documents, and long texts at any token.
    has_documents: bool,
    /// Whether each document is a record, or a text file beside them.
    has_records: bool,
    part: usize,
}

pub(crate) struct Corpus {
    /// One for each source of a blend, or else one for all.
    pub training: Vec<Pool>,
    pub blend: Blend,
    /// Validation and test.
    pub held_out: [Pool; 2],
}

/// The training, validation and test text. `parts` names the input of each that has one.
pub(crate) fn open(
    parts: [Option<&str>; 3],
    split: Split,
    inputs: &Inputs,
    reading: &Reading,
    problems: &mut Problems,
) -> Option<Corpus> {
    let weights = reading.data.weights.as_deref().filter(|_| parts[0].is_some());
    let (mut pools, mut training): ([Pool; 3], _) = (Default::default(), Vec::new());
    let mut all_read = true;
    for (part, input) in parts.into_iter().enumerate() {
        let Some(input) = input else { continue };
        for pinned in inputs.0.get(input)? {
            let shards = shards(pinned, part, reading, problems);
            all_read &= shards.is_ok();
            for shard in problems.recover(shards).iter().flatten() {
                shard.divide(split, reading, &mut pools);
            }
            if part == 0 && weights.is_some() {
                training.push(std::mem::take(&mut pools[0]));
            }
        }
    }
    let [pooled, validation, test] = pools;
    training.extend(weights.is_none().then_some(pooled));
    let weights = weights.unwrap_or(&[1.0]);
    (all_read && weights.len() == training.len()).then(|| Corpus {
        training,
        blend: Blend::new(weights),
        held_out: [validation, test],
    })
}

impl Shard {
    fn divide(&self, split: Split, reading: &Reading, pools: &mut [Pool; 3]) {
        let (file, records) =
            (&self.file, if self.has_records { self.file.documents() } else { 0 });
        let mut ledger = reading.accounts.ledger();
        if self.part > 0 {
            ledger.enter(self.part, records);
            pools[self.part].push(Span::of_tokens(file, 0..file.tokens()));
        } else if !self.has_documents {
            ledger.enter(0, records);
            let spans = split.ranges(file.tokens()).map(|range| Span::of_tokens(file, range));
            pools.iter_mut().zip(spans).for_each(|(pool, span)| pool.push(span));
        } else if !self.has_records {
            let spans = split.ranges(file.documents()).map(|range| Span::of_documents(file, range));
            pools.iter_mut().zip(spans).for_each(|(pool, span)| pool.push(span));
        } else {
            let mut parts = parts_of(records, split, reading.data).peekable();
            let mut start = 0;
            while let Some(part) = parts.next() {
                let count = 1 + std::iter::from_fn(|| parts.next_if_eq(&part)).count() as u64;
                ledger.enter(part, count);
                pools[part].push(Span::of_documents(file, start..start + count));
                start += count;
            }
        }
    }
}

/// The tokens of one source. Text is tokenized into the cache, unless it is there already.
fn shards(
    pinned: &Pinned,
    bound: usize,
    reading: &Reading,
    problems: &mut Problems,
) -> Result<Vec<Shard>> {
    let mut shards = Vec::new();
    for (part, mut texts) in files_by_part(pinned, bound, reading.data)?.into_iter().enumerate() {
        let is_half =
            |input: &mut TextInput| input.name.ends_with(".bin") || input.name.ends_with(".idx");
        let halves = texts.extract_if(.., is_half).filter(|input| input.name.ends_with(".bin"));
        let mut prefixes: Vec<_> = halves.map(|input| input.path.with_extension("")).collect();
        if part == bound && matches!(pinned.source(), Source::Megatron { .. }) {
            prefixes.push(pinned.path());
        }
        for prefix in prefixes {
            let file = megatron::open(&prefix, pinned, reading)?;
            let has_documents = file.documents() > 1;
            shards.push(Shard { file: Arc::new(file), has_documents, has_records: false, part });
        }
        // Texts and records are split differently, so they are kept apart.
        let (records, texts): (Vec<_>, Vec<_>) = texts.into_iter().partition(|input| {
            Layout::of_name(&input.name).is_some_and(|layout| layout != Layout::Plain)
        });
        for group in [texts, records].iter().filter(|group| !group.is_empty()) {
            shards.push(tokenize::cached(group, part, pinned, reading, problems)?);
        }
    }
    if shards.iter().all(|shard| shard.file.tokens() == 0) {
        let problem =
            Problem::error(Code::EmptyData, "the corpus holds no text").at(pinned.path().display());
        return Err(problem.hint("bind a file with text in it").into());
    }
    Ok(shards)
}
