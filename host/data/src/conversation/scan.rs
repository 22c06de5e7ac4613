//! Tries every conversation once, so that none fails in training.

use rayon::prelude::*;
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem, Problems, Result};
use serde::{Deserialize, Serialize};

use super::index::Index;
use super::pictures::Pictures;
use super::{Chat, Conversation};
use crate::faults::Faults;
use crate::progress::Task;
use crate::{Reading, files};

/// Raise it whenever the same records would give another scan.
pub(super) const CACHE_VERSION: u32 = 3;
const RECORDS_PER_ROUND: usize = 1024;

/// Tokens that are read, supervised and cut off, and tiles.
pub(super) type Size = [u32; 4];

/// What a scan found, kept in the cache.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Scan {
    /// Of each record that was tried; zeros if it cannot be used.
    pub sizes: Vec<Size>,
    truncated: u64,
    clipped: u64,
    pub has_pictures: bool,
    faults: Faults,
}

/// The records that are tried are spread evenly.
fn record_tried(number: usize, tried: usize, records: usize) -> usize {
    (number as u128 * records as u128 / tried as u128) as usize
}

impl Scan {
    pub fn of(index: &Index, chat: &Chat, pictures: &Pictures, reading: &Reading) -> Result<Self> {
        let tried = reading.data.scan_samples.unwrap_or(u64::MAX).min(index.len() as u64) as usize;
        let task = Task::of_records(
            reading.progress,
            &format!("checking {}", files::name_of(&index.root)),
            tried as u64,
        );
        let try_out = |conversation: &Conversation| {
            let files = pictures.load(conversation, &index.root)?;
            let (_, grids) = chat.decode(&files)?;
            let encoded = chat.encode(reading.codec, &conversation.turns, &grids)?;
            let [read, supervised, lost] = encoded.lengths();
            let tiles =
                grids.iter().map(|grid| 1 + grid.map_or(0, |(rows, columns)| rows * columns));
            Ok((
                [read, supervised, lost, tiles.sum()],
                encoded.is_truncated,
                chat.clips_any(&files),
                !files.is_empty(),
            ))
        };
        let measure = |number| {
            let conversation = index.get(record_tried(number, tried, index.len()))?;
            task.advance(1);
            Ok(try_out(&conversation).map_err(|fault: Problem| fault.at(conversation.place)))
        };
        let mut scan = Self::default();
        for start in (0..tried).step_by(RECORDS_PER_ROUND) {
            let records = start..tried.min(start + RECORDS_PER_ROUND);
            for outcome in records.into_par_iter().map(measure).collect::<Result<Vec<_>>>()? {
                let (size, is_truncated, is_clipped, has_pictures) =
                    outcome.map_err(|fault| scan.faults.add(fault)).unwrap_or_default();
                scan.sizes.push(size);
                scan.truncated += u64::from(is_truncated);
                scan.clipped += u64::from(is_clipped);
                scan.has_pictures |= has_pictures;
            }
        }
        Ok(scan)
    }

    /// A record that was not tried gets the size of a good one near it.
    pub fn size_of_each(&self, records: usize) -> Vec<Size> {
        let mut good = self.sizes.iter().copied().find(|size| size[0] > 0).unwrap_or_default();
        let mut sizes = Vec::with_capacity(records);
        for (number, &size) in self.sizes.iter().enumerate() {
            good = if size[0] > 0 { size } else { good };
            sizes.push(size);
            sizes.resize(record_tried(number + 1, self.sizes.len(), records), good);
        }
        sizes
    }
}

pub(super) fn findings(index: &Index, scan: &Scan, reading: &Reading) -> Problems {
    let mut problems = index.summary.faults.report(&index.source, reading);
    problems.extend(scan.faults.report(&index.source, reading));
    if scan.truncated > 0 {
        let message = format!(
            "{} of {} conversations lose part of an answer",
            grouped(scan.truncated),
            grouped(scan.sizes.len() as u64)
        );
        problems.push(
            Problem::warning(Code::Truncated, message)
                .at(index.root.display())
                .hint("raise the length with `--set seq_len=N`"),
        );
    }
    if scan.clipped > 0 {
        let message = format!(
            "{} conversations have a 16-bit grey picture, which turns nearly white, as in Pillow",
            grouped(scan.clipped)
        );
        let problem = Problem::warning(Code::ClippedPicture, message).at(index.root.display());
        problems.push(problem.hint("keep its shades with `--set deep_gray=scale`"));
    }
    if !problems.has_errors() && scan.sizes.iter().all(|size| size[0] == 0) {
        let problem = Problem::error(Code::EmptyData, "the source holds no usable conversation");
        problems.push(problem.at(index.root.display()).hint("bind a file with records in it"));
    }
    problems
}
