//! A table's rows of data, without those that only describe it: units and totals.

use std::collections::{HashSet, VecDeque};

use recipec_plan::{Code, Problem, Result, cells, file_ending};

use super::json_records::JsonRecords;
use super::totals::{Totals, number};
use super::{Row, Rows, TextInput, TextSettings, with_excerpt};

/// So many rows of numbers below a row of text show that it holds units.
const ROWS_COMPARED: std::ops::RangeInclusive<usize> = 3..=20;

pub struct TableRows<'a> {
    rows: Rows<'a>,
    name: String,
    /// Whether it is made of JSON records, which may omit columns.
    pub is_sparse: bool,
    /// Absent where every row is data.
    totals: Option<Totals>,
    ahead: VecDeque<Row>,
    /// Notes on the rows that were not data.
    pub(crate) left_out: Vec<Problem>,
}

/// The fields of all records, as they first appear.
fn all_fields(mut records: JsonRecords) -> Result<Vec<String>> {
    let mut header = Vec::new();
    let mut known = HashSet::new();
    let mut whole_table = None;
    while let Some(record) = records.next_record()? {
        let fields = record.parse()?;
        let is_nested = fields.values().all(|value| value.is_object() || value.is_array());
        whole_table = (record.number == 1 && is_nested)
            .then(|| record.fault("the file is one object of columns, not records".into()));
        header.extend(
            fields.into_iter().map(|(name, _)| name).filter(|name| known.insert(name.clone())),
        );
    }
    let hint = r#"write an object for each row, as with pandas' `to_json(orient="records")`"#;
    whole_table.map_or(Ok(header), |problem| Err(problem.hint(hint).into()))
}

impl<'a> TableRows<'a> {
    pub fn open(
        input: &TextInput<'a>,
        settings: TextSettings,
        advance: impl Fn(u64) + Send + 'a,
    ) -> Result<Self> {
        let file = input.open(settings, advance)?;
        let is_sparse = file.starts_with_record
            && file_ending(&input.name) != "parquet"
            && !settings.has_first_rules;
        let rows = match is_sparse {
            true => Rows::under(all_fields(JsonRecords::new(input.open(settings, |_| {})?))?, file),
            false => Rows::new(file)?,
        };
        let totals = (!settings.has_first_rules).then(|| Totals::new(rows.header.len()));
        let name = input.name.clone();
        let ahead = VecDeque::new();
        let left_out = Vec::new();
        let mut table = Self { rows, name, is_sparse, totals, ahead, left_out };
        table.read_ahead(1 + ROWS_COMPARED.end())?;
        if table.totals.is_some()
            && table.starts_with_units()
            && let Some(row) = table.ahead.pop_front()
        {
            table.leave_out(&row, "units");
        }
        Ok(table)
    }

    pub fn header(&self) -> &[String] {
        &self.rows.header
    }

    pub(crate) fn remark(&self) -> Option<Problem> {
        self.rows.remark()
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        loop {
            self.read_ahead(2)?;
            let Some(row) = self.ahead.pop_front() else { return Ok(None) };
            let is_last = self.ahead.is_empty();
            if !self.totals.as_mut().is_some_and(|totals| totals.is_one(&row.cells, is_last)) {
                return Ok(Some(row));
            }
            self.leave_out(&row, "totals");
        }
    }

    fn read_ahead(&mut self, count: usize) -> Result<()> {
        while self.ahead.len() < count
            && let Some(row) = self.rows.next_row()?
        {
            self.ahead.push_back(row);
        }
        Ok(())
    }

    /// Some columns of numbers start with a text, and none with a number.
    fn starts_with_units(&self) -> bool {
        let Some(first) = self.ahead.front() else { return false };
        let is_numeric = |column: usize| {
            let below = self.ahead.iter().skip(1).filter_map(|row| row.cells.get(column));
            let filled = Vec::from_iter(below.filter(|cell| !cells::is_missing(cell)));
            filled.len() >= *ROWS_COMPARED.start()
                && filled.iter().all(|cell| number(cell).is_some())
        };
        let filled = first.cells.iter().enumerate().filter(|(_, cell)| !cells::is_missing(cell));
        let (tops, others): (Vec<_>, Vec<_>) = filled.partition(|(column, _)| is_numeric(*column));
        // `Ann,unknown` is data.
        let is_like_units = others.is_empty() || tops.iter().any(|(_, cell)| *cell != tops[0].1);
        !tops.is_empty() && is_like_units && tops.iter().all(|(_, cell)| number(cell).is_none())
    }

    fn leave_out(&mut self, row: &Row, what: &str) {
        let note = Problem::note(Code::BadSample, format!("a row of {what} is no data"))
            .at(format!("{}:{}", self.name, row.line));
        self.left_out.push(with_excerpt(note, row.cells.join(",").as_bytes()));
    }
}
