//! Signals: chiefly those that ask a run to save and stop.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use recipec_plan::{Code, Problem, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
use signal_hook::flag;

/// `EX_TEMPFAIL`: the same command resumes.
pub const INTERRUPTED: u8 = 75;

static HAS_NOTHING_TO_SAVE: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

/// Before the first step, a signal ends the run at once. A job that is submitted again on
/// `INTERRUPTED` must get that status then too.
pub fn stop_at_once() {
    for signal in stopping() {
        let condition = HAS_NOTHING_TO_SAVE.clone();
        _ = flag::register_conditional_shutdown(signal, INTERRUPTED.into(), condition);
    }
}

/// From now on, the caller answers those signals.
pub fn take_over() {
    HAS_NOTHING_TO_SAVE.store(false, Ordering::Relaxed);
}

/// With the hang-up of a terminal, unless `nohup` has turned that off.
pub fn stopping() -> Vec<c_int> {
    [SIGINT, SIGTERM, SIGUSR1].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)).collect()
}

#[allow(unsafe_code)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes a write beyond `ulimit -f` fail like any other, instead of ending the process.
pub fn survive_file_size_limit() {
    _ = flag::register(SIGXFSZ, Arc::default());
}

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
            stopping()
                .into_iter()
                .try_for_each(|signal| flag::register(signal, stop.clone()).map(drop))
        })
        .map_err(|error| Problem::error(Code::Io, format!("cannot watch for signals: {error}")))?;
    take_over();
    Ok(stop)
}
