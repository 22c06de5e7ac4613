//! Where each row of a matrix belongs: its sequence, its position and its random key.

use std::ops::Range;
use std::sync::Arc;

use recipec_ops::SequenceRows;
use recipec_plan::random::Key;

#[derive(Default)]
pub(crate) struct Sequences {
    pub each: Vec<SequenceRows>,
    pub positions: Vec<u32>,
    /// Present when training.
    pub keys: Option<Arc<[Key]>>,
}

/// Runs of these lengths, one after another.
pub(crate) fn ranges(lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lengths.iter().scan(0, |end, length| {
        *end += length;
        Some(*end - length..*end)
    })
}

impl Sequences {
    /// Whole sequences, with a key for each when training.
    pub fn whole(lengths: &[usize], keys: Option<&[Key]>) -> Self {
        let row_keys = |(&key, &length): (&Key, &usize)| {
            (0..length as u64).map(move |position| key.with(position))
        };
        Self {
            each: ranges(lengths)
                .map(|rows| SequenceRows { queries: rows.clone(), keys: rows })
                .collect(),
            positions: lengths.iter().flat_map(|&length| 0..length as u32).collect(),
            keys: keys.map(|keys| keys.iter().zip(lengths).flat_map(row_keys).collect()),
        }
    }

    /// So many more rows of sequences whose earlier rows have these places among the keys.
    pub fn continuing(lengths: &[usize], cached: &[Range<usize>]) -> Self {
        let rows = |(queries, cached): (Range<usize>, &Range<usize>)| SequenceRows {
            keys: cached.start..cached.end + queries.len(),
            queries,
        };
        let positions =
            |(&length, cached): (&usize, &Range<usize>)| (cached.len() as u32..).take(length);
        Self {
            each: ranges(lengths).zip(cached).map(rows).collect(),
            positions: lengths.iter().zip(cached).flat_map(positions).collect(),
            keys: None,
        }
    }

    /// Each row's place among the keys.
    pub fn places(&self) -> Vec<u32> {
        let own = |rows: &SequenceRows| rows.keys.end - rows.queries.len()..rows.keys.end;
        self.each.iter().flat_map(own).map(|place| place as u32).collect()
    }

    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    pub fn keys_of(&self, rows: &[u32]) -> Option<Arc<[Key]>> {
        self.keys.as_ref().map(|keys| rows.iter().map(|&row| keys[row as usize]).collect())
    }
}
