//! The `tabular` plugin: reads tables, in bounded memory, and describes how their columns
//! are coded.

mod categories;
mod coding;
mod formats;
mod summary;

use std::collections::{BTreeMap, BTreeSet};

use recipec_sdk::schema::{Codec, Table, Tokenizer};
use recipec_sdk::{BoundSource, Code, Description, PluginContext, Problem, Problems, Result};
use serde::Deserialize;

use crate::categories::Values;
use crate::coding::{Choice, Kind};
use crate::summary::Summary;

recipec_sdk::plugin! {
    name: "tabular",
    summary: "Fits a coding to the columns of CSV files",
    describe: describe,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    columns: BTreeMap<String, Choice>,
    /// A column that only groups the rows, and is not coded.
    group_by: Option<String>,
    /// A header and rows, besides those of the sources.
    rows: Vec<Vec<String>>,
}

/// Numbers that are kept for the quantiles of one column, and of all.
const MOST_KEPT: [usize; 2] = [1 << 14, 1 << 21];

type Rows<'a> = Box<dyn Iterator<Item = Result<Vec<String>>> + 'a>;

/// Each begins with its header.
fn tables<'a>(
    given: &'a [Vec<String>],
    sources: &'a [BoundSource],
) -> impl Iterator<Item = Result<Rows<'a>>> {
    let stored =
        sources.iter().map(|source| Ok(Box::new(recipec_sdk::records(source, "", "csv")?) as Rows));
    [Ok(Box::new(given.iter().cloned().map(Ok)) as Rows)].into_iter().chain(stored)
}

/// The columns of all tables, as they first appear. The reader refuses a table that lacks one,
/// unless it is of JSON records.
fn names_in<'a>(tables: impl Iterator<Item = Result<Rows<'a>>>) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for rows in tables {
        let header = rows?.next().transpose()?.unwrap_or_default();
        let known = BTreeSet::from_iter(names.clone());
        names.extend(header.into_iter().filter(|name| !known.contains(name)));
    }
    Ok(names)
}

/// Gives each cell with its column's place in `names`, and counts the rows.
fn read<'a>(
    tables: impl Iterator<Item = Result<Rows<'a>>>,
    names: &[String],
    mut take: impl FnMut(usize, &str),
) -> Result<u64> {
    let mut count = 0;
    for rows in tables {
        let mut rows = rows?;
        let header = BTreeMap::from_iter(rows.next().transpose()?.into_iter().flatten().zip(0..));
        let places = Vec::from_iter(names.iter().map(|name| header.get(name).copied()));
        for row in rows {
            let row = row?;
            for (column, place) in places.iter().enumerate() {
                take(column, place.and_then(|place: usize| row.get(place)).map_or("", |cell| cell));
            }
            count += 1;
        }
    }
    Ok(count)
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let Options { columns, group_by, rows } = context.options()?;
    let sources = context.sources().to_vec();
    let tables = || tables(&rows, &sources);
    let all_names = names_in(tables())?;
    let mut names = all_names.clone();
    names.retain(|name| {
        Some(name) != group_by.as_ref()
            && columns.get(name).is_none_or(|choice| choice.kind != Some(Kind::Skip))
    });
    let choices =
        Vec::from_iter(names.iter().map(|name| columns.get(name).cloned().unwrap_or_default()));
    let most_kept = MOST_KEPT[0].min(MOST_KEPT[1] / names.len().max(1));
    let mut summaries =
        Vec::from_iter(choices.iter().map(|choice| Summary::new(most_kept, choice.format.clone())));
    let count = read(tables(), &names, |column, cell| summaries[column].add(cell))?;
    if count == 0 {
        let problem = Problem::error(
            Code::EmptyData,
            "the table has no row with as many cells as its header",
        );
        return Err(problem
            .at("data")
            .hint(
                "bind a CSV file that starts with its header, without a title or comment above it",
            )
            .into());
    }

    let mut problems = Problems::default();
    let mut table = Table::default();
    let named = columns
        .keys()
        .map(|name| ("columns", name))
        .chain(group_by.iter().map(|name| ("group_by", name)));
    for (at, name) in named.filter(|(_, name)| !all_names.contains(name)) {
        let problem =
            Problem::error(Code::UnknownReference, format!("the table has no column `{name}`"));
        problems.push(problem.at(at).hint(format!("its columns are {}", all_names.join(", "))));
    }
    // Only now is it known whose values are worth keeping.
    let kinds = Vec::from_iter(
        summaries.iter().zip(&choices).map(|(summary, choice)| coding::kind_of(summary, choice)),
    );
    let mut values =
        Vec::from_iter(kinds.iter().map(|kind| (*kind == Kind::Category).then(Values::default)));
    if kinds.contains(&Kind::Category) {
        read(tables(), &names, |column, cell| {
            values[column].iter_mut().for_each(|values| values.add(cell))
        })?;
    }
    for (column, values) in values.into_iter().enumerate() {
        let name = &names[column];
        let summary = &summaries[column];
        let kind = kinds[column];
        let choice = &choices[column];
        let fitted = coding::refuse_unused(name, kind, choice).and_then(|()| match values {
            Some(values) => values.fit(name, summary, choice, context),
            None => coding::fit(name, summary, kind, choice, context).map(Some),
        });
        table.columns.extend(problems.recover(fitted).flatten());
    }
    problems.stop_on_error()?;
    if table.columns.is_empty() {
        let problem = Problem::error(Code::EmptyData, "no column is left to learn").at("columns");
        return Err(problem.hint("give one a `type` in `columns`").into());
    }
    table.rows = count;
    let end = table.row_end() + 1;
    let mut tokenizer = Tokenizer::new(Codec::Table(table), end + 1);
    tokenizer.special.eos = Some(end as u32);
    Ok(tokenizer.into())
}
