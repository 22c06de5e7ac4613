//! A `Driver` whose kernels run in `main.cpp`, under the address sanitizer.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, OnceLock};

use candle_core::{DType, Device, Error, Result, Shape, Tensor, WithDType};
use recipec_data::{digest, files};
use recipec_ops::gpu::{Argument, Driver, Gemm, Launch, Operand};

use crate::support::repository;

pub struct Emulator {
    process: Mutex<Child>,
    /// A kernel that does nothing, as a broken one might.
    pub broken: &'static str,
}

/// Compiled once for each state of the sources.
fn program(dtype: DType) -> PathBuf {
    let (kernels, here) =
        (repository().join("host/ops/src/gpu/kernels"), repository().join("tests/gpu"));
    let sources = [&kernels, &here].map(|folder| files::children(folder).unwrap()).concat();
    let sources: Vec<u8> = sources.iter().flat_map(|file| std::fs::read(file).unwrap()).collect();
    let name = format!("emulator-{dtype:?}-{}", &digest::of_bytes(&sources)[7..23]);
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !program.exists() {
        let staged = program.with_extension(std::process::id().to_string());
        let precision: &[_] = if dtype == DType::BF16 {
            &["-DREAL=bf16", "-DWITH_ATTENTION"]
        } else {
            &["-DREAL=float"]
        };
        let compiled = Command::new(std::env::var_os("CXX").unwrap_or("g++".into()))
            .args([
                "-std=c++20",
                "-O1",
                "-g1",
                "-Wall",
                "-Wextra",
                "-Werror",
                "-fno-strict-aliasing",
            ])
            .args(["-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
            // Fibers have stacks of their own. The bounds of arrays on them are still checked.
            .args(["--param=asan-stack=0", "-fcf-protection=none"])
            .args(precision)
            .args([Path::new("-I"), &kernels, &here.join("main.cpp"), Path::new("-o"), &staged])
            .output()
            .expect("the emulator needs g++");
        assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
        std::fs::rename(staged, &program).unwrap();
    }
    program
}

impl Emulator {
    pub fn new(dtype: DType) -> Self {
        static PROGRAMS: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
        let program = PROGRAMS[usize::from(dtype == DType::BF16)].get_or_init(|| program(dtype));
        let mut command = Command::new(program);
        command
            .env("ASAN_OPTIONS", "detect_leaks=0")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self { process: command.spawn().unwrap().into(), broken: "" }
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // Its input closes first, which ends it.
        _ = self.process.get_mut().map(Child::wait);
    }
}

fn request(launch: &Launch) -> Result<Vec<u8>> {
    let Launch { kernel, blocks: [across, down], threads, shared_bytes, arguments } = launch;
    let mut request =
        format!("{kernel} {across} {down} {threads} {shared_bytes} {}\n", arguments.len())
            .into_bytes();
    for argument in *arguments {
        let pointer = |access, tensor: Option<&Tensor>| {
            let kind =
                tensor.map_or("null", |tensor| tensor.dtype().as_str()).replace("i64", "key");
            (
                format!("{access}:{kind}"),
                tensor
                    .map(|tensor| safetensors::View::data(tensor).into_owned())
                    .unwrap_or_default(),
            )
        };
        let (kind, bytes) = match *argument {
            Argument::In(tensor) => pointer("in", tensor),
            Argument::Out(tensor) => pointer("out", tensor),
            Argument::Int(_) => ("i32".into(), Vec::new()),
            Argument::Unsigned(_) => ("u32".into(), Vec::new()),
            Argument::Count(_) => ("i64".into(), Vec::new()),
            Argument::Key(_) => ("key".into(), Vec::new()),
            Argument::Float(_) => ("f32".into(), Vec::new()),
        };
        // Only the alignment of an address counts.
        let word = argument.word(|tensor| {
            assert!(tensor.is_contiguous());
            Ok((tensor.layout().start_offset() * tensor.dtype().size_in_bytes()) as u64)
        })?;
        writeln!(request, "{kind} {word} {}", bytes.len())?;
        request.extend(bytes);
    }
    Ok(request)
}

impl Driver for Emulator {
    /// Small enough for the tests to need several chunks.
    const LOGITS_AT_ONCE: usize = 20_000;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        Tensor::from_vec(vec![f32::NAN; shape.elem_count()], shape, &Device::Cpu)?.to_dtype(dtype)
    }

    fn upload<T: WithDType>(&self, values: &[T]) -> Result<Tensor> {
        Tensor::from_slice(values, values.len(), &Device::Cpu)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        if launch.kernel == self.broken {
            return Ok(());
        }
        let process = &mut *self.process.lock().unwrap();
        let mut exchange = || {
            process.stdin.as_mut().unwrap().write_all(&request(launch)?)?;
            for argument in launch.arguments {
                let Argument::Out(Some(tensor)) = argument else { continue };
                let mut bytes = vec![0; safetensors::View::data_len(tensor)];
                process.stdout.as_mut().unwrap().read_exact(&mut bytes)?;
                let written =
                    Tensor::from_raw_buffer(&bytes, tensor.dtype(), tensor.dims(), &Device::Cpu)?;
                tensor.slice_set(&written, 0, 0)?;
            }
            Ok(())
        };
        exchange().map_err(|error: Error| {
            let mut report = String::new();
            _ = process.stdin.take();
            _ = process.stderr.as_mut().unwrap().read_to_string(&mut report);
            Error::msg(format!("{}: {report} ({error})", launch.kernel))
        })
    }

    /// As the BLAS manual defines it, with the types that cuBLAS allows.
    fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let Gemm { a, b, c, accumulates, sizes } = *gemm;
        let [m, n, k] = sizes.map(|size| size as usize);
        let dtype = |x: Operand| x.numbers.dtype();
        assert!(
            dtype(a) == dtype(b) && [dtype(a), DType::F32].contains(&dtype(c)) && !c.is_transposed
        );
        let numbers = |x: Operand, rows, columns| {
            assert!(
                x.numbers.is_contiguous()
                    && x.stride as usize >= if x.is_transposed { columns } else { rows }
            );
            x.numbers.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()
        };
        let at = |x: Operand, row: usize, column: usize| match x.is_transposed {
            true => row * x.stride as usize + column,
            false => column * x.stride as usize + row,
        };
        let (left, right, mut out) = (numbers(a, m, k)?, numbers(b, k, n)?, numbers(c, m, n)?);
        for (row, column) in (0..m * n).map(|place| (place % m, place / m)) {
            let sum: f32 =
                (0..k).map(|inner| left[at(a, row, inner)] * right[at(b, inner, column)]).sum();
            out[at(c, row, column)] = if accumulates { out[at(c, row, column)] + sum } else { sum };
        }
        c.numbers.slice_set(
            &Tensor::from_vec(out, c.numbers.shape(), &Device::Cpu)?.to_dtype(dtype(c))?,
            0,
            0,
        )
    }
}
