//! Runs recipe and plugin components under limits. No other crate knows wasmtime.
//!
//! A guest has no clock, randomness, files or network. All that it can reach is its [`Host`].
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod bindings;
mod compile;
mod compile_cache;
mod guest;
mod limits;
mod meter;
mod pack;
mod wasi;

use std::path::Path;
use std::time::Duration;

use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result};
use wasmtime::component::Component;
use wasmtime::{Config, Engine};

pub use compile_cache::compiled_components;
pub use guest::{Guest, failure};
pub use limits::Limits;
pub use pack::{is_component, pack};

use crate::limits::Exceeded;

const TICKS_PER_SECOND: u64 = 10;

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
    /// The bytes on disk that `open_records` would read.
    fn size_of_records(&self, source: &str, path: &str) -> u64 {
        self.open(source, path).map_or(0, |file| file.size())
    }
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
    pub limits: Limits,
}

impl Sandbox {
    /// Compiled components are kept in a private folder under `cache`.
    pub fn new(cache: &Path, limits: Limits, problems: &mut Problems) -> Result<Self> {
        let mut config = Config::new();
        config
            .consume_fuel(true)
            .epoch_interruption(true)
            .cranelift_nan_canonicalization(true)
            .relaxed_simd_deterministic(true)
            // Its images are files, which `ulimit -f` would refuse.
            .memory_init_cow(false)
            .cache(compile_cache::open(cache).map_err(|problem| problems.push(problem)).ok());
        let engine = Engine::new(&config).map_err(|error| {
            Problem::error(Code::Internal, format!("cannot start the sandbox: {error:#}"))
        })?;
        let weak = engine.weak();
        std::thread::spawn(move || {
            while weak.upgrade().map(|engine| engine.increment_epoch()).is_some() {
                std::thread::sleep(Duration::from_millis(1000 / TICKS_PER_SECOND));
            }
        });
        Ok(Self { engine, limits })
    }

    /// Compiles a component. `name` is what messages call it.
    pub fn load(&self, name: &str, bytes: &[u8], role: Role) -> Result<Guest> {
        link(name, &self.compile(name, bytes)?, role)
    }

    /// In the role that its exports show.
    pub fn load_either(&self, name: &str, bytes: &[u8]) -> Result<Guest> {
        let component = self.compile(name, bytes)?;
        link(name, &component, Role::Plugin).or_else(|_| link(name, &component, Role::Recipe))
    }

    fn compile(&self, name: &str, bytes: &[u8]) -> Result<Component> {
        let refuse = |message, hint| not_a_component(name, message, hint);
        let remake = "`recipec recipes` lists the built-in recipes";
        match bytes {
            [0, b'a', b's', b'm', _, _, 1, 0, ..] => {}
            [0, b'a', b's', b'm', _, _, 0, 0, ..] => {
                let message = "this is a core WebAssembly module, not a component";
                return Err(refuse(message.into(), "turn it into one with `recipec pack`"));
            }
            _ => return Err(refuse("this file is not a WebAssembly component".into(), remake)),
        }
        let component =
            compile::compile(&self.engine, bytes, &self.limits).map_err(|error| match error
                .downcast_ref::<Exceeded>()
            {
                Some(exceeded) => exceeded.by(name).into(),
                None => {
                    refuse(format!("the component is damaged: {error:#}"), "copy or build it again")
                }
            })?;
        let shape = component.component_type();
        let imports = shape.imports(&self.engine).map(|(import, _)| import);
        let forbidden: Vec<_> = imports
            .filter(|import| {
                !import.starts_with("recipec:abi/") && wasi::interface_of(import).is_none()
            })
            .collect();
        if !forbidden.is_empty() {
            let message =
                format!("`{name}` imports {}, which the sandbox does not offer", listed(forbidden));
            let hint = "a component may import only recipec:abi, and WASI 0.2's command-line world";
            return Err(Problem::error(Code::AccessDenied, message).hint(hint).into());
        }
        Ok(component)
    }
}

fn not_a_component(name: &str, message: String, hint: &str) -> Problems {
    Problem::error(Code::NotAComponent, message).at(name).hint(hint).into()
}

fn link(name: &str, component: &Component, role: Role) -> Result<Guest> {
    Guest::link(name, component, role).map_err(|error| {
        let world = if role == Role::Recipe { "recipe" } else { "plugin" };
        let hint = format!("build it for the `{world}` world of recipec:abi");
        not_a_component(name, format!("this component is not a {world}: {error:#}"), &hint)
    })
}
