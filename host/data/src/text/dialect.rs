//! Tells from the start of a CSV file what divides its cells, and where its header is.

use recipec_plan::cells;

use super::TextSettings;
use super::totals::number;

/// Where two fit as well, the later one is taken.
const DELIMITERS: [u8; 4] = *b"|\t;,";
const ROWS_READ: usize = 50;
const MOST_TITLE_ROWS: usize = 10;

pub(super) struct Dialect {
    pub delimiter: u8,
    /// Whether the first line only names the delimiter, as Excel may write it.
    pub is_stated: bool,
    /// Rows of a title or comment above the header. Empty ones do not count.
    pub title_rows: usize,
}

type Cells = Vec<String>;

pub(super) fn reader(delimiter: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

fn first_rows(head: &[u8], delimiter: u8) -> Vec<Cells> {
    let records = reader(delimiter).from_reader(head).into_byte_records().map_while(Result::ok);
    let text = |cell: &[u8]| String::from_utf8_lossy(cell).trim().to_owned();
    let rows = records.map(|record| record.iter().map(text).collect());
    rows.filter(|cells: &Cells| filled(cells) > 0).take(ROWS_READ).collect()
}

fn filled(cells: &Cells) -> usize {
    cells.iter().filter(|cell| !cell.is_empty()).count()
}

/// How many rows have the commonest number of cells, and that number.
fn agreement(rows: &[Cells]) -> (usize, usize) {
    let alike = |cells: &Cells| {
        (rows.iter().filter(|other| other.len() == cells.len()).count(), cells.len())
    };
    rows.iter().map(alike).max().unwrap_or_default()
}

/// Short rows are a title only if what follows them can be a header: full, and without a number.
fn title_rows(rows: &[Cells], has_first_rules: bool) -> usize {
    let (_, usual) = agreement(rows);
    let width = rows.iter().filter(|cells| cells.len() == usual).map(filled).max().unwrap_or(0);
    let is_title = |cells: &&Cells| {
        filled(cells) < width && (2 * filled(cells) <= width || cells[0].starts_with('#'))
    };
    let count = rows.iter().take(MOST_TITLE_ROWS).take_while(is_title).count();
    let is_header = |cells: &Cells| {
        filled(cells) + 1 >= width && cells.iter().all(|cell| cells::number(cell, true).is_none())
    };
    // A fuller title shows by the numbers below its header. An unnamed first column is an index.
    let has_numbers = |rows: &[Cells]| {
        let is_number = |cells: &Cells, column: usize| {
            cells.get(column).is_some_and(|cell| number(cell).is_some())
        };
        rows.len() >= 3
            && (0..width).any(|column| rows[..3].iter().all(|cells| is_number(cells, column)))
    };
    let short = rows.iter().take(MOST_TITLE_ROWS).take_while(|cells| filled(cells) < width).count();
    match &rows[short..] {
        [header, below @ ..]
            if !has_first_rules
                && is_header(header)
                && has_numbers(below)
                && !rows[0][0].is_empty() =>
        {
            short
        }
        _ if rows.get(count).is_some_and(is_header) => count,
        _ => 0,
    }
}

impl Dialect {
    pub fn of(head: &[u8], settings: TextSettings) -> Self {
        let stated =
            head.trim_ascii_start().strip_prefix(b"sep=").and_then(|rest| rest.first().copied());
        let reading = |delimiter: u8| {
            let rows = first_rows(head, delimiter);
            let rows = &rows[rows.len().min(stated.iter().len())..];
            let title_rows = title_rows(rows, settings.has_first_rules);
            let (alike, usual) = agreement(&rows[title_rows..]);
            let header = rows.get(title_rows).map_or(0, Vec::len);
            let fit = (header > 1, if header == usual { alike } else { 0 }, header);
            (fit, Self { delimiter, is_stated: stated.is_some(), title_rows })
        };
        let known = settings.delimiter.or(stated);
        let choices = known.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let best =
            choices.iter().copied().map(reading).max_by_key(|((divides, alike, header), _)| {
                (*divides, if *divides { (*alike, *header) } else { (0, 0) })
            });
        best.map_or(Self { delimiter: b',', is_stated: false, title_rows: 0 }, |(_, dialect)| {
            dialect
        })
    }
}
