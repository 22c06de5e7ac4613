//! Bounds the memory and time of the programs that a plan holds: templates and tokenizers.
//!
//! Their libraries cannot be interrupted, and a few lines of either can double a text forty times.
//! So one that goes too far ends the process, with a diagnostic.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use recipec_plan::{Code, Problem};

const UNBOUNDED: isize = isize::MAX / 2;
const USUAL_BYTES: usize = 256 << 20;
/// A tokenizer keeps offsets and strings for every token.
const BYTES_PER_INPUT_BYTE: usize = 1000;
/// Counted, not timed, so that a suspended process is not blamed.
const TICK: Duration = Duration::from_millis(100);
const TEMPLATE_TICKS: u32 = 50;

#[derive(Clone, Copy)]
pub(crate) enum Program {
    Template,
    Tokenizer,
}

thread_local! {
    static ROOM: Cell<(isize, Program)> = const { Cell::new((UNBOUNDED, Program::Template)) };
}

type Ending = Box<dyn Fn(Problem) + Send + Sync>;
static ENDING: OnceLock<Ending> = OnceLock::new();

/// Turns the bounds on. `end` must end the process, and the allocator must call [`charge`].
pub fn enforce(end: impl Fn(Problem) + Send + Sync + 'static) {
    _ = ENDING.set(Box::new(end));
}

/// Counts bytes that this thread is about to allocate, or if negative has freed.
#[inline]
pub fn charge(bytes: isize) {
    let (room, program) = ROOM.get();
    ROOM.set((room.saturating_sub(bytes), program));
    if room < bytes {
        ROOM.set((UNBOUNDED, program));
        overrun(program, "memory");
    }
}

#[cold]
fn overrun(program: Program, what: &str) {
    let (name, at, hint) = match program {
        Program::Template => {
            ("chat template", "data.reader.template", "choose another with `--set template=v1`")
        }
        Program::Tokenizer => ("tokenizer", "tokenizers", "check its normalizer, or bind another"),
    };
    let message = format!("the {name} takes far more {what} than any real one");
    ENDING.get().inspect(|end| end(Problem::error(Code::TooLarge, message).at(at).hint(hint)));
}

/// For each thread that is in a template, the ticks since it went in.
fn renderings() -> MutexGuard<'static, HashMap<ThreadId, u32>> {
    static RENDERINGS: LazyLock<Mutex<HashMap<ThreadId, u32>>> = LazyLock::new(|| {
        thread::spawn(watch);
        Mutex::default()
    });
    RENDERINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch() {
    loop {
        thread::sleep(TICK);
        let mut renderings = renderings();
        renderings.values_mut().for_each(|ticks| *ticks += 1);
        if renderings.values().any(|&ticks| ticks > TEMPLATE_TICKS) {
            overrun(Program::Template, "time");
        }
    }
}

/// Holds this thread to the bounds for an input of so many bytes, while it lives.
pub(crate) struct Confinement(Program);

impl Confinement {
    pub fn of(program: Program, input_bytes: usize) -> Self {
        if let Program::Template = program {
            renderings().insert(thread::current().id(), 0);
        }
        ROOM.set(((USUAL_BYTES + BYTES_PER_INPUT_BYTE * input_bytes) as isize, program));
        Self(program)
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        ROOM.set((UNBOUNDED, self.0));
        if let Program::Template = self.0 {
            renderings().remove(&thread::current().id());
        }
    }
}
