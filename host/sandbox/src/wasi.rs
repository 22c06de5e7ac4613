//! WASI 0.2 with nothing behind it, for languages whose runtimes import it.
//!
//! There are no files, variables or sockets, time stands still, waits end at once, and random
//! numbers are a fixed stream. `wasmtime-wasi` can be told most of that, but it sleeps on real
//! timers, and would put code that opens files and sockets one setting away from a guest.

use recipec_plan::random::Key;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{Component, Linker, Resource, ResourceType, Val};
use wasmtime::{Error, Result, StoreContextMut};

use crate::bindings::State;
use crate::limits::Exceeded;

const PACKAGES: [&str; 6] = ["cli", "clocks", "filesystem", "io", "random", "sockets"];
/// 1 January 2025, the date that chat templates get too.
const EPOCH_SECONDS: u64 = 1_735_689_600;
const MOST_RANDOM_BYTES: u64 = 1 << 16;
const WRITE_BYTES: u64 = 4096;

/// Every stream, pollable and network. They have no state, so one type serves.
struct Handle;

/// `cli/exit` for `wasi:cli/exit@0.2.3`.
pub(crate) fn interface_of(import: &str) -> Option<&str> {
    let (interface, version) = import.strip_prefix("wasi:")?.split_once('@')?;
    let is_known = version.starts_with("0.2.") && PACKAGES.contains(&interface.split_once('/')?.0);
    is_known.then_some(interface)
}

/// Defines whatever of WASI the component imports, under its own version.
pub(crate) fn link(linker: &mut Linker<State>, component: &Component) -> Result<()> {
    let engine = component.engine();
    for (import, item) in component.component_type().imports(engine) {
        let (Some(interface), ComponentItem::ComponentInstance(items)) =
            (interface_of(import), item.ty)
        else {
            continue;
        };
        let mut instance = linker.instance(import)?;
        for (name, item) in items.exports(engine) {
            let interface = interface.to_owned();
            let function = name.to_owned();
            match item.ty {
                ComponentItem::Resource(_) => {
                    instance.resource(name, ResourceType::host::<Handle>(), |_, _| Ok(()))?
                }
                ComponentItem::ComponentFunc(_) => {
                    instance.func_new(name, move |mut store, _, arguments, results| {
                        store.data_mut().meter.host_call()?;
                        arguments.iter().try_for_each(|argument| release(&mut store, argument))?;
                        let answer = answer(&mut store, (&interface, &function), arguments)?;
                        results
                            .iter_mut()
                            .zip(answer)
                            .for_each(|(result, answer)| *result = answer);
                        Ok(())
                    })?
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Borrowed handles must be given back before a call returns.
fn release(store: &mut StoreContextMut<State>, argument: &Val) -> Result<()> {
    match argument {
        Val::Resource(handle) => handle.resource_drop(store),
        Val::List(items) => {
            store.data_mut().meter.transfer(items.len() * size_of::<Val>())?;
            items.iter().try_for_each(|item| release(store, item))
        }
        _ => Ok(()),
    }
}

fn ok(value: Option<Val>) -> Val {
    Val::Result(Ok(value.map(Box::new)))
}

fn failure(value: Val) -> Val {
    Val::Result(Err(Some(Box::new(value))))
}

fn instant(seconds: u64, nanoseconds: u32) -> Val {
    Val::Record(vec![
        ("seconds".into(), Val::U64(seconds)),
        ("nanoseconds".into(), Val::U32(nanoseconds)),
    ])
}

fn random(state: &mut State) -> u64 {
    state.random_draws += 1;
    Key::new(0).with(state.random_draws).bits()
}

fn answer(
    store: &mut StoreContextMut<State>,
    (interface, function): (&str, &str),
    arguments: &[Val],
) -> Result<Option<Val>> {
    let state = store.data_mut();
    let method = function.rsplit('.').next().unwrap_or(function);
    Ok(Some(match (interface, method, arguments) {
        (_, "get-environment" | "get-arguments" | "get-directories", _) => Val::List(Vec::new()),
        (_, "initial-cwd" | "filesystem-error-code", _) => Val::Option(None),
        _ if method.starts_with("get-terminal-") => Val::Option(None),
        (_, "get-stdin" | "get-stdout" | "get-stderr" | "instance-network", _)
        | (_, "subscribe" | "subscribe-duration" | "subscribe-instant", _) => {
            Val::Resource(Resource::<Handle>::new_own(0).try_into_resource_any(store)?)
        }
        ("cli/exit", ..) => return Err(Error::msg("it exited")),
        ("clocks/wall-clock", "now", _) => instant(EPOCH_SECONDS, 0),
        ("clocks/wall-clock", "resolution", _) => instant(0, 1),
        ("clocks/monotonic-clock", "now", _) => Val::U64(0),
        ("clocks/monotonic-clock", "resolution", _) => Val::U64(1),
        ("io/poll", "block", _) => return Ok(None),
        ("io/poll", "ready", _) => Val::Bool(true),
        ("io/poll", "poll", [Val::List(all)]) => {
            Val::List((0..all.len() as u32).map(Val::U32).collect())
        }
        ("io/streams", "check-write", _) => ok(Some(Val::U64(WRITE_BYTES))),
        ("io/streams", "write" | "blocking-write-and-flush", [_, Val::List(bytes)]) => {
            state.meter.write_log(
                bytes.iter().map(|byte| if let Val::U8(byte) = byte { *byte } else { 0 }),
            )?;
            ok(None)
        }
        ("io/streams", "flush" | "blocking-flush", _) => ok(None),
        ("io/streams", ..) => failure(Val::Variant("closed".into(), None)),
        (_, "get-random-u64" | "get-insecure-random-u64", _) => Val::U64(random(state)),
        (_, "insecure-seed", _) => {
            Val::Tuple(vec![Val::U64(random(state)), Val::U64(random(state))])
        }
        (_, "get-random-bytes" | "get-insecure-random-bytes", &[Val::U64(count)]) => {
            if count > MOST_RANDOM_BYTES {
                return Err(
                    Exceeded::fixed(format!("{MOST_RANDOM_BYTES} random bytes at once")).into()
                );
            }
            state.meter.transfer(count as usize * size_of::<Val>())?;
            Val::List((0..count).map(|_| Val::U8(random(state) as u8)).collect())
        }
        (_, "create-tcp-socket" | "create-udp-socket" | "resolve-addresses", _) => {
            failure(Val::Enum("access-denied".into()))
        }
        _ => {
            return Err(Error::msg(format!(
                "it called `{function}` of wasi:{interface}, which the sandbox lacks"
            )));
        }
    }))
}
