//! A table's rows of data, without those that only describe it: units and totals.

use std::collections::{HashSet, VecDeque};

use recipec_plan::{Code, Problem, Result, cells, file_ending};

use super::json_records::JsonRecords;
use super::{Row, Rows, TextInput, TextSettings, with_excerpt};

/// So many rows of numbers below a row of text show that it holds units.
const ROWS_COMPARED: std::ops::RangeInclusive<usize> = 3..=20;
const TOTAL_WORDS: [&str; 10] =
    ["total", "totals", "sum", "gesamt", "summe", "totaal", "totale", "合计", "合計", "итого"];

pub struct TableRows<'a> {
    rows: Rows<'a>,
    name: String,
    /// Whether it is made of JSON records, which may omit columns.
    pub is_sparse: bool,
    /// Absent where every row is data.
    sums: Option<Vec<Sum>>,
    ahead: VecDeque<Row>,
    /// Notes on the rows that were not data.
    pub(crate) left_out: Vec<Problem>,
}

#[derive(Clone, Default)]
struct Sum {
    value: f64,
    terms: u64,
    has_total_word: bool,
}

fn number(cell: &str) -> Option<f64> {
    let bare = cell.trim_matches(|c: char| cells::is_currency_sign(c) || "% ".contains(c));
    let without_groups = || cells::number(&bare.replace('.', ""), true);
    let starts_well = bare.starts_with(|c: char| c.is_ascii_digit() || "+-.,".contains(c));
    starts_well
        .then(|| bare.parse().ok().or_else(|| cells::number(bare, false)).or_else(without_groups))?
}

fn is_total_word(cell: &str) -> bool {
    let is_word = |word: &str| TOTAL_WORDS.iter().any(|known| word.to_lowercase() == *known);
    cell.len() <= 16 && cell.trim_end_matches(':').rsplit(' ').next().is_some_and(is_word)
}

/// The fields of all records, as they first appear.
fn all_fields(mut records: JsonRecords) -> Result<Vec<String>> {
    let (mut header, mut known) = (Vec::new(), HashSet::new());
    while let Some(record) = records.next_record()? {
        let fields = record.parse()?.into_iter().map(|(name, _)| name);
        header.extend(fields.filter(|name| !known.contains(name) && known.insert(name.clone())));
    }
    Ok(header)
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
        let sums = (!settings.has_first_rules).then(|| vec![Sum::default(); rows.header.len()]);
        let (name, ahead, left_out) = (input.name.clone(), VecDeque::new(), Vec::new());
        let mut table = Self { rows, name, is_sparse, sums, ahead, left_out };
        table.read_ahead(1 + ROWS_COMPARED.end())?;
        if table.sums.is_some()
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
            if !self.sums.as_mut().is_some_and(|sums| is_total(&row.cells, sums, is_last)) {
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
        let tops = first.cells.iter().enumerate().filter(|(column, _)| is_numeric(*column));
        let tops =
            Vec::from_iter(tops.map(|(_, cell)| cell).filter(|cell| !cells::is_missing(cell)));
        !tops.is_empty() && tops.iter().all(|cell| number(cell).is_none())
    }

    fn leave_out(&mut self, row: &Row, what: &str) {
        let note = Problem::note(Code::BadSample, format!("a row of {what} is no data"))
            .at(format!("{}:{}", self.name, row.line));
        self.left_out.push(with_excerpt(note, row.cells.join(",").as_bytes()));
    }
}

/// Whether a row says that it is a total, or the last one adds up. Any other joins the sums.
fn is_total(cells: &[String], sums: &mut [Sum], is_last: bool) -> bool {
    let (mut numbers, mut matches, mut has_text, mut is_named) = (0, 0, false, false);
    let values = Vec::from_iter(cells.iter().map(|cell| number(cell)));
    for ((cell, value), sum) in cells.iter().zip(&values).zip(&*sums) {
        match value {
            Some(value) => {
                numbers += 1;
                let is_near = (value - sum.value).abs() <= 1e-3 * sum.value.abs();
                matches += usize::from(sum.terms >= 3 && *value != 0.0 && is_near);
            }
            None if is_total_word(cell) => is_named |= !sum.has_total_word,
            None => has_text |= !cells::is_missing(cell),
        }
    }
    let adds_up =
        matches == numbers && (matches > 1 || (matches == 1 && cells.len() > 1 && !has_text));
    if (is_named && matches > 0) || (is_last && numbers > 0 && ((is_named && !has_text) || adds_up))
    {
        return true;
    }
    for ((cell, value), sum) in cells.iter().zip(values).zip(sums) {
        sum.value += value.unwrap_or(0.0);
        sum.terms += u64::from(value.is_some_and(|value| value != 0.0));
        sum.has_total_word |= is_named && is_total_word(cell);
    }
    false
}
