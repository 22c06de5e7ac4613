//! Samples, and preparing them ahead of the step.

use std::sync::mpsc::sync_channel;
use std::thread::Scope;

use recipec_plan::estimate::Load;
use serde::{Deserialize, Serialize};

const BATCHES_AHEAD: usize = 2;

/// A picture, or a part of one, as the image encoder gets it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tile {
    pub width: u32,
    pub height: u32,
    /// By channel, row and column.
    pub numbers: Vec<f32>,
    /// The share of each patch that is picture; empty if that is not told.
    pub filled: Vec<f32>,
}

/// One sequence. Samples of a batch may differ in length; nothing is padded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub tokens: Vec<u32>,
    /// For each position, the token that should follow, or `None` where it is not supervised.
    pub labels: Vec<Option<u32>>,
    pub tiles: Vec<Tile>,
    /// The positions that the tiles' features take, in order.
    pub image_positions: Vec<usize>,
    /// Which of the tiles' features goes to each of those positions; `None` ends a line.
    pub image_rows: Vec<Option<u32>>,
    /// What an encoder reads.
    pub source: Vec<u32>,
    /// Whether its last label counts as one of its tokens, as it does for LongRoPE in transformers.
    pub is_conversation: bool,
    /// Tells its dropout from that of the other samples in its step.
    pub identity: u64,
    /// In preference training.
    pub verdict: Option<Verdict>,
}

/// An answer after a prompt, each by its record's place in a split. They are different records
/// only in KTO's mismatched pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Completion {
    pub part: usize,
    pub prompt: u64,
    pub answer: u64,
    /// Whether it is the second of the two answers that a paired loss takes from a record.
    pub is_rejected: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub completion: Completion,
    pub is_desirable: bool,
    /// For each label. ORPO also learns the prompt of a chosen answer.
    pub is_answer: Vec<bool>,
}

/// A conversation that waits for its answer, or a source for its translation.
pub struct Question {
    /// Its file and line.
    pub place: String,
    /// The record's own.
    pub id: serde_json::Value,
    /// The last thing asked, or the source.
    pub text: String,
    pub prompt: Sample,
    pub expected: String,
}

impl Sample {
    /// Every token of `window` but the first is the label of the one before it.
    pub fn from_window(window: &[u32]) -> Self {
        let labels: Vec<_> = window.iter().skip(1).copied().map(Some).collect();
        Self { tokens: window[..labels.len()].to_vec(), labels, ..Self::default() }
    }

    /// Tokens to continue, without labels.
    pub fn of_tokens(tokens: Vec<u32>) -> Self {
        Self { tokens, ..Self::default() }
    }

    /// Without so many first tokens, which hold all its pictures or none.
    pub fn after(&self, skipped: usize) -> Self {
        let labels = self.labels.iter().skip(skipped).copied().collect();
        let text = Self { labels, ..Self::of_tokens(self.tokens[skipped..].to_vec()) };
        let positions = self.image_positions.iter().map(|position| position.checked_sub(skipped));
        let Some(image_positions) = positions.collect() else { return text };
        let (tiles, image_rows) = (self.tiles.clone(), self.image_rows.clone());
        Self { tiles, image_positions, image_rows, ..text }
    }

    /// Adds the tokens of a piece without labels. At most one of the two has pictures.
    pub fn append(&mut self, piece: &Self) {
        let start = self.tokens.len();
        self.tokens.extend(&piece.tokens);
        self.tiles.extend_from_slice(&piece.tiles);
        self.image_rows.extend(&piece.image_rows);
        self.image_positions.extend(piece.image_positions.iter().map(|position| start + position));
    }

    pub fn supervised(&self) -> usize {
        self.labels.iter().flatten().count()
    }

    pub fn load(&self) -> Load {
        let [tokens, supervised, source, tiles] =
            [self.tokens.len(), self.supervised(), self.source.len(), self.tiles.len()]
                .map(|count| count as u64);
        let pixels = self.tiles.iter().map(|tile| tile.numbers.len() as u64 / 3).sum();
        Load { tokens, supervised, source, tiles, pixels }
    }
}

/// Runs `batches` on a thread of its own, a little ahead of the returned iterator.
pub fn prefetch<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    mut batches: impl Iterator<Item = T> + Send + 'scope,
) -> impl Iterator<Item = T> + 'scope {
    let (sender, receiver) = sync_channel(BATCHES_AHEAD);
    scope.spawn(move || batches.all(|batch| sender.send(batch).is_ok()));
    receiver.into_iter()
}
