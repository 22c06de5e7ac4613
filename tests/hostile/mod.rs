//! Components, plans and data that misbehave. Each must end in a diagnostic, within 10 s of
//! processor time and 1 GiB.

mod components;
pub mod guest;
mod plans;

use crate::support::{Output, Scratch};

const LIMITS: &str = "ulimit -t 10 && ulimit -d 1048576";

#[track_caller]
fn refused(scratch: &Scratch, line: &str, expected: &[&str]) -> String {
    let Output { status, stdout, stderr } = scratch.run_after(LIMITS, line);
    let shown = &stderr[..stderr.floor_char_boundary(3000)];
    assert_eq!(status, Some(1), "{expected:?}: recipec {line}\n{shown}");
    assert!(
        expected.iter().all(|text| stderr.contains(text)),
        "recipec {line}\nlacks one of {expected:?}:\n{shown}"
    );
    assert!(!(stdout + &stderr).contains(['\u{1b}', '\u{7}', '\u{202e}']), "{shown}");
    stderr
}
