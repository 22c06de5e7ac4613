//! Tables: each row, or each group of rows, as a sequence of its cells' ids.

mod coder;
mod coding;

use std::ops::Range;
use std::path::Path;

use recipec_plan::estimate::Load;
use recipec_plan::random::Key;
use recipec_plan::schema::{self, Table};
use recipec_plan::split::Split;
use recipec_plan::{Problems, Result};
use serde_json::json;

pub use self::coder::ColumnCoder;
use crate::corpus::TokenFile;
use crate::division::files_by_part;
use crate::faults::Faults;
use crate::permutation::Permutation;
use crate::records::{Questions, RecordSet};
use crate::text::TextInput;
use crate::{Extent, Reading, Sample, TextCodec};
use recipec_store::Area;
use recipec_store::cache_key;
use recipec_store::files;
use recipec_store::inputs::{Inputs, Pinned};

/// Raise it whenever the same input would give other cache files.
const CACHE_VERSION: u32 = 4;

/// One source's rows, coded.
struct Coded {
    /// A document for each row.
    rows: TokenFile,
    /// The rows, with those of each group together.
    order: Vec<u32>,
}

/// Some of a group's rows that fit in a sample.
struct Piece {
    source: u32,
    rows: Range<u32>,
    /// How many of them the piece before has taught already. They are only read.
    repeated: u32,
    starts_group: bool,
    ends_group: bool,
}

pub(crate) struct Tables {
    sources: Vec<Coded>,
    pools: [Vec<Piece>; 3],
    row_len: u64,
    row_end: u32,
}

/// The rows' ids, the number of each one's group, and what else was found.
fn coded(
    pinned: &Pinned,
    inputs: &[TextInput],
    described: (&Table, &schema::Rows),
    reading: &Reading,
) -> Result<(TokenFile, TokenFile, Faults)> {
    let data = reading.data;
    let settings = json!([described.1.group_by, data.rules, data.encoding, data.delimiter]);
    let files = json!([pinned.cache_identity(), inputs[0].name, inputs.len()]);
    let key = json!([CACHE_VERSION, files, reading.codec.digest(), settings]);
    let open = |entry: &Path| {
        let faults = files::read_value(&entry.join("faults.json"))?;
        Ok((TokenFile::open(&entry.join("rows"))?, TokenFile::open(&entry.join("groups"))?, faults))
    };
    let produce = |entry: &Path| coding::write(inputs, described, entry, reading);
    reading.cached(pinned, (Area::Tables, &cache_key(&key.to_string())), produce, open)
}

impl Tables {
    /// `parts` names the input of each split that has one.
    pub fn open(
        described: (&Table, &schema::Rows),
        parts: [Option<&str>; 3],
        split: Split,
        inputs: &Inputs,
        reading: &Reading,
        problems: &mut Problems,
    ) -> Option<Self> {
        let row_len = described.0.row_len() as u64;
        let row_end = described.0.row_end() as u32;
        let mut all = Self { sources: Vec::new(), pools: Default::default(), row_len, row_end };
        for (bound, input) in parts.into_iter().enumerate() {
            let Some(input) = input else { continue };
            for pinned in inputs.0.get(input)? {
                let by_part = problems.recover(files_by_part(pinned, bound, reading.data))?;
                for (part, files) in by_part.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
                    let (rows, groups, faults) =
                        problems.recover(coded(pinned, files, described, reading))?;
                    problems.extend(faults.report(pinned, reading));
                    let groups = problems.recover(groups.read(0..groups.tokens()))?;
                    let groups = Vec::from_iter(groups.into_iter().map(u64::from));
                    all.add(rows, &groups, (part, split), reading);
                }
            }
        }
        Some(all)
    }

    /// Tables are often sorted, so their groups are shuffled before they are split.
    fn add(
        &mut self,
        rows: TokenFile,
        groups: &[u64],
        (part, split): (usize, Split),
        reading: &Reading,
    ) {
        let rows_per_sample = (reading.data.seq_len as u64 / self.row_len).max(1) as u32;
        let count = groups.iter().max().map_or(0, |last| last + 1);
        let shuffle = Permutation::new(count, Key::new(0).named("table"));
        let ranges = split.ranges(count);
        let mut order = Vec::from_iter(0..groups.len() as u32);
        order.sort_by_key(|&row| groups[row as usize]);
        let mut start = 0;
        for (number, group) in
            (0..).zip(order.chunk_by(|&a, &b| groups[a as usize] == groups[b as usize]))
        {
            let share =
                ranges.iter().position(|range| range.contains(&shuffle.at(number))).unwrap_or(0);
            let source = self.sources.len() as u32;
            let end = start + group.len() as u32;
            // A long group goes on from the later half of the piece before, as generation does.
            let piece = |first: u32, repeated| {
                let rows = first..end.min(first.saturating_add(rows_per_sample));
                Piece {
                    source,
                    repeated,
                    starts_group: first == start,
                    ends_group: rows.end == end,
                    rows,
                }
            };
            let next = |last: &Piece| {
                (!last.ends_group)
                    .then(|| piece(last.rows.end - rows_per_sample / 2, rows_per_sample / 2))
            };
            let part = if part == 0 { share } else { part };
            reading.accounts.ledger().enter(part, group.len() as u64);
            self.pools[part].extend(std::iter::successors(Some(piece(start, 0)), next));
            start = end;
        }
        self.sources.push(Coded { rows, order });
    }
}

impl RecordSet for Tables {
    fn count(&self, part: usize) -> u64 {
        self.pools[part].len() as u64
    }

    fn extent(&self, place: u64) -> Extent {
        let Piece { rows, repeated, .. } = &self.pools[0][place as usize];
        let supervised = u64::from(rows.end - rows.start - repeated) * self.row_len;
        Extent {
            load: Load { supervised, ..Load::of_text(rows.len() as u64 * self.row_len) },
            lost: 0,
        }
    }

    /// The end token stands before a group and after it, and a row's end between its rows.
    fn sample(&self, _: &TextCodec, part: usize, place: u64) -> Result<Sample> {
        let Piece { source, rows, repeated, starts_group, ends_group } =
            &self.pools[part][place as usize];
        let Coded { rows: file, order } = &self.sources[*source as usize];
        let mark = |is_edge: bool| self.row_end + u32::from(is_edge);
        let mut window = vec![mark(*starts_group)];
        for row in rows.clone() {
            window.extend(file.document(order[row as usize].into())?);
            window.push(mark(*ends_group && row + 1 == rows.end));
        }
        let mut sample = Sample::from_window(&window);
        sample.labels[..*repeated as usize * self.row_len as usize].fill(None);
        Ok(sample)
    }

    fn questions<'a>(&'a self, _: &'a TextCodec, _: usize, _: Vec<u64>) -> Questions<'a> {
        Box::new(std::iter::empty())
    }
}
