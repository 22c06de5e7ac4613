//! Collects the values of a column of text, and tells categories from identifiers.

use std::collections::BTreeSet;

use recipec_sdk::cells::{self, Signed};
use recipec_sdk::schema::{Coding, Column};
use recipec_sdk::{Code, PluginContext, Problem, Result};

use crate::coding::{Choice, advice, unfit};
use crate::formats;
use crate::summary::Summary;

const MOST_VALUES: usize = 20_000;
const MOST_BYTES: usize = 1 << 20;
/// Fewer cells may all differ by chance.
const FEWEST_IDENTIFIERS: usize = 10;
const VALUES_TRIED: usize = 200;

#[derive(Default)]
pub struct Values {
    /// Every cell that occurs, unless there are too many.
    all: BTreeSet<String>,
    bytes: usize,
    /// The cells that were looked at, and the different ones among them, without gaps.
    filled: usize,
    different: usize,
}

fn is_number_or_time(cell: &str) -> bool {
    [false, true]
        .into_iter()
        .any(|comma| cells::number(&Signed::of(cell).bare(comma), comma).is_some())
        || !formats::candidates(cell).is_empty()
}

impl Values {
    fn are_too_many(&self) -> bool {
        self.all.len() > MOST_VALUES || self.bytes > MOST_BYTES
    }

    pub fn add(&mut self, cell: &str) {
        if self.are_too_many() {
            return;
        }
        let is_filled = usize::from(!cells::is_missing(cell));
        self.filled += is_filled;
        if !self.all.contains(cell) {
            self.all.insert(cell.to_owned());
            self.bytes += cell.len();
            self.different += is_filled;
        }
    }

    fn are_nearly_all_numbers_or_times(&self) -> bool {
        let tried = self.all.iter().step_by(self.all.len().div_ceil(VALUES_TRIED).max(1));
        let tried = Vec::from_iter(
            tried.filter(|cell| !cells::is_missing(cell)).map(|cell| is_number_or_time(cell)),
        );
        tried.len() > 10 && 10 * tried.iter().filter(|&&is_one| is_one).count() > 9 * tried.len()
    }

    /// Nothing for an identifier.
    pub fn fit(
        self,
        name: &str,
        summary: &Summary,
        choice: &Choice,
        context: &mut PluginContext,
    ) -> Result<Option<Column>> {
        let [with_point, _] = &summary.readings;
        let is_guessed = choice.kind.is_none();
        // Of a column of dates, the first cell is no number, and a later one no date.
        let odd = [&with_point.text, &summary.timeless]
            .into_iter()
            .flatten()
            .min_by_key(|cell| is_number_or_time(cell));
        let is_codes = summary.has_codes && with_point.range.is_some();
        if let Some(odd) =
            odd.filter(|_| is_guessed && !is_codes && self.are_nearly_all_numbers_or_times())
        {
            let fault =
                format!("holds numbers or times that are not all written alike, such as `{odd}`");
            return Err(unfit(Code::WrongType, name, &fault, r#""type": "category""#));
        }
        if is_guessed && self.filled >= FEWEST_IDENTIFIERS && 10 * self.different > 9 * self.filled
        {
            let message = format!(
                "the column `{name}` is an identifier, with nearly all values different, so it is left out"
            );
            let hint =
                format!("to learn and store its values, {}", advice(name, r#""type": "category""#));
            context.report(Problem::note(Code::NoEffect, message).at("columns").hint(hint));
            return Ok(None);
        }
        if self.are_too_many() {
            let such = with_point
                .text
                .as_ref()
                .map(|text| format!(", such as `{text}`"))
                .unwrap_or_default();
            let fault = format!("has over {MOST_VALUES} values or 1 MiB of text{such}");
            return Err(unfit(Code::UnsupportedInput, name, &fault, r#""type": "skip""#));
        }
        Ok(Some(Column::new(name, Coding::Category { values: self.all.into_iter().collect() })))
    }
}
