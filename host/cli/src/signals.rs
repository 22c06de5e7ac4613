//! The signals that ask a run to save and stop.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use recipec_plan::{Code, Problem, Result};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag;

pub const STOPPING: [c_int; 3] = [SIGINT, SIGTERM, SIGUSR1];
/// `EX_TEMPFAIL`: the same command resumes.
pub const INTERRUPTED: u8 = 75;

/// The first signal asks for a checkpoint. A second Ctrl-C does not wait for it.
pub fn watch_alone() -> Result<Arc<AtomicBool>> {
    watch(|stop| {
        flag::register_conditional_shutdown(SIGINT, INTERRUPTED.into(), stop.clone()).map(drop)
    })
}

/// A rank may get one Ctrl-C twice, from the terminal and from its launcher, so it always saves.
pub fn watch_as_rank() -> Result<Arc<AtomicBool>> {
    watch(|_| Ok(()))
}

fn watch(first: impl FnOnce(&Arc<AtomicBool>) -> std::io::Result<()>) -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    first(&stop)
        .and_then(|()| {
            STOPPING
                .into_iter()
                .try_for_each(|signal| flag::register(signal, stop.clone()).map(drop))
        })
        .map_err(|error| Problem::error(Code::Io, format!("cannot watch for signals: {error}")))?;
    Ok(stop)
}
