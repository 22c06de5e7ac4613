//! Modules, their kernels, and launching them.

use std::ffi::{CStr, c_char};
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Out, driver_code, give, handle};
use crate::error::{Result, Status, require};
use crate::gpu::Call;
use crate::image::ptx_in;
use crate::injection::{self, Fault};
use crate::machine::MACHINE;
use crate::ptx::{Geometry, Kernel, initial_value};
use crate::streams::Progress;

const MOST_THREADS: u32 = 1024;
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const USUAL_SHARED_BYTES: usize = 48 << 10;

struct Module {
    gpu: usize,
    ptx: String,
}

struct Function {
    gpu: usize,
    name: String,
    kernel: Kernel,
    /// The most dynamic shared memory that a launch may have.
    shared_limit: AtomicUsize,
}

impl Function {
    fn admit(&self, geometry: &Geometry) -> Result<()> {
        let Geometry { grid, block, shared_bytes } = *geometry;
        let fits =
            |sizes: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&sizes[i]));
        require(fits(grid, LARGEST_GRID), || format!("no grid can be {grid:?}"))?;
        let most = self.kernel.most_threads.unwrap_or(MOST_THREADS);
        let is_small = fits(block, LARGEST_BLOCK) && block.iter().product::<u32>() <= most;
        require(is_small, || format!("a block is {block:?}, and may have {most} threads"))?;
        let limit = self.shared_limit.load(Relaxed);
        require(shared_bytes <= limit, || {
            format!("it takes {shared_bytes} bytes of shared memory, and has opted in to {limit}")
        })
    }
}

export! {
    driver_code;

    fn cuModuleLoadData(module: Out<&Module>, image: *const c_char) {
        let gpu = Call::begin()?.gpu;
        // SAFETY: that is what the function is documented to take.
        give(module, handle(Module { gpu, ptx: unsafe { ptx_in(image) }? }))
    }

    fn cuModuleUnload(module: &Module) {
        Call::begin()?.require_own(module.gpu, "module")
    }

    fn cuModuleGetFunction(function: Out<&Function>, module: &Module, name: *const c_char) {
        let mut call = Call::begin()?;
        call.require_own(module.gpu, "module")?;
        // SAFETY: it takes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        let mut place = |bytes| call.gpus.memory.constant(module.gpu, bytes);
        let kernel = Kernel::load(&module.ptx, &name, &mut place)?;
        let shared_limit = USUAL_SHARED_BYTES.saturating_sub(kernel.static_shared_bytes).into();
        give(function, handle(Function { gpu: module.gpu, name, kernel, shared_limit }))
    }

    fn cuModuleGetGlobal_v2(address: Out<u64>, len: Out<usize>, module: &Module, name: *const c_char) {
        let mut call = Call::begin()?;
        call.require_own(module.gpu, "module")?;
        // SAFETY: it takes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let missing = || Status::NOT_FOUND.because(format!("there is no variable {name}"));
        let bytes = initial_value(&module.ptx, &name).ok_or_else(missing)?;
        len.write(bytes.len());
        give(address, call.gpus.memory.constant(module.gpu, bytes))
    }

    fn cuFuncSetAttribute(function: &Function, attribute: u32, value: i32) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
        Call::begin()?.require_own(function.gpu, "kernel")?;
        let is_known = attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES;
        require(is_known, || format!("attribute {attribute} is unknown"))?;
        let most = MACHINE.shared_bytes() - function.kernel.static_shared_bytes;
        require(value as usize <= most, || {
            format!("{} asks for {value} bytes of shared memory, of {most}", function.name)
        })?;
        function.shared_limit.store(value as usize, Relaxed);
        Ok(())
    }

    fn cuLaunchKernel(
        function: &'static Function,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: usize,
        pointers: *const *const u8,
        _: usize,
    ) {
        let (mut call, Function { gpu, name, kernel, .. }) = (Call::begin()?, function);
        call.require_own(*gpu, "kernel")?;
        let geometry = Geometry {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            shared_bytes: shared_bytes as usize,
        };
        function.admit(&geometry).map_err(|error| error.within(name))?;
        let mut arguments = Vec::new();
        for (index, parameter) in kernel.parameters.iter().enumerate() {
            arguments.resize(parameter.start, 0);
            // SAFETY: the caller gives a pointer to each of the kernel's parameters.
            arguments.extend(unsafe { slice::from_raw_parts(*pointers.add(index), parameter.len()) });
        }

        crate::tally::note(&format!("launch {name}"));
        injection::count_launch(*gpu, name);
        if Fault::OutOfBounds.strikes() {
            // recipec's kernels have their own arguments in one structure, which comes last.
            let own = &mut arguments[kernel.parameters.last().expect("arguments").start..];
            let first = own.first_chunk_mut().expect("a pointer comes first");
            *first = (u64::from_le_bytes(*first) + 16).to_le_bytes();
        }
        if Fault::OutOfMemory.strikes() {
            call.context().limit = call.context().used;
        }
        if Fault::Hang.strikes() {
            let stream = call.stream(stream)?;
            call.gpus.streams.push(stream, Box::new(|_| Ok(Progress::Blocked)));
        }
        call.queue(stream, name, move |memory| kernel.run(&geometry, &arguments, memory))
    }
}
