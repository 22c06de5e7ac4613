//! Allocations and copies.

use std::slice;

use super::{Out, driver_code, give};
use crate::error::{Status, require};
use crate::gpu::Call;
use crate::machine::TOTAL_BYTES;
use crate::memory::Access;

export! {
    driver_code;

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let mut call = Call::begin()?;
        free.write(call.context().limit - call.context().used);
        give(total, TOTAL_BYTES)
    }

    fn cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) {
        give(pool, device as usize + 1)
    }

    fn cuMemPoolSetAttribute(_: usize, attribute: u32, _: &u64) {
        const RELEASE_THRESHOLD: u32 = 4;
        require(attribute == RELEASE_THRESHOLD, || format!("attribute {attribute} is unknown"))
    }

    fn cuMemAllocAsync(out: Out<u64>, len: usize, stream: usize) {
        let mut call = Call::begin()?;
        if len == 0 {
            return give(out, 0);
        }
        let address = call.gpus.memory.reserve();
        let context = call.context();
        if len > context.limit - context.used {
            return Err(Status::OUT_OF_MEMORY.into());
        }
        context.used += len;
        context.sizes.insert(address, len);
        call.queue(stream, "an allocation", move |memory| memory.allocate(address, len))?;
        give(out, address)
    }

    fn cuMemFreeAsync(address: u64, stream: usize) {
        let mut call = Call::begin()?;
        if address == 0 {
            return Ok(());
        }
        let unknown = || Status::INVALID_VALUE.because(format!("{address:#x} is not allocated"));
        call.context().used -= call.context().sizes.remove(&address).ok_or_else(unknown)?;
        call.queue(stream, "freeing", move |memory| memory.free(address))
    }

    fn cuMemHostAlloc(out: Out<u64>, len: usize, _: u32) {
        give(out, Call::begin()?.gpus.memory.pin(len))
    }

    fn cuMemFreeHost(address: u64) {
        let was_pinned = Call::begin()?.wait_for_gpu()?.gpus.memory.unpin(address);
        require(was_pinned, || format!("{address:#x} is not pinned"))
    }

    fn cuMemHostGetDevicePointer_v2(out: Out<u64>, address: u64, _: u32) {
        let is_pinned = Call::begin()?.gpus.memory.is_pinned(address, 1);
        require(is_pinned, || format!("{address:#x} is not pinned"))?;
        give(out, address)
    }

    fn cuMemsetD8Async(target: u64, value: u8, len: usize, stream: usize) {
        Call::begin()?.queue(stream, "memset", move |memory| match len {
            0 => Ok(()),
            _ => memory.bytes(target, len, Access::Write).map(|bytes| bytes.fill(value)),
        })
    }

    // Pinned memory is read as late as possible, so that reusing it too early shows.
    fn cuMemcpyHtoDAsync_v2(target: u64, source: u64, len: usize, stream: usize) {
        let mut call = Call::begin()?;
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller gives `len` bytes, and freeing pinned memory waits for the streams.
        let read = move || unsafe { slice::from_raw_parts(source as *const u8, len) };
        let staged = (!call.gpus.memory.is_pinned(source, len)).then(|| read().to_vec());
        call.queue(stream, "a copy from the host", move |memory| {
            memory.write(target, staged.as_deref().unwrap_or_else(|| read()))
        })
    }

    fn cuMemcpyDtoHAsync_v2(target: u64, source: u64, len: usize, stream: usize) {
        let mut call = Call::begin()?;
        if len == 0 {
            return Ok(());
        }
        call.queue(stream, "a copy to the host", move |memory| {
            let bytes = memory.bytes(source, len, Access::Read)?;
            // SAFETY: the target is pinned, or the caller is still waiting.
            unsafe { (target as *mut u8).copy_from(bytes.as_ptr(), len) };
            Ok(())
        })?;
        match call.gpus.memory.is_pinned(target, len) {
            true => Ok(()),
            false => call.wait_for_stream(stream).map(drop),
        }
    }

    fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, len: usize, stream: usize) {
        require(target.abs_diff(source) >= len as u64, || "source and target overlap".into())?;
        Call::begin()?.queue(stream, "a copy", move |memory| match len {
            0 => Ok(()),
            _ => memory.read(source, len).and_then(|bytes| memory.write(target, &bytes)),
        })
    }
}
