//! Makes a recipe from a few lines of WebAssembly text.

use serde_json::{Value, json};
use wit_component::{ComponentEncoder, StringEncoding, embed_component_metadata};

use crate::support::repository;

const WASI: &str = "
    package wasi:io@0.2.3 { interface poll { resource pollable { block: func(); } } }
    package wasi:clocks@0.2.3 {
      interface monotonic-clock {
        use wasi:io/poll@0.2.3.{pollable};
        now: func() -> u64;
        subscribe-duration: func(nanoseconds: u64) -> pollable;
      }
    }
    package wasi:random@0.2.3 { interface random { get-random-u64: func() -> u64; } }
    package wasi:http@0.2.3 { interface outgoing-handler { handle: func(); } }";

/// Those that the body calls are imported.
const IMPORTS: [(&str, &str, &str, &str); 10] = [
    ("$open", "recipec:abi/inputs@1.0.0", "open", "(param i32 i32 i32 i32 i32)"),
    ("$read", "recipec:abi/inputs@1.0.0", "[method]file.read", "(param i32 i64 i32 i32)"),
    ("$size", "recipec:abi/inputs@1.0.0", "[method]file.size", "(param i32) (result i64)"),
    ("$describe", "recipec:abi/plugins@1.0.0", "describe", "(param i32 i32 i32 i32 i32)"),
    ("$log", "recipec:abi/log@1.0.0", "write", "(param i32 i32)"),
    (
        "$timer",
        "wasi:clocks/monotonic-clock@0.2.3",
        "subscribe-duration",
        "(param i64) (result i32)",
    ),
    ("$now", "wasi:clocks/monotonic-clock@0.2.3", "now", "(result i64)"),
    ("$block", "wasi:io/poll@0.2.3", "[method]pollable.block", "(param i32)"),
    ("$random", "wasi:random/random@0.2.3", "get-random-u64", "(result i64)"),
    ("$fetch", "wasi:http/outgoing-handler@0.2.3", "handle", ""),
];

pub fn manifest() -> Value {
    json!({ "format": 1, "name": "guest", "inputs": [{ "name": "data" }], "plugins": ["bytes"] })
}

/// A recipe whose `build` runs `body`, and then returns the reply at address 0. In the body, `#0`
/// pushes the address and length of `texts[0]`, and so on. `$answer` makes such a text the reply's
/// value, and `$pass_on` makes the problem of a call whose result went to address 128 its problem.
pub fn recipe(manifest: &Value, texts: &[&str], body: &str) -> Vec<u8> {
    let (mut body, mut data, mut address, manifest) =
        (body.to_owned(), String::new(), 4096, manifest.to_string());
    let mut place = |text: &str| {
        data += &format!(
            "(data (i32.const {address}) \"{}\")",
            String::from_iter(text.bytes().map(|byte| format!("\\{byte:02x}")))
        );
        address += text.len();
        format!("(i32.const {}) (i32.const {})", address - text.len(), text.len())
    };
    for (number, text) in texts.iter().enumerate() {
        body = body.replace(&format!("#{number}"), &place(text));
    }
    let manifest = place(&manifest);
    let imports: String = IMPORTS
        .iter()
        .filter(|(name, ..)| body.contains(name))
        .map(|(name, interface, function, shape)| {
            format!(r#"(import "{interface}" "{function}" (func {name} {shape}))"#)
        })
        .collect();
    let mut module = wat::parse_str(format!(
        r#"(module {imports} (memory (export "memory") 400) (table 1 funcref) {data}
          (global $free (mut i32) (i32.const 0x100000))
          (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32)
            (global.set $free (i32.add (i32.const 0x100000) (i32.and (i32.add (global.get $free) (i32.const 0x1000)) (i32.const 0xfffff))))
            (global.get $free))
          (func $pair (param i32 i32 i32) (i32.store (local.get 0) (local.get 1)) (i32.store offset=4 (local.get 0) (local.get 2)))
          (func $answer (param i32 i32) (i32.store (i32.const 0) (i32.const 1)) (call $pair (i32.const 4) (local.get 0) (local.get 1)))
          (func $pass_on (call $pair (i32.const 12) (i32.const 132) (i32.load8_u (i32.const 128))))
          (func (export "recipec:abi/builder@1.0.0#manifest") (result i32) (call $pair (i32.const 64) {manifest}) (i32.const 64))
          (func $build (export "recipec:abi/builder@1.0.0#build") (param i32 i32) (result i32) {body} (i32.const 0)))"#
    ))
    .unwrap();

    let mut resolve = wit_parser::Resolve::default();
    resolve.push_dir(repository().join("wit")).unwrap();
    let world = "package test:guest; world guest { include recipec:abi/recipe@1.0.0; import wasi:clocks/monotonic-clock@0.2.3;
        import wasi:random/random@0.2.3; import wasi:http/outgoing-handler@0.2.3; }";
    let package = resolve.push_str("guest.wit", &format!("{world}{WASI}")).unwrap();
    let world = resolve.select_world(&[package], None).unwrap();
    embed_component_metadata(&mut module, &resolve, world, StringEncoding::UTF8).unwrap();
    ComponentEncoder::default().module(&module).unwrap().encode().unwrap()
}

/// A recipe that asks `plugin` for a tokenizer, and returns a small model on `data` as `change` leaves it.
pub fn drafting(manifest: &Value, plugin: &str, change: impl FnOnce(&mut Value)) -> Vec<u8> {
    let blocks = json!({
        "layers": 1, "width": 8, "norm": { "kind": "rms", "eps": 1e-5 },
        "attention": { "heads": 1, "kv_heads": 1, "head_dim": 8 },
        "mlp": { "kind": "plain", "ffn": 8, "activation": "relu" },
    });
    let mut draft = json!({
        "model": { "decoder": { "vocab_size": 257, "positions": { "kind": "rope", "base": 100 }, "blocks": blocks } },
        "data": { "reader": { "kind": "text", "tokenizer": "tokenizer-1" }, "train": "data", "seq_len": 8 },
        "train": { "steps": 1 },
    });
    change(&mut draft);
    recipe(
        manifest,
        &[plugin, "{}", &draft.to_string()],
        "(call $describe #0 #1 (i32.const 0)) (call $answer #2)",
    )
}
