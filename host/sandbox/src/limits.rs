//! What one call of a guest may use.

use std::fmt;

use wasmtime::ResourceLimiter;

pub const MAX_COMPONENT_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Roughly the number of WebAssembly instructions.
    pub fuel: u64,
    /// All memories and tables together.
    pub memory_bytes: usize,
    /// Data passed to the host in one reply or call.
    pub reply_bytes: usize,
    /// Calls to the host, which fuel does not count.
    pub host_calls: u64,
    /// Calls to plugins, each of which gets limits of its own.
    pub plugin_calls: u64,
}

impl Default for Limits {
    /// Room for a tokenizer of 256,000 tokens.
    fn default() -> Self {
        Self {
            fuel: 10_000_000_000,
            memory_bytes: 768 << 20,
            reply_bytes: 64 << 20,
            host_calls: 100_000,
            plugin_calls: 64,
        }
    }
}

/// The trap for a guest that went past a limit, which it names.
#[derive(Debug)]
pub(crate) struct Exceeded(pub String);

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Exceeded {}

/// Counts a guest's use against its limits. wasmtime's own limiter is per memory, and a guest
/// may have thousands.
pub(crate) struct Meter {
    limits: Limits,
    memory_bytes: usize,
    host_calls: u64,
    plugin_calls: u64,
}

impl Meter {
    pub fn new(limits: Limits) -> Self {
        Self { limits, memory_bytes: 0, host_calls: 0, plugin_calls: 0 }
    }

    pub fn host_call(&mut self) -> wasmtime::Result<()> {
        count(&mut self.host_calls, self.limits.host_calls, "host calls")
    }

    pub fn plugin_call(&mut self) -> wasmtime::Result<()> {
        count(&mut self.plugin_calls, self.limits.plugin_calls, "plugin calls")
    }

    fn grow(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        self.memory_bytes = self.memory_bytes.saturating_add(bytes);
        if self.memory_bytes > self.limits.memory_bytes {
            return Err(
                Exceeded(format!("{} MiB of memory", self.limits.memory_bytes >> 20)).into()
            );
        }
        Ok(true)
    }
}

fn count(used: &mut u64, limit: u64, what: &str) -> wasmtime::Result<()> {
    *used += 1;
    if *used > limit { Err(Exceeded(format!("{limit} {what}")).into()) } else { Ok(()) }
}

impl ResourceLimiter for Meter {
    fn memory_growing(
        &mut self,
        now: usize,
        wanted: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(wanted.saturating_sub(now))
    }

    fn table_growing(
        &mut self,
        now: usize,
        wanted: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(wanted.saturating_sub(now).saturating_mul(size_of::<usize>()))
    }
}
