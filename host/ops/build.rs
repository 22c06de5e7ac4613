//! With the `cuda` feature, compiles the kernels to PTX, once for each precision.

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

const KERNELS: &str = "src/gpu/kernels";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return ExitCode::SUCCESS;
    }
    println!("cargo::rerun-if-changed={KERNELS}");
    println!("cargo::rerun-if-env-changed=NVCC");
    let nvcc = env::var_os("NVCC").unwrap_or("nvcc".into());
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let forms = [("f32", &["-DREAL=float"][..]), ("bf16", &["-DREAL=bf16", "-DWITH_ATTENTION"])];
    for (name, definitions) in forms {
        // The driver compiles PTX for capability 8.0 for whatever later GPU it finds.
        let compiled = Command::new(&nvcc)
            .args(["--ptx", "-arch=compute_80", "-std=c++17", "-O3"])
            .args(definitions)
            .arg(format!("{KERNELS}/all.cu"))
            .arg("-o")
            .arg(out.join(format!("{name}.ptx")))
            .status();
        if !compiled.as_ref().is_ok_and(|status| status.success()) {
            eprintln!("{} failed: {compiled:?}", nvcc.display());
            eprintln!("put the CUDA toolkit's nvcc on PATH, or name it in NVCC");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
