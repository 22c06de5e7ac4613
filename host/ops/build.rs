//! With the `cuda` feature, compiles the kernels to a fat binary, once for each precision.

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

const KERNELS: &str = "src/gpu/kernels";
/// Machine code serves its own major capability, and the driver compiles the PTX for later ones.
const TARGETS: &str = "--gpu-code=sm_80,sm_90,compute_80";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return ExitCode::SUCCESS;
    }
    println!("cargo::rerun-if-changed={KERNELS}");
    println!("cargo::rerun-if-env-changed=NVCC");
    let nvcc = env::var_os("NVCC").unwrap_or("nvcc".into());
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let forms = [("f32", &["-DREAL=float"][..]), ("bf16", &["-DREAL=bf16", "-DWITH_TENSOR_CORES"])];
    for (name, definitions) in forms {
        let compiled = Command::new(&nvcc)
            .args(["--fatbin", "-arch=compute_80", TARGETS, "-std=c++17", "-O3"])
            .args(definitions)
            .arg(format!("{KERNELS}/all.cu"))
            .arg("-o")
            .arg(out.join(format!("{name}.fatbin")))
            .status();
        if !compiled.as_ref().is_ok_and(|status| status.success()) {
            eprintln!("{} failed: {compiled:?}", nvcc.display());
            eprintln!("put the CUDA toolkit's nvcc on PATH, or name it in NVCC");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
