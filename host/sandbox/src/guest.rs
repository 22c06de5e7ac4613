//! A compiled component, and calls into it. Each call gets a fresh instance.

use std::sync::Arc;

use recipec_plan::{Code, Problem, Problems, Result};
use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{CallHook, Store, Trap, UpdateDeadline};

use crate::bindings::plugin::{Plugin, PluginPre};
use crate::bindings::recipe::{Recipe, RecipePre};
use crate::bindings::{State, lift};
use crate::limits::Exceeded;
use crate::{Host, Limits, Reply, Role, TICKS_PER_SECOND, wasi};

pub struct Guest {
    name: String,
    linked: Linked,
}

enum Linked {
    Recipe(RecipePre<State>),
    Plugin(PluginPre<State>),
}

/// The error for a guest that broke the interface.
pub fn failure(guest: &str, cause: impl std::fmt::Display) -> Problem {
    Problem::error(Code::GuestFailed, format!("`{guest}` failed: {cause}"))
        .hint("this is a fault in that component; report it to its author")
}

impl Guest {
    /// Fails if the component imports anything beyond its world, or lacks its exports.
    pub(crate) fn link(name: &str, component: &Component, role: Role) -> wasmtime::Result<Self> {
        let mut linker = Linker::new(component.engine());
        wasi::link(&mut linker, component)?;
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

    pub fn role(&self) -> Role {
        if let Linked::Recipe(_) = self.linked { Role::Recipe } else { Role::Plugin }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn manifest(&self, host: Arc<dyn Host>, limits: Limits) -> Result<String> {
        let mut printed = Problems::default();
        let manifest = self.with_store(host, limits, &mut printed, |store| match &self.linked {
            Linked::Recipe(pre) => {
                pre.instantiate(&mut *store)?.recipec_abi_builder().call_manifest(store)
            }
            Linked::Plugin(pre) => {
                pre.instantiate(&mut *store)?.recipec_abi_describer().call_manifest(store)
            }
        });
        let manifest = printed.recover(manifest);
        printed.require(manifest)
    }

    /// Calls a recipe's `build` or a plugin's `describe`. A reply without a value has an error.
    pub fn call(&self, request: String, host: Arc<dyn Host>, limits: Limits) -> Reply {
        let mut problems = Problems::default();
        let outcome = self.with_store(host, limits, &mut problems, |store| {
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
        let reply = problems.recover(outcome).unwrap_or_default();
        problems.extend(reply.problems);
        if reply.value.is_none() && !problems.has_errors() {
            problems.push(self.failure("it returned neither a value nor an error"));
        }
        Reply { value: reply.value, problems }
    }

    pub fn failure(&self, cause: impl std::fmt::Display) -> Problem {
        failure(&self.name, cause)
    }

    fn with_store<T>(
        &self,
        host: Arc<dyn Host>,
        limits: Limits,
        printed: &mut Problems,
        call: impl FnOnce(&mut Store<State>) -> wasmtime::Result<T>,
    ) -> Result<T> {
        let engine = match &self.linked {
            Linked::Recipe(pre) => pre.engine(),
            Linked::Plugin(pre) => pre.engine(),
        };
        let mut store = Store::new(engine, State::new(host, limits));
        store.limiter(|state| &mut state.meter);
        store.set_hostcall_fuel(limits.reply_bytes as usize);
        // Running code holds its fuel in a register, and reads it again only after a call.
        let mut fuel_given = limits.fuel;
        store.call_hook(move |mut store, hook| {
            let fuel = store.data().meter.limits.fuel;
            if matches!(hook, CallHook::ReturningFromHost) && fuel > fuel_given {
                let earned = fuel - std::mem::replace(&mut fuel_given, fuel);
                store.set_fuel(store.get_fuel()?.saturating_add(earned))?;
            }
            Ok(())
        });
        // It is called only while the guest runs, so a slow download counts as one tick.
        let mut ticks = 0;
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(move |store| {
            let seconds = store.data().meter.limits.seconds;
            ticks += 1;
            match ticks > seconds.saturating_mul(TICKS_PER_SECOND) {
                true => Err(Exceeded::count(seconds, "s", "--sandbox-seconds").into()),
                false => Ok(UpdateDeadline::Continue(1)),
            }
        });
        let outcome = store.set_fuel(limits.fuel).and_then(|()| call(&mut store));
        let log = String::from_utf8_lossy(&store.data().meter.log);
        if !log.trim().is_empty() {
            printed.push(Problem::note(
                Code::GuestLog,
                format!("`{}` printed:\n{}", self.name, log.trim_end()),
            ));
        }
        outcome.map_err(|error| self.explain(&error, store.data().meter.limits).into())
    }

    fn explain(&self, error: &wasmtime::Error, limits: Limits) -> Problem {
        let cause = error.root_cause().to_string();
        let exceeded = match (error.downcast_ref::<Exceeded>(), error.downcast_ref::<Trap>()) {
            (Some(exceeded), _) => exceeded.clone(),
            (_, Some(Trap::OutOfFuel)) => Exceeded::fuel(&limits),
            (_, Some(Trap::StackOverflow)) => Exceeded::fixed("512 KiB of stack".to_owned()),
            (_, Some(Trap::UnreachableCodeReached)) => return self.failure("it panicked"),
            // wasmtime has no public type for this error.
            _ if cause.contains("fuel allocated for hostcalls") => {
                Exceeded::bytes(limits.reply_bytes, "in one reply", "--sandbox-reply")
            }
            _ => return self.failure(cause),
        };
        exceeded.by(&self.name)
    }
}
