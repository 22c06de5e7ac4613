//! Counts one call's use against its limits.

use std::collections::HashSet;

use wasmtime::{ResourceLimiter, Result};

use crate::limits::{Exceeded, Limits};

/// Each gets limits of its own.
const MOST_PLUGIN_CALLS: u64 = 64;
/// About what the host spends, in a guest's instructions.
const FUEL_PER_CALL: u64 = 50_000;
const FUEL_PER_BYTE: u64 = 20;

pub(crate) struct Meter {
    pub limits: Limits,
    /// The sources and paths that have raised the limits.
    opened: HashSet<(String, String)>,
    /// wasmtime's own limiter is per memory, and a guest may have thousands.
    memory_bytes: u64,
    host_calls: u64,
    host_fuel: u64,
    plugin_calls: u64,
    pub log: Vec<u8>,
}

fn require(is_within: bool, exceeded: impl FnOnce() -> Exceeded) -> Result<()> {
    if is_within { Ok(()) } else { Err(exceeded().into()) }
}

impl Meter {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            opened: HashSet::new(),
            memory_bytes: 0,
            host_calls: 0,
            host_fuel: 0,
            plugin_calls: 0,
            log: Vec::new(),
        }
    }

    pub fn host_call(&mut self) -> Result<()> {
        self.host_calls += 1;
        let most = self.limits.host_calls;
        require(self.host_calls <= most, || {
            Exceeded::count(most, "host calls", "--sandbox-host-calls")
        })
    }

    /// Each file counts once, however its path is spelt.
    pub fn credit(&mut self, source: String, path: &str, bytes: u64) {
        let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
        if self.opened.insert((source, parts.join("/"))) {
            self.limits = self.limits.for_data(bytes);
        }
    }

    /// A call that reaches the disk.
    pub fn file_call(&mut self) -> Result<()> {
        self.host_call().and_then(|()| self.burn(FUEL_PER_CALL))
    }

    /// Data that the host has read for the guest, or has been handed.
    pub fn transfer(&mut self, bytes: usize) -> Result<()> {
        self.burn(bytes as u64 * FUEL_PER_BYTE)
    }

    fn burn(&mut self, fuel: u64) -> Result<()> {
        self.host_fuel = self.host_fuel.saturating_add(fuel);
        require(self.host_fuel <= self.limits.fuel, || Exceeded::fuel(&self.limits))
    }

    pub fn plugin_call(&mut self) -> Result<()> {
        self.plugin_calls += 1;
        require(self.plugin_calls <= MOST_PLUGIN_CALLS, || {
            Exceeded::fixed(format!("{MOST_PLUGIN_CALLS} plugin calls"))
        })
    }

    pub fn write_log(&mut self, bytes: impl ExactSizeIterator<Item = u8>) -> Result<()> {
        let most = self.limits.log_bytes;
        let room = most as usize - self.log.len();
        let fits = bytes.len() <= room;
        self.log.extend(bytes.take(room));
        require(fits, || Exceeded::bytes(most, "of log output", "--sandbox-log"))
    }

    fn grow(&mut self, bytes: usize) -> Result<bool> {
        self.memory_bytes = self.memory_bytes.saturating_add(bytes as u64);
        let most = self.limits.memory_bytes;
        require(self.memory_bytes <= most, || {
            Exceeded::bytes(most, "of memory", "--sandbox-memory")
        })
        .map(|()| true)
    }
}

impl ResourceLimiter for Meter {
    fn memory_growing(&mut self, now: usize, wanted: usize, _: Option<usize>) -> Result<bool> {
        self.grow(wanted.saturating_sub(now))
    }

    fn table_growing(&mut self, now: usize, wanted: usize, _: Option<usize>) -> Result<bool> {
        self.grow(wanted.saturating_sub(now).saturating_mul(size_of::<usize>()))
    }
}
