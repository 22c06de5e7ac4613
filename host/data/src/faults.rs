//! What reading a source found besides its data: bad records by kind, and what was passed over. It
//! is cached by content, so its places are relative to the source.

use std::collections::BTreeMap;
use std::path::Path;

use recipec_plan::schema::OnBadSample;
use recipec_plan::wording::{counted, grouped};
use recipec_plan::{Code, Problem, Problems, Severity};
use serde::{Deserialize, Serialize};

use crate::Reading;
use crate::ledger::Kind;
use recipec_store::inputs::Pinned;

const PLACES_SHOWN: usize = 3;
const PLACES_KEPT: usize = 10_000;
/// Beyond these, each would be a message of its own that nobody reads.
const MOST_KINDS: usize = 50;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Faults {
    /// Records, good or bad.
    pub found: u64,
    /// Those whose first is no error are left out without being asked.
    kinds: Vec<Kind>,
    /// For each field that was not read, the records that have it.
    unread: BTreeMap<String, u64>,
    /// What the user should know of the source, besides.
    remarks: Vec<Problem>,
}

impl Kind {
    fn reason(&self) -> &str {
        reason_of(&self.first)
    }
}

fn reason_of(fault: &Problem) -> &str {
    fault.message.split(':').next().unwrap_or_default()
}

impl Faults {
    pub fn add(&mut self, fault: Problem) {
        let is_alike = |kind: &Kind| kind.reason() == reason_of(&fault);
        let is_full = self.kinds.len() > MOST_KINDS && fault.severity == Severity::Error;
        let any_error =
            || self.kinds.iter().rposition(|kind| kind.first.severity == Severity::Error);
        let known =
            self.kinds.iter().position(is_alike).or_else(|| any_error().filter(|_| is_full));
        let index = known.unwrap_or(self.kinds.len());
        let place = fault.at.clone();
        if index == self.kinds.len() {
            self.kinds.push(Kind { first: fault, count: 0, places: Vec::new() });
        }
        let kind = &mut self.kinds[index];
        kind.count += 1;
        kind.places.extend(place.filter(|_| kind.count <= PLACES_KEPT as u64));
    }

    pub fn pass_over(&mut self, fields: impl IntoIterator<Item = String>) {
        for field in fields {
            let is_new = !self.unread.contains_key(&field);
            let field =
                if is_new && self.unread.len() >= MOST_KINDS { "others".into() } else { field };
            *self.unread.entry(field).or_default() += 1;
        }
    }

    /// Leaves out the faults that `are_meant`, if there are at most so many.
    pub fn tolerate(&mut self, are_meant: impl Fn(&str) -> bool, most: u64) {
        let meant = Vec::from_iter(self.kinds.iter_mut().filter(|kind| are_meant(kind.reason())));
        if meant.iter().map(|kind| kind.count).sum::<u64>() <= most {
            meant.into_iter().for_each(|kind| kind.first.severity = Severity::Warning);
        }
    }

    /// For a file that has got another name since.
    pub fn rename(&mut self, old: &str, new: &str) {
        let places = self.kinds.iter_mut().flat_map(|kind| &mut kind.places);
        for place in places.chain(self.remarks.iter_mut().flat_map(|remark| &mut remark.at)) {
            *place = place.replacen(old, new, 1);
        }
    }

    pub fn remark(&mut self, remark: Option<Problem>) {
        self.remarks.extend(remark);
    }

    /// Errors, or else warnings of what is left out, which the plan then records.
    pub fn report(&self, source: &Pinned, reading: &Reading) -> Problems {
        let folder = source.folder();
        let mut problems = Problems::default();
        problems.extend(
            self.remarks.iter().map(|remark| placed(remark.clone(), &folder, remark.at.as_slice())),
        );
        let mut ledger = reading.accounts.ledger();
        ledger.found += self.found;
        for (field, count) in &self.unread {
            *ledger.unread.entry(field.clone()).or_default() += count;
        }
        if !self.unread.is_empty() {
            let fields =
                self.unread.iter().map(|(field, count)| format!("{field} ({})", grouped(*count)));
            let message = format!(
                "not read, with the number of records: {}",
                Vec::from_iter(fields).join(", ")
            );
            problems.push(Problem::note(Code::NoEffect, message).at(source.path().display()));
        }
        for kind in &self.kinds {
            let Kind { first, count, places } = kind;
            ledger.leave_out(kind.reason(), *count);
            let mut problem = placed(first.clone(), &folder, places);
            let records = counted(*count, "record");
            if first.severity == Severity::Note {
                problem.message += &format!(" ({records} left out)");
                problems.push(problem);
            } else if first.severity == Severity::Warning
                || reading.data.on_bad_sample == OnBadSample::Skip
            {
                problem.message += &format!(" ({records} left out)");
                problems.push(problem.into_warning());
                let mut skipped = reading.accounts.skipped.lock();
                skipped.iter_mut().for_each(|all| all.push((source.digest(), kind.clone())));
            } else {
                problem.message += &format!(" ({records})");
                let hint = problem.hint.take().unwrap_or_default();
                problems.push(
                    problem
                        .hint(hint + "\n`--set data.on_bad_sample=skip` leaves such records out"),
                );
            }
        }
        problems
    }
}

fn placed(problem: Problem, folder: &Path, places: &[String]) -> Problem {
    let shown =
        places.iter().take(PLACES_SHOWN).map(|place| folder.join(place).display().to_string());
    problem.at(Vec::from_iter(shown).join("\n"))
}

/// For a record that holds nothing to learn, and is left out without being asked.
pub(crate) fn as_note(mut fault: Problem) -> Problem {
    fault.severity = Severity::Note;
    fault
}
