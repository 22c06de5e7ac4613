//! `generate --rows`.

use recipec_plan::{Result, cells};
use recipec_train::{Generator, Sampling};

use crate::console::Console;

/// As CSV, or with `--json` as an object for each row.
pub(super) fn write_rows(
    generator: &Generator,
    count: u64,
    sampling: &Sampling,
    console: &Console,
) -> Result<()> {
    let mut header = None;
    generator.rows(count, sampling, |cells| {
        let is_header = header.is_none();
        let names = header.get_or_insert_with(|| cells.to_vec());
        if is_header && console.json {
            return Ok(());
        }
        let line = Vec::from_iter(cells.iter().map(|cell| csv_cell(cell))).join(",");
        let object = names.iter().cloned().zip(cells.iter().cloned()).collect();
        // A line without any text would be taken for no row.
        console.result(if line.is_empty() { "\"\"" } else { &line }, &object)
    })
}

/// An apostrophe keeps a spreadsheet from running text as a formula.
fn csv_cell(cell: &str) -> String {
    let is_amount = |comma| cells::number(&cells::Signed::of(cell).bare(comma), comma).is_some();
    let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r'])
        && cell != "-"
        && ![false, true].into_iter().any(is_amount);
    let text = format!("{}{cell}", if is_formula { "'" } else { "" });
    if text.contains([',', ';', '"', '\t', '\n', '\r']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}
