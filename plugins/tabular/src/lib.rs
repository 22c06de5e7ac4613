//! The `tabular` plugin: reads tables once, in bounded memory, and describes how their columns
//! are coded.

mod coding;
mod summary;

use std::collections::BTreeMap;

use recipec_sdk::schema::{Codec, Table, Tokenizer};
use recipec_sdk::{
    BoundSource, Code, Description, PluginContext, Problem, Problems, Result, cells,
};
use serde::Deserialize;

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

#[derive(Default)]
struct Survey {
    /// In the order of the first header.
    columns: Vec<(String, Summary)>,
    rows: u64,
}

impl Survey {
    fn read(
        &mut self,
        place: &str,
        mut rows: impl Iterator<Item = Result<Vec<String>>>,
    ) -> Result<()> {
        let Some(header) = rows.next().transpose()? else { return Ok(()) };
        if self.columns.is_empty() {
            self.columns = header.iter().map(|name| (name.clone(), Summary::default())).collect();
        }
        let places =
            header.iter().map(|name| self.columns.iter().position(|(known, _)| known == name));
        let places = places
            .collect::<Option<Vec<_>>>()
            .filter(|places| places.len() == self.columns.len())
            .ok_or_else(|| {
                Problem::error(Code::Conflict, "this table has other columns than the first")
                    .at(place)
                    .hint("give all tables the same header")
            })?;
        for row in rows {
            row?.iter().zip(&places).for_each(|(cell, &place)| self.columns[place].1.add(cell));
            self.rows += 1;
        }
        Ok(())
    }
}

fn tables_of(source: &BoundSource) -> Result<Vec<String>> {
    match &*source.kind {
        "folder" => Ok(recipec_sdk::entries(source, "")?
            .into_iter()
            .filter(|name| cells::is_table(name))
            .collect()),
        _ => Ok(vec![String::new()]),
    }
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let Options { columns, group_by, rows } = context.options()?;
    let mut survey = Survey::default();
    survey.read("data", rows.into_iter().map(Ok))?;
    for source in context.sources() {
        for path in tables_of(source)? {
            survey.read(
                &format!("{}: {}{path}", source.input, source.name),
                recipec_sdk::records(source, &path, "csv")?,
            )?;
        }
    }
    if survey.rows == 0 {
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

    let (mut problems, mut table) = (Problems::default(), Table::default());
    let names: Vec<_> = survey.columns.iter().map(|(name, _)| &**name).collect();
    let named = columns
        .keys()
        .map(|name| ("columns", name))
        .chain(group_by.iter().map(|name| ("group_by", name)));
    for (at, name) in named.filter(|(_, name)| !names.contains(&name.as_str())) {
        let problem =
            Problem::error(Code::UnknownReference, format!("the table has no column `{name}`"));
        problems.push(problem.at(at).hint(format!("its columns are {}", names.join(", "))));
    }
    for (name, summary) in survey.columns.iter().filter(|(name, _)| Some(name) != group_by.as_ref())
    {
        let choice = columns.get(name).copied().unwrap_or_default();
        if choice.kind != Some(Kind::Skip) {
            table.columns.extend(problems.recover(coding::fit(name, summary, choice, context)));
        }
    }
    problems.stop_on_error()?;
    table.rows = survey.rows;
    let end = table.row_end() + 1;
    let mut tokenizer = Tokenizer::new(Codec::Table(table), end + 1);
    tokenizer.special.eos = Some(end as u32);
    Ok(tokenizer.into())
}
