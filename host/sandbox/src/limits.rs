//! What a guest may use.

use std::fmt;

use recipec_plan::wording::{byte_size, grouped};
use recipec_plan::{Code, Problem};

/// All but the last two hold for each call of a guest.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Roughly the number of WebAssembly instructions. The host's work for a guest burns it too.
    pub fuel: u64,
    /// Of the guest's own work. It backs up the fuel, which counts slow instructions as quick ones.
    pub seconds: u64,
    /// All memories and tables together. Compiling a component may take as much.
    pub memory_bytes: u64,
    /// Data passed to the host in one reply or call.
    pub reply_bytes: u64,
    pub host_calls: u64,
    pub log_bytes: u64,
    pub component_bytes: u64,
    pub compile_seconds: u64,
}

impl Limits {
    /// Room for a Python interpreter, and an end to an idle loop within seconds.
    pub const USUAL: Self = Self {
        fuel: 4_000_000_000,
        seconds: 60,
        memory_bytes: 768 << 20,
        reply_bytes: 64 << 20,
        host_calls: 100_000,
        log_bytes: 64 << 10,
        component_bytes: 64 << 20,
        compile_seconds: 300,
    };

    /// For a guest that has opened so many bytes of data, and may fit itself to them. A compressed
    /// file holds ten times its size.
    pub(crate) fn for_data(self, bytes: u64) -> Self {
        Self {
            fuel: self.fuel.saturating_add(bytes.saturating_mul(5000)),
            seconds: self.seconds.saturating_add(bytes / 100_000),
            host_calls: self.host_calls.saturating_add(bytes / 1000),
            ..self
        }
    }
}

/// The trap for a guest that went past a limit.
#[derive(Clone, Debug)]
pub(crate) struct Exceeded {
    limit: String,
    flag: Option<&'static str>,
}

impl Exceeded {
    /// A limit that no flag raises.
    pub fn fixed(limit: String) -> Self {
        Self { limit, flag: None }
    }

    pub fn count(limit: u64, what: &str, flag: &'static str) -> Self {
        Self { limit: format!("{} {what}", grouped(limit)), flag: Some(flag) }
    }

    pub fn bytes(limit: u64, what: &str, flag: &'static str) -> Self {
        Self { limit: format!("{} {what}", byte_size(limit as f64)), flag: Some(flag) }
    }

    pub fn fuel(limits: &Limits) -> Self {
        Self::count(limits.fuel, "units of fuel", "--sandbox-fuel")
    }

    pub fn by(&self, guest: &str) -> Problem {
        let hint = match self.flag {
            Some(flag) => format!("if you expect it to need more, raise `{flag}`"),
            None => "this is a fault in that component; report it to its author".to_owned(),
        };
        Problem::error(Code::GuestLimit, format!("`{guest}` went past its limit of {self}"))
            .hint(hint)
    }
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.limit)
    }
}

impl std::error::Error for Exceeded {}
