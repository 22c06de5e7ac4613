//! Reads a source's rows into the cache, as ids.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use recipec_plan::schema::{self, Table};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Result};

use super::ColumnCoder;
use crate::Reading;
use crate::corpus::TokenWriter;
use crate::faults::Faults;
use crate::text::{self, TableRows, TextInput};
use recipec_store::Task;
use recipec_store::files::{self, IoContext};

/// Writes each row's ids and, beside them, the number of its group.
pub(super) fn write(
    inputs: &[TextInput],
    (table, reader): (&Table, &schema::Rows),
    entry: &Path,
    reading: &Reading,
) -> Result<()> {
    let coders = ColumnCoder::all_of(table);
    let task =
        Task::begin(reading.progress, "coding rows", inputs.iter().map(TextInput::bytes).sum());
    let create = |name, ids| TokenWriter::create(&entry.join(name), ids).or_cannot("write", entry);
    let mut coded = create("rows", table.row_end())?;
    let mut grouped = create("groups", usize::MAX)?;
    let mut groups = HashMap::new();
    let mut count = 0;
    let mut faults = Faults::default();
    for input in inputs {
        let mut rows = TableRows::open(input, reading.text, |bytes| task.advance(bytes))?;
        faults.remark(rows.remark());
        let header = rows.header().to_vec();
        let known = HashMap::<_, _>::from_iter(header.iter().zip(0..));
        let place_of = |name: &String| match known.get(name) {
            None if !rows.is_sparse => {
                Err(Problem::error(Code::MissingKey, format!("the table has no column `{name}`"))
                    .at(input.path.display())
                    .hint(format!("its columns are {}", listed(&header))))
            }
            place => Ok(place.copied()),
        };
        let places = table.columns.iter().map(|column| place_of(&column.name));
        let places = places.collect::<Result<Vec<Option<usize>>, _>>()?;
        let key = reader.group_by.as_ref().map(place_of).transpose()?;
        let width = header.len();
        let is_read = HashSet::<_>::from_iter(places.iter().chain(&key).flatten());
        let unread = (0..width).filter(|place| !is_read.contains(place));
        let unread = Vec::from_iter(unread.map(|place| format!("`{}`", header[place])));
        let mut surplus_of_ragged = 0;
        while let Some(text::Row { line, cells }) = rows.next_row()? {
            surplus_of_ragged += if cells.len() == width { -1 } else { 1 };
            faults.found += 1;
            let cell = |place: Option<usize>| place.map_or("", |place| &cells[place]);
            let encode = |(coder, &place): (&ColumnCoder, &Option<usize>)| {
                coder.encode(cell(place)).map_err(|cause| {
                    let message =
                        format!("a cell of `{}` {cause}: `{}`", coder.column.name, cell(place));
                    Problem::error(Code::BadSample, message)
                        .hint("a model knows only the values that its tables had when it was built")
                })
            };
            let encode_all =
                || coders.iter().zip(&places).map(encode).collect::<Result<Vec<_>, _>>();
            let ids = match text::ragged(&cells, width).map_or_else(encode_all, Err) {
                Ok(ids) => ids,
                Err(fault) => {
                    let fault = fault.at(format!("{}:{line}", input.name));
                    faults.add(text::with_excerpt(fault, cells.join(",").as_bytes()));
                    continue;
                }
            };
            let next = groups.len() as u32;
            let group =
                key.map_or(count, |key| *groups.entry(cell(key).to_owned()).or_insert(next));
            coded
                .push_document(&ids.concat())
                .and_then(|()| grouped.push_document(&[group]))
                .or_cannot("write", entry)?;
            count += 1;
            faults.pass_over(unread.iter().cloned());
        }
        faults.found += rows.left_out.len() as u64;
        rows.left_out.into_iter().for_each(|note| faults.add(note));
        if surplus_of_ragged > 0 {
            let message = format!(
                "most rows do not have the {width} cells of the first line, {}",
                listed(&header)
            );
            let problem = Problem::error(Code::UnsupportedInput, message).at(input.path.display());
            return Err(problem.hint("remove any title or comment above the header").into());
        }
    }
    coded.finish().and_then(|()| grouped.finish()).or_cannot("write", entry)?;
    files::write_value(&entry.join("faults.json"), &faults)
}
