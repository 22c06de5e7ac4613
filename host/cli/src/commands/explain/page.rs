//! An explanation, as sections of text and as one JSON object.

use recipec_plan::Result;
use serde_json::{Map, Value};

use crate::console::Console;

#[derive(Default)]
pub(super) struct Page {
    lines: Vec<String>,
    fields: Map<String, Value>,
}

impl Page {
    pub fn heading(&mut self, text: impl Into<String>) {
        self.lines.extend((!self.lines.is_empty()).then(String::new));
        self.lines.push(text.into());
    }

    pub fn text(&mut self, text: impl AsRef<str>) {
        self.lines
            .extend(text.as_ref().lines().map(|line| format!("  {line}").trim_end().to_owned()));
    }

    /// The first column is aligned to the left, and the others to the right.
    pub fn table(&mut self, rows: &[Vec<String>]) {
        let width = |column: usize| {
            rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max()
        };
        for row in rows {
            let cell = |(column, text): (usize, &String)| match width(column).unwrap_or(0) {
                width if column == 0 => format!("{text:<width$}"),
                width => format!("{text:>width$}"),
            };
            self.text(Vec::from_iter(row.iter().enumerate().map(cell)).join("   "));
        }
    }

    pub fn field(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.to_owned(), value.into());
    }

    pub fn show(self, console: &Console) -> Result<()> {
        console.report_result(&self.lines.join("\n"), &self.fields.into())
    }
}
