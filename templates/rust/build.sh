#!/bin/sh
# Builds my-project.wasm.
set -eu
cd "$(dirname "$0")"

target=wasm32-unknown-unknown
if [ ! -d "$("${RUSTC:-rustc}" --print target-libdir --target $target)" ]; then
  rustup target add $target || {
    echo "install Rust's $target target, or set RUSTC to a rustc that has it" >&2
    exit 1
  }
fi
cargo build --release --target $target
"${RECIPEC:-recipec}" pack "${CARGO_TARGET_DIR:-target}/$target/release/my_project.wasm" -o my-project.wasm
