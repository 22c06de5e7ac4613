//! Data that comes as separate records: conversations, pairs, or rows.

use recipec_plan::Result;

use crate::{Question, Sample, TextCodec};

pub(crate) type Questions<'a> = Box<dyn Iterator<Item = Result<Question>> + 'a>;

/// `part` is 0 for training, 1 for validation and 2 for test.
pub(crate) trait RecordSet: Send + Sync {
    fn count(&self, part: usize) -> u64;
    /// The tokens of a training record, and how many of them are supervised.
    fn lengths(&self, place: u64) -> (u64, u64);
    fn sample(&self, codec: &TextCodec, part: usize, place: u64) -> Result<Sample>;
    /// Records without their answers, if they have any. `places` are sorted.
    fn questions<'a>(
        &'a self,
        codec: &'a TextCodec,
        part: usize,
        places: Vec<u64>,
    ) -> Questions<'a>;
}
