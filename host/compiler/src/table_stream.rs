//! The rows of several tables under one header.

use std::collections::{HashMap, VecDeque};

use recipec_data::text::{TableRows, TextInput, TextSettings};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Result};

pub(crate) struct TableStream {
    settings: TextSettings,
    /// Until it has been given.
    header: Option<Vec<String>>,
    places: HashMap<String, usize>,
    waiting: VecDeque<TextInput<'static>>,
    /// With the place of each of its columns.
    current: Option<(TableRows<'static>, Vec<usize>)>,
}

impl TableStream {
    /// JSON records may omit columns, and other tables may not.
    pub fn open(files: Vec<TextInput<'static>>, settings: TextSettings) -> Result<Self> {
        let mut header = Vec::new();
        let mut places = HashMap::new();
        let mut narrowest = None;
        for file in &files {
            let rows = TableRows::open(file, settings, |_| {})?;
            for name in rows.header() {
                if !places.contains_key(name) {
                    places.insert(name.clone(), header.len());
                    header.push(name.clone());
                }
            }
            let is_narrower = |(_, own): &(_, Vec<_>)| rows.header().len() < own.len();
            if !rows.is_sparse && narrowest.as_ref().is_none_or(is_narrower) {
                narrowest = Some((file, rows.header().to_vec()));
            }
        }
        if let Some((file, own)) = narrowest.filter(|(_, own)| own.len() < header.len()) {
            let lacking = listed(header.iter().filter(|name| !own.contains(name)));
            let message = format!("this table lacks columns that another has: {lacking}");
            let problem = Problem::error(Code::Conflict, message).at(file.path.display());
            return Err(problem.hint("give all tables the same header").into());
        }
        Ok(Self { settings, header: Some(header), places, waiting: files.into(), current: None })
    }

    /// First the header. Rows of another length than their file's are left out.
    pub fn next(&mut self) -> Result<Option<Vec<String>>> {
        while self.header.is_none() {
            if let Some((rows, places)) = &mut self.current
                && let Some(row) = rows.next_row()?
            {
                if row.cells.len() != places.len() {
                    continue;
                }
                let mut cells = vec![String::new(); self.places.len()];
                places.iter().zip(row.cells).for_each(|(&place, cell)| cells[place] = cell);
                return Ok(Some(cells));
            }
            let Some(file) = self.waiting.pop_front() else { return Ok(None) };
            let rows = TableRows::open(&file, self.settings, |_| {})?;
            let places = rows.header().iter().filter_map(|name| self.places.get(name));
            let places = places.copied().collect();
            self.current = Some((rows, places));
        }
        Ok(self.header.take())
    }
}
