//! Compiles a component within limits. Cranelift has none of its own and cannot be interrupted, so
//! it works on threads that are left behind if it goes too far. The command then ends.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use wasmtime::component::Component;
use wasmtime::{Engine, Error, Result};

use crate::limits::{Exceeded, Limits};

const TICKS_PER_SECOND: u64 = 50;
/// Each thread holds a function's worth of memory.
const MOST_THREADS: usize = 8;

fn resident_bytes() -> Option<u64> {
    let mut system = System::new().ok()?;
    let own = sysinfo::get_current_pid().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    _ = system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.memory())
}

pub(crate) fn compile(engine: &Engine, bytes: &[u8], limits: &Limits) -> Result<Component> {
    if bytes.len() as u64 > limits.component_bytes {
        return Err(Exceeded::bytes(
            limits.component_bytes,
            "for a component",
            "--sandbox-component-size",
        )
        .into());
    }
    let (sender, receiver) = mpsc::channel();
    let engine = engine.clone();
    let bytes = bytes.to_vec();
    let mut before = None;
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads().min(MOST_THREADS));
    let pool = pool.panic_handler(drop).build()?;
    pool.spawn(move || _ = sender.send(Component::from_binary(&engine, &bytes)));
    for _ in 0..limits.compile_seconds.saturating_mul(TICKS_PER_SECOND) {
        match receiver.recv_timeout(Duration::from_millis(1000 / TICKS_PER_SECOND)) {
            Ok(compiled) => return compiled,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::msg("the compiler failed on it"));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        let Some(now) = resident_bytes() else { continue };
        if now.saturating_sub(*before.get_or_insert(now)) > limits.memory_bytes {
            return Err(Exceeded::bytes(
                limits.memory_bytes,
                "of memory to compile",
                "--sandbox-memory",
            )
            .into());
        }
    }
    Err(Exceeded::count(limits.compile_seconds, "s to compile", "--sandbox-compile-seconds").into())
}
