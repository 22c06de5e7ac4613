//! One record of a file, not yet parsed.

use std::sync::Arc;

use recipec_plan::{Code, Problem, Problems, json};
use serde_json::{Map, Value};

use super::decoding::undecodable;

/// Up to this size, whatever a record parses to is small.
const SMALL_BYTES: usize = 1 << 20;
const EXCERPT_BYTES: usize = 200;

pub struct Record {
    /// Where it starts, counted from 1.
    pub line: u64,
    /// Its place among the records, counted from 1.
    pub number: u64,
    pub(crate) bytes: Vec<u8>,
    pub(super) file: Arc<str>,
    /// Why it is no record, where the reader knows that already.
    pub(super) defect: Option<Problem>,
}

/// Shows the start of a record beside its fault.
pub(crate) fn with_excerpt(mut fault: Problem, record: &[u8]) -> Problem {
    let start = String::from_utf8_lossy(&record[..record.len().min(EXCERPT_BYTES)]);
    fault.excerpt = Some(Vec::from_iter(start.lines().map(str::trim)).join(" ").into());
    fault
}

impl Record {
    pub fn parse(&self) -> Result<Map<String, Value>, Problem> {
        if let Some(defect) = &self.defect {
            return Err(defect.clone().at(self.place()));
        }
        let text =
            std::str::from_utf8(&self.bytes).map_err(|_| undecodable(&self.file, self.line))?;
        if text.len() > SMALL_BYTES {
            let mut found = Problems::default();
            json::parse(&json::without_non_finite(text), &self.place(), &mut found);
            found
                .into_iter()
                .find(|problem| problem.code == Code::TooLarge.name())
                .map_or(Ok(()), Err)?;
        }
        let parsed = serde_json::from_str(text)
            .or_else(|_| serde_json::from_str(&json::without_non_finite(text)));
        let message = match parsed {
            Ok(Value::Object(fields)) => return Ok(fields),
            Ok(_) => "the record is not a JSON object".to_owned(),
            Err(error) => {
                let error = error.to_string();
                format!(
                    "the record is not valid JSON: {}",
                    error.split(" at line").next().unwrap_or("")
                )
            }
        };
        Err(self.fault(message).hint("each record is one JSON object"))
    }

    fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    pub(crate) fn fault(&self, message: String) -> Problem {
        Problem::error(Code::BadSample, message).at(self.place())
    }

    pub(crate) fn with_excerpt(&self, fault: Problem) -> Problem {
        with_excerpt(fault, &self.bytes)
    }
}
