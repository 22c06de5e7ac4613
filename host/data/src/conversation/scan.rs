//! Tries every conversation once, so that none fails in training.

use rayon::prelude::*;
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem, Problems, Result};
use serde::{Deserialize, Serialize};

use super::chat::{Encoded, TOO_LONG, divided};
use super::index::Index;
use super::pictures::Pictures;
use super::{Chat, Conversation};
use crate::faults::Faults;
use crate::picture::Tiling;
use crate::unknown_tokens::UnknownTokens;
use crate::{Reading, TextCodec};
use recipec_store::Task;
use recipec_store::files;

/// Raise it whenever the same records would give another scan.
pub(super) const CACHE_VERSION: u32 = 6;
const RECORDS_PER_ROUND: usize = 1024;

/// Tokens that are read, supervised and cut off, tiles, and their pixels.
pub(super) type Size = [u32; 5];

/// One sample of a record.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Piece {
    /// The place of its last answer; absent if the record was not tried.
    pub turn: Option<u32>,
    pub size: Size,
    /// Whether it is a pair's rejected side, for a loss that takes each side on its own.
    #[serde(default)]
    pub is_second: bool,
    /// Where it is a whole pair, the supervised tokens of its chosen side.
    #[serde(default)]
    pub chosen_labels: u32,
}

/// The sides of a pair, as one piece or as two.
fn of_sides(sides: Vec<Piece>, is_paired: bool) -> Vec<Piece> {
    match sides[..] {
        [chosen, rejected] if is_paired => {
            let size = std::array::from_fn(|place| {
                chosen.size[place].saturating_add(rejected.size[place])
            });
            vec![Piece { size, chosen_labels: chosen.size[1], ..chosen }]
        }
        [chosen, rejected] => vec![chosen, Piece { is_second: true, ..rejected }],
        _ => sides,
    }
}

/// Each of them is checked.
fn samples_of(
    chat: &Chat,
    codec: &TextCodec,
    conversation: &Conversation,
    tilings: &[Tiling],
    may_divide: bool,
) -> Result<Vec<Encoded>, Problem> {
    if let Some(sides) = chat.sides(codec, conversation, tilings)? {
        return Ok(sides.into_iter().map(|side| side.encoded).collect());
    }
    let samples = chat.encode(codec, conversation, tilings)?;
    if samples.len() > 1 && !may_divide {
        return Err(divided());
    }
    samples.last().map_or(Ok(()), |last| chat.refuse_omissions(conversation, last.turn))?;
    Ok(samples)
}

/// What a scan found, kept in the cache.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Scan {
    /// Of each record that was tried; none if it cannot be used.
    pub pieces: Vec<Vec<Piece>>,
    unknown: UnknownTokens,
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
            let files = pictures.load(conversation, Some(index))?;
            let (_, tilings) = chat.decode(&files)?;
            let samples =
                samples_of(chat, reading.codec, conversation, &tilings, tried == index.len())?;
            let mut own = Self {
                has_pictures: !files.is_empty(),
                clipped: chat.clips_any(&files).into(),
                ..Self::default()
            };
            let mut pieces = Vec::new();
            for sample in &samples {
                let [read, supervised, lost] = sample.lengths();
                let own_tilings = &tilings[..sample.pictures];
                let tiles = own_tilings.iter().map(Tiling::tiles).sum();
                let pixels =
                    own_tilings.iter().map(Tiling::pixels).sum::<u64>().min(u32::MAX.into());
                pieces.push(Piece {
                    turn: Some(sample.turn as u32),
                    size: [read, supervised, lost, tiles, pixels as u32],
                    is_second: false,
                    chosen_labels: 0,
                });
                own.unknown += UnknownTokens::among(sample.ids.iter().copied(), reading.codec);
                own.truncated |= u64::from(sample.is_truncated);
            }
            Ok((
                if conversation.judgement.is_some() {
                    of_sides(pieces, chat.is_paired())
                } else {
                    pieces
                },
                own,
            ))
        };
        let measure = |number| {
            let conversation = index.get(record_tried(number, tried, index.len()))?;
            task.advance(1);
            match try_out(&conversation).map_err(|fault: Problem| fault.at(conversation.place)) {
                Err(change) if change.code == Code::ChangedInput.name() => Err(change.into()),
                outcome => Ok(outcome),
            }
        };
        let mut scan = Self::default();
        for start in (0..tried).step_by(RECORDS_PER_ROUND) {
            let records = start..tried.min(start + RECORDS_PER_ROUND);
            for outcome in records.into_par_iter().map(measure).collect::<Result<Vec<_>>>()? {
                let (pieces, own) =
                    outcome.map_err(|fault| scan.faults.add(fault)).unwrap_or_default();
                scan.pieces.push(pieces);
                scan.unknown += own.unknown;
                scan.truncated += own.truncated;
                scan.clipped += own.clipped;
                scan.has_pictures |= own.has_pictures;
            }
        }
        if !reading.data.has_first_rules() {
            scan.faults.tolerate(|reason| TOO_LONG.contains(&reason), tried as u64 / 100);
        }
        Ok(scan)
    }

    /// A record that was not tried gets the size of a good one near it.
    pub fn pieces_of_each(self, records: usize) -> Vec<Vec<Piece>> {
        let tried = self.pieces.len();
        let mut good = self.pieces.iter().flatten().next().copied();
        let mut all = Vec::with_capacity(records);
        for (number, pieces) in self.pieces.into_iter().enumerate() {
            good = pieces.first().copied().or(good);
            all.push(pieces);
            let guess = || Vec::from_iter(good.map(|piece| Piece { turn: None, ..piece }));
            all.resize_with(record_tried(number + 1, tried, records), guess);
        }
        all
    }
}

pub(super) fn findings(index: &Index, scan: &Scan, reading: &Reading) -> Problems {
    let mut problems = index.summary.faults.report(&index.source, reading);
    problems.extend(scan.faults.report(&index.source, reading));
    problems.extend(scan.unknown.problem(&index.root, reading));
    if scan.truncated > 0 {
        let message = format!(
            "{} of {} conversations lose part of an answer",
            grouped(scan.truncated),
            grouped(scan.pieces.len() as u64)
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
    if !problems.has_errors() && scan.pieces.iter().all(Vec::is_empty) {
        let problem = Problem::error(Code::EmptyData, "the source holds no usable conversation");
        problems.push(problem.at(index.root.display()).hint("bind a file with records in it"));
    }
    problems
}
