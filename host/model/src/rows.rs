//! Where each row of a batch belongs: its sequence, its position and its random key.

use std::sync::Arc;

use recipec_ops::{Dropout, Rotation, SequenceRows};
use recipec_plan::random::Key;

use crate::Learning;
use crate::experts::Tally;

#[derive(Default)]
pub(crate) struct Rows {
    pub sequences: Vec<SequenceRows>,
    /// Each sequence's rows as queries, and those of its source as keys.
    pub with_sources: Vec<SequenceRows>,
    pub positions: Vec<u32>,
    pub rotation: Option<Rotation>,
    /// With relative positions, the bucket of each row of the attention bias.
    pub buckets: Vec<u32>,
    /// With experts, when training.
    pub tally: Option<Arc<Tally>>,
    /// Whether blocks keep only their input for the backward pass.
    pub recompute: bool,
    /// Present when training.
    keys: Option<Arc<[Key]>>,
}

impl Rows {
    /// Whole sequences, one after another.
    pub fn of_sequences(lengths: &[usize], learning: Option<Learning>) -> Self {
        let keys = learning.map(|learning| learning.keys);
        let mut end = 0;
        let sequences = lengths.iter().map(|length| {
            end += length;
            SequenceRows { queries: end - length..end, keys: end - length..end }
        });
        let row_keys = |(key, &length): (&Key, &usize)| {
            let key = *key;
            (0..length as u64).map(move |position| key.with(position))
        };
        Self {
            sequences: sequences.collect(),
            positions: lengths.iter().flat_map(|&length| 0..length as u32).collect(),
            recompute: learning.is_some_and(|learning| learning.recompute),
            keys: keys.map(|keys| keys.iter().zip(lengths).flat_map(row_keys).collect()),
            ..Self::default()
        }
    }

    /// `length` more rows of a sequence whose first `cached` are in a KV cache.
    pub fn continuing(cached: usize, length: usize) -> Self {
        Self {
            sequences: vec![SequenceRows { queries: 0..length, keys: 0..cached + length }],
            positions: (cached as u32..).take(length).collect(),
            ..Self::default()
        }
    }

    /// Pairs each sequence with a source of so many rows.
    pub fn attend_to(&mut self, source_lengths: &[usize]) {
        let sources = Self::of_sequences(source_lengths, None).sequences;
        let pair = |(own, source): (&SequenceRows, SequenceRows)| SequenceRows {
            queries: own.queries.clone(),
            keys: source.keys,
        };
        self.with_sources = self.sequences.iter().zip(sources).map(pair).collect();
    }

    /// Dropout for a matrix of only some rows.
    pub fn dropout_of(&self, rows: &[u32], probability: f64, site: Key) -> Option<Dropout> {
        let keys = self.keys.as_ref().filter(|_| probability > 0.0)?;
        Dropout::new(probability, &rows.iter().map(|&row| keys[row as usize]).collect(), site)
    }

    pub fn dropout(&self, probability: f64, site: Key) -> Option<Dropout> {
        Dropout::new(probability, self.keys.as_ref()?, site)
    }
}
