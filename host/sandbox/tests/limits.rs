//! Guests that misbehave end in a diagnostic.

use std::sync::Arc;

use recipec_plan::{Code, Problem, Problems, Result};
use recipec_sandbox::{GuestFile, GuestRecords, Host, Limits, Reply, Role, Sandbox};

struct NoInputs;

fn denied<T>() -> Result<T> {
    Err(Problem::error(Code::AccessDenied, "no").into())
}

impl Host for NoInputs {
    fn entries(&self, _: &str, _: &str) -> Result<Vec<String>> {
        denied()
    }

    fn open(&self, _: &str, _: &str) -> Result<Box<dyn GuestFile>> {
        denied()
    }

    fn open_records(&self, _: &str, _: &str, _: &str) -> Result<Box<dyn GuestRecords>> {
        denied()
    }

    fn describe(&self, _: &str, _: &str) -> Reply {
        Reply::default()
    }
}

/// A recipe whose `build` is `body`. Returning address 0 is a reply with nothing in it.
fn recipe(imports: &str, body: &str) -> Vec<u8> {
    wat::parse_str(format!(
        r#"(component {imports}
          (core module $guest
            (memory (export "memory") 1)
            (table 1 funcref)
            (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
            (func (export "manifest") (result i32) i32.const 0)
            (func $build (export "build") (param i32 i32) (result i32) {body} i32.const 0))
          (core instance $core (instantiate $guest))
          (alias core export $core "memory" (core memory $memory))
          (alias core export $core "realloc" (core func $realloc))
          (type $severity (enum "error" "warning" "note"))
          (type $problem (record (field "severity" $severity) (field "code" string) (field "message" string)
            (field "at" (option string)) (field "hint" (option string))))
          (type $reply (record (field "value" (option string)) (field "problems" (list $problem))))
          (func $manifest (result string) (canon lift (core func $core "manifest") (memory $memory)))
          (func $build (param "request" string) (result $reply)
            (canon lift (core func $core "build") (memory $memory) (realloc $realloc)))
          (instance $builder
            (export "severity" (type $severity)) (export "problem" (type $problem)) (export "reply" (type $reply))
            (export "manifest" (func $manifest)) (export "build" (func $build)))
          (export "recipec:abi/builder@1.0.0" (instance $builder)))"#
    ))
    .unwrap()
}

fn outcome(component: &[u8], role: Role) -> String {
    let cache = tempfile::tempdir().unwrap();
    let limits = Limits { fuel: 10_000_000, memory_bytes: 4 << 20, ..Limits::USUAL };
    let sandbox = Sandbox::new(cache.path(), Limits::USUAL, &mut Problems::default()).unwrap();
    match sandbox.load("guest", component, role) {
        Ok(guest) => guest.call("{}".into(), Arc::new(NoInputs), limits).problems.to_string(),
        Err(problems) => problems.to_string(),
    }
}

#[test]
fn each_limit_is_named() {
    for (body, expected) in [
        ("(loop br 0)", "[guest-limit]: `guest` went past its limit of 10,000,000 units of fuel"),
        ("(loop (drop (memory.grow (i32.const 1))) br 0)", "its limit of 4 MiB of memory"),
        ("(drop (table.grow (ref.null func) (i32.const 1000000)))", "its limit of 4 MiB of memory"),
        ("(drop (call $build (i32.const 0) (i32.const 0)))", "its limit of 512 KiB of stack"),
        ("unreachable", "[guest-failed]: `guest` failed: it panicked"),
        ("", "[guest-failed]: `guest` failed: it returned neither a value nor an error"),
    ] {
        let outcome = outcome(&recipe("", body), Role::Recipe);
        assert!(outcome.contains(expected), "{body}: {outcome}");
    }
}

#[test]
fn only_a_component_of_the_right_world_loads() {
    let with_clock = recipe(r#"(import "clock" (func (result u64)))"#, "");
    for (bytes, role, expected) in [
        (&recipe("", "")[..], Role::Plugin, "this component is not a plugin"),
        (&with_clock[..60], Role::Recipe, "the component is damaged"),
        (&wat::parse_str("(module)").unwrap(), Role::Recipe, "recipec pack"),
        (b"", Role::Recipe, "not a WebAssembly component"),
    ] {
        let outcome = outcome(bytes, role);
        assert!(
            outcome.starts_with("error[not-a-component]") && outcome.contains(expected),
            "{outcome}"
        );
    }
}
