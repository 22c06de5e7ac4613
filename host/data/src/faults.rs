//! Bad records, counted by kind.

use recipec_plan::schema::OnBadSample;
use recipec_plan::wording::grouped;
use recipec_plan::{Problem, Problems, Severity};
use serde::{Deserialize, Serialize};

const PLACES_SHOWN: usize = 3;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Faults(Vec<Kind>);

/// Faults whose messages agree up to the first colon, told by the first of them.
#[derive(Serialize, Deserialize)]
struct Kind {
    code: String,
    message: String,
    hint: String,
    count: u64,
    places: Vec<String>,
}

impl Faults {
    pub fn add(&mut self, fault: Problem) {
        let is_alike =
            |kind: &Kind| kind.message.split(':').next() == fault.message.split(':').next();
        let index = self.0.iter().position(is_alike).unwrap_or(self.0.len());
        let Problem { code, message, at, hint, .. } = fault;
        if index == self.0.len() {
            let hint = hint.unwrap_or_default();
            self.0.push(Kind { code, message, hint, count: 0, places: Vec::new() });
        }
        let kind = &mut self.0[index];
        kind.count += 1;
        kind.places.extend(at.filter(|_| kind.count <= PLACES_SHOWN as u64));
    }

    pub fn report(&self, policy: OnBadSample) -> Problems {
        let mut problems = Problems::default();
        for Kind { code, message, hint, count, places } in &self.0 {
            let records =
                format!("{} record{}", grouped(*count), if *count == 1 { "" } else { "s" });
            let (severity, outcome, remedy) = match policy {
                OnBadSample::Skip => (Severity::Warning, " left out", ""),
                OnBadSample::Error => (
                    Severity::Error,
                    "",
                    "\n`--set data.on_bad_sample=skip` leaves such records out",
                ),
            };
            let problem = Problem::new(severity, code, format!("{message} ({records}{outcome})"));
            problems.push(problem.at(places.join("\n")).hint(format!("{hint}{remedy}")));
        }
        problems
    }
}
