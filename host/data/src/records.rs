//! Data that comes as separate records: conversations, pairs, or rows.

use std::ops::Range;

use recipec_plan::Result;
use recipec_plan::estimate::Load;

use crate::{Completion, Question, Sample, TextCodec};

#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub load: Load,
    /// Tokens beyond `data.seq_len`, which are cut off.
    pub lost: u64,
}

pub(crate) type Questions<'a> = Box<dyn Iterator<Item = Result<Question>> + 'a>;

/// `part` is 0 for training, 1 for validation and 2 for test.
pub(crate) trait RecordSet: Send + Sync {
    fn count(&self, part: usize) -> u64;
    /// The training records of each member of a blend, and its weight.
    fn blend(&self) -> Option<Vec<(Range<u64>, f64)>> {
        None
    }
    fn preferences(&self) -> Option<&dyn Preferences> {
        None
    }

    /// Of a training record.
    fn extent(&self, place: u64) -> Extent;
    fn sample(&self, codec: &TextCodec, part: usize, place: u64) -> Result<Sample>;
    /// Records without their answers, if they have any. `places` are sorted.
    fn questions<'a>(
        &'a self,
        codec: &'a TextCodec,
        part: usize,
        places: Vec<u64>,
    ) -> Questions<'a>;
}

/// Records whose answers are judged.
pub(crate) trait Preferences {
    /// Whether a record is two samples.
    fn is_paired(&self) -> bool;

    /// Those of a training record's first sample.
    fn chosen_labels(&self, place: u64) -> u64;

    fn completion(&self, codec: &TextCodec, completion: Completion) -> Result<Sample>;
}
