//! Diagnostics, and the error type that carries several of them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::wording::printable;

pub type Result<T, E = Problems> = std::result::Result<T, E>;

const MOST_PROBLEMS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

/// One diagnostic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Problem {
    pub severity: Severity,
    /// A stable name for the kind of problem, such as `unknown-key`.
    pub code: String,
    /// What is wrong, with the values involved.
    pub message: String,
    /// The plan field, or the file and line.
    pub at: Option<String>,
    /// How to fix it.
    pub hint: Option<String>,
    /// The start of the record at `at`, which only the host's readers give.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<Box<str>>,
}

impl Problem {
    pub fn new(severity: Severity, code: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            severity,
            code: code.into(),
            message: message.into(),
            at: None,
            hint: None,
            excerpt: None,
        }
    }

    pub fn error(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(Severity::Error, code, message)
    }

    pub fn warning(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(Severity::Warning, code, message)
    }

    pub fn note(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(Severity::Note, code, message)
    }

    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.at = Some(place.to_string()).filter(|place| !place.is_empty());
        self
    }

    /// The same problem, as one that does not fail the command.
    pub fn into_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }
}

/// Safe for a terminal: any part may come from a guest or a data set.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Note => "note",
        };
        let indented = |text: &str| printable(text).replace('\n', "\n        ");
        write!(f, "{severity}[{}]: {}", indented(&self.code), indented(&self.message))?;
        if let Some(place) = &self.at {
            write!(f, "\n    at: {}", indented(place))?;
        }
        if let Some(hint) = &self.hint {
            write!(f, "\n  hint: {}", indented(hint))?;
        }
        Ok(())
    }
}

/// Diagnostics in the order found. As an error value, it holds at least one error.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Problems(Vec<Problem>);

impl Problems {
    /// Adds a problem, unless two checks found the very same one.
    pub fn push(&mut self, problem: Problem) {
        let is_surplus = self.0.len() >= MOST_PROBLEMS
            && (problem.severity != Severity::Error || self.has_errors());
        if !is_surplus && !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    /// Whether looking for more would tell nobody anything.
    pub(crate) fn is_full(&self) -> bool {
        self.0.len() >= MOST_PROBLEMS && self.has_errors()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Problem> {
        self.0.iter()
    }

    pub fn has_errors(&self) -> bool {
        self.iter().any(|problem| problem.severity == Severity::Error)
    }

    /// Keeps the problems of a failed step, so that the checks after it still run.
    pub fn recover<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|problems| self.extend(problems)).ok()
    }

    /// The value, unless it is missing or an error was found: then every problem so far.
    pub fn require<T>(&mut self, value: Option<T>) -> Result<T> {
        value.filter(|_| !self.has_errors()).ok_or_else(|| std::mem::take(self))
    }

    /// Fails with every problem so far if one of them is an error.
    pub fn stop_on_error(&mut self) -> Result<()> {
        self.require(Some(()))
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl Extend<Problem> for Problems {
    fn extend<I: IntoIterator<Item = Problem>>(&mut self, problems: I) {
        problems.into_iter().for_each(|problem| self.push(problem));
    }
}

impl IntoIterator for Problems {
    type Item = Problem;
    type IntoIter = std::vec::IntoIter<Problem>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|problem| writeln!(f, "{problem}"))
    }
}

impl std::error::Error for Problems {}
