//! `data.split`.

use std::ops::Range;

use crate::{Code, Problem, Result};

/// The names of the three parts, in the order that every `[_; 3]` here uses.
pub const PARTS: [&str; 3] = ["train", "validation", "test"];

/// The part that a file is for, if its name or one of its folders' says so, as on the hub:
/// `test-00000.parquet`, `dev/a.jsonl`, `testset.csv`. The outermost name that has just one such word decides.
pub fn part_named(path: &str) -> Option<usize> {
    const WORDS: [&[&str]; 3] = [
        &["train", "training"],
        &["validation", "valid", "val", "dev"],
        &["test", "testing", "eval", "evaluation"],
    ];
    path.to_lowercase().split('/').find_map(|name| {
        let has = |part: &usize| {
            name.split(|c: char| !c.is_alphabetic()).any(|word| {
                WORDS[*part].contains(&word.trim_end_matches("set").trim_end_matches("data"))
            })
        };
        let mut parts = (0..PARTS.len()).filter(has);
        parts.next().filter(|_| parts.next().is_none())
    })
}

/// Shares for training, validation and test that sum to one.
#[derive(Clone, Copy, Debug)]
pub struct Split([f64; 3]);

impl Split {
    pub fn parse(text: &str) -> Result<Self> {
        let share = |part: &str| part.trim().parse().ok().filter(|n| (0.0..=1e15).contains(n));
        match text.split(',').map(share).collect::<Option<Vec<f64>>>() {
            Some(shares) if shares.len() <= 3 && shares[0] > 0.0 => {
                let total: f64 = shares.iter().sum();
                Ok(Self([0, 1, 2].map(|part| shares.get(part).map_or(0.0, |n| n / total))))
            }
            _ => Err(Problem::error(Code::InvalidValue, format!("`{text}` is not a split"))
                .at("data.split")
                .hint(
                    "give up to three shares, for training (above 0), validation and test: 90,5,5",
                )
                .into()),
        }
    }

    pub fn has(&self, part: usize) -> bool {
        self.0[part] > 0.0
    }

    /// Divides `count` items into contiguous ranges, rounding as Megatron does.
    pub fn ranges(&self, count: u64) -> [Range<u64>; 3] {
        let bound = |share: f64| ((share * count as f64).round_ties_even() as u64).min(count);
        let first = bound(self.0[0]);
        let second = bound(self.0[0] + self.0[1]);
        [0..first, first..second, second..count]
    }
}
