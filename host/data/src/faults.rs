//! Bad records, counted by kind. They are cached by content, so their places are relative to their
//! source.

use std::path::Path;

use recipec_plan::schema::OnBadSample;
use recipec_plan::wording::counted;
use recipec_plan::{Problem, Problems};
use serde::{Deserialize, Serialize};

use crate::Reading;
use crate::inputs::Pinned;

const PLACES_SHOWN: usize = 3;
const PLACES_KEPT: usize = 10_000;
/// Beyond these, each would be a message of its own that nobody reads.
const MOST_KINDS: usize = 50;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Faults {
    kinds: Vec<Kind>,
    /// What the user should know of the source, besides.
    remarks: Vec<Problem>,
}

/// Faults whose messages agree up to the first colon, told by the first of them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Kind {
    pub first: Problem,
    pub count: u64,
    pub places: Vec<String>,
}

impl Faults {
    pub fn add(&mut self, fault: Problem) {
        let is_alike =
            |kind: &Kind| kind.first.message.split(':').next() == fault.message.split(':').next();
        let index =
            self.kinds.iter().position(is_alike).unwrap_or(self.kinds.len().min(MOST_KINDS));
        let place = fault.at.clone();
        if index == self.kinds.len() {
            self.kinds.push(Kind { first: fault, count: 0, places: Vec::new() });
        }
        let kind = &mut self.kinds[index];
        kind.count += 1;
        kind.places.extend(place.filter(|_| kind.count <= PLACES_KEPT as u64));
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
        for kind in &self.kinds {
            let Kind { first, count, places } = kind;
            let mut problem = placed(first.clone(), &folder, places);
            let records = counted(*count, "record");
            if reading.data.on_bad_sample == OnBadSample::Skip {
                problem.message += &format!(" ({records} left out)");
                problems.push(problem.into_warning());
                reading
                    .skipped
                    .lock()
                    .iter_mut()
                    .for_each(|all| all.push((source.digest(), kind.clone())));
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
