//! Runs recipe and plugin components under limits. No other crate knows wasmtime.
//!
//! A guest has no clock, randomness, files or network. All that it can reach is its [`Host`].

mod bindings;
mod compile_cache;
mod guest;
mod limits;
mod pack;

use std::path::Path;

use recipec_plan::{Code, Problem, Problems, Result};
use wasmtime::component::Component;
use wasmtime::{Config, Engine};

pub use guest::Guest;
pub use limits::{Limits, MAX_COMPONENT_BYTES};
pub use pack::pack;

/// What a guest may ask for. Sources are named by the ids in its request.
pub trait Host: Send + Sync {
    fn entries(&self, source: &str, path: &str) -> Result<Vec<String>>;
    fn open(&self, source: &str, path: &str) -> Result<Box<dyn GuestFile>>;
    fn open_records(
        &self,
        source: &str,
        path: &str,
        options: &str,
    ) -> Result<Box<dyn GuestRecords>>;
    fn describe(&self, plugin: &str, request: &str) -> Reply;
}

pub trait GuestFile: Send {
    fn size(&self) -> u64;
    fn read(&mut self, offset: u64, len: u32) -> Result<Vec<u8>>;
}

pub trait GuestRecords: Send {
    /// A JSON array of up to `limit` records, or `None` after the last.
    fn next(&mut self, limit: u32) -> Result<Option<String>>;
}

/// A guest's answer: JSON, problems, or both.
#[derive(Debug, Default)]
pub struct Reply {
    pub value: Option<String>,
    pub problems: Problems,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Recipe,
    Plugin,
}

#[derive(Clone)]
pub struct Sandbox {
    engine: Engine,
}

impl Sandbox {
    /// Compiled components are kept in a private folder under `cache`.
    pub fn new(cache: &Path, problems: &mut Problems) -> Result<Self> {
        let mut config = Config::new();
        config
            .consume_fuel(true)
            .cranelift_nan_canonicalization(true)
            .relaxed_simd_deterministic(true)
            .cache(compile_cache::open(cache).map_err(|problem| problems.push(problem)).ok());
        let engine = Engine::new(&config).map_err(|error| {
            Problem::error(Code::Internal, format!("cannot start the sandbox: {error:#}"))
        })?;
        Ok(Self { engine })
    }

    /// Compiles a component. `name` is what messages call it.
    pub fn load(&self, name: &str, bytes: &[u8], role: Role) -> Result<Guest> {
        let refuse = |message: String, hint: &str| {
            Problems::from(Problem::error(Code::NotAComponent, message).at(name).hint(hint))
        };
        let remake = "`recipec recipes` lists the built-in recipes";
        match bytes {
            [0, b'a', b's', b'm', _, _, 1, 0, ..] => {}
            [0, b'a', b's', b'm', _, _, 0, 0, ..] => {
                let message = "this is a core WebAssembly module, not a component";
                return Err(refuse(message.into(), "turn it into one with `recipec pack`"));
            }
            _ => return Err(refuse("this file is not a WebAssembly component".into(), remake)),
        }
        let component = Component::from_binary(&self.engine, bytes).map_err(|error| {
            refuse(format!("the component is damaged: {error:#}"), "copy or build it again")
        })?;
        Guest::link(name, &component, role).map_err(|error| {
            let world = if role == Role::Recipe { "recipe" } else { "plugin" };
            let hint =
                format!("build it for the `{world}` world of recipec:abi, with no other import");
            refuse(format!("this component is not a {world}: {error:#}"), &hint)
        })
    }
}
