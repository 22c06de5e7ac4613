//! A compiled component, and calls into it. Each call gets a fresh instance.

use std::sync::Arc;

use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem, Result};
use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{Store, Trap};

use crate::bindings::plugin::{Plugin, PluginPre};
use crate::bindings::recipe::{Recipe, RecipePre};
use crate::bindings::{State, lift};
use crate::limits::Exceeded;
use crate::{Host, Limits, Reply, Role};

pub struct Guest {
    name: String,
    linked: Linked,
}

enum Linked {
    Recipe(RecipePre<State>),
    Plugin(PluginPre<State>),
}

impl Guest {
    /// Fails if the component imports anything beyond its world, or lacks its exports.
    pub(crate) fn link(name: &str, component: &Component, role: Role) -> wasmtime::Result<Self> {
        let mut linker = Linker::new(component.engine());
        let linked = match role {
            Role::Recipe => {
                Recipe::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
                Linked::Recipe(RecipePre::new(linker.instantiate_pre(component)?)?)
            }
            Role::Plugin => {
                Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
                Linked::Plugin(PluginPre::new(linker.instantiate_pre(component)?)?)
            }
        };
        Ok(Self { name: name.to_owned(), linked })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn manifest(&self, host: Arc<dyn Host>, limits: Limits) -> Result<String> {
        self.with_store(host, limits, |store| match &self.linked {
            Linked::Recipe(pre) => {
                pre.instantiate(&mut *store)?.recipec_abi_builder().call_manifest(store)
            }
            Linked::Plugin(pre) => {
                pre.instantiate(&mut *store)?.recipec_abi_describer().call_manifest(store)
            }
        })
    }

    /// Calls a recipe's `build` or a plugin's `describe`. A reply without a value has an error.
    pub fn call(&self, request: String, host: Arc<dyn Host>, limits: Limits) -> Reply {
        let outcome = self.with_store(host, limits, |store| {
            lift(match &self.linked {
                Linked::Recipe(pre) => pre
                    .instantiate(&mut *store)?
                    .recipec_abi_builder()
                    .call_build(store, &request)?,
                Linked::Plugin(pre) => pre
                    .instantiate(&mut *store)?
                    .recipec_abi_describer()
                    .call_describe(store, &request)?,
            })
        });
        let mut reply = outcome.unwrap_or_else(|problems| Reply { value: None, problems });
        if reply.value.is_none() && !reply.problems.has_errors() {
            reply.problems.push(self.failure("it returned neither a value nor an error"));
        }
        reply
    }

    /// The error for a guest that broke the interface.
    pub fn failure(&self, cause: impl std::fmt::Display) -> Problem {
        Problem::error(Code::GuestFailed, format!("`{}` failed: {cause}", self.name))
            .hint("this is a fault in that component; report it to its author")
    }

    fn with_store<T>(
        &self,
        host: Arc<dyn Host>,
        limits: Limits,
        call: impl FnOnce(&mut Store<State>) -> wasmtime::Result<T>,
    ) -> Result<T> {
        let engine = match &self.linked {
            Linked::Recipe(pre) => pre.engine(),
            Linked::Plugin(pre) => pre.engine(),
        };
        let mut store = Store::new(engine, State::new(host, limits));
        store.limiter(|state| &mut state.meter);
        store.set_hostcall_fuel(limits.reply_bytes);
        let outcome = store.set_fuel(limits.fuel).and_then(|()| call(&mut store));
        outcome.map_err(|error| self.explain(&error, limits).into())
    }

    fn explain(&self, error: &wasmtime::Error, limits: Limits) -> Problem {
        let limit = match (error.downcast_ref::<Exceeded>(), error.downcast_ref::<Trap>()) {
            (Some(exceeded), _) => exceeded.to_string(),
            (_, Some(Trap::OutOfFuel)) => format!("{} units of fuel", grouped(limits.fuel)),
            (_, Some(Trap::StackOverflow)) => "512 KiB of stack".to_owned(),
            (_, Some(Trap::UnreachableCodeReached)) => return self.failure("it panicked"),
            _ => return self.failure(error.root_cause()),
        };
        Problem::error(Code::GuestLimit, format!("`{}` went past its limit of {limit}", self.name))
            .hint("check that its inputs are the files it expects; if so, report it to its author")
    }
}
