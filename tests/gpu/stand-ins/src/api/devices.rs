//! Devices and their contexts.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Out, driver_code, give};
use crate::error::{Result, Status, require};
use crate::gpu::{self, CURRENT, Call};
use crate::machine::{MACHINE, TOTAL_BYTES};

const NAME: &CStr = c"Stand-in GPU";
const VERSION: i32 = 13_000;

static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

fn gpu_of(device: i32) -> Result<usize> {
    if !IS_INITIALISED.load(Relaxed) {
        return Err(Status::NOT_INITIALIZED.because("cuInit has not been called"));
    }
    let gpu = usize::try_from(device).ok().filter(|&gpu| gpu < MACHINE.visible.len());
    gpu.ok_or(Status::INVALID_DEVICE.into())
}

fn name_error(number: u32, name: Out<*const c_char>) -> Result<()> {
    give(name, Status::name_of(number).ok_or(Status::INVALID_VALUE)?.as_ptr())
}

export! {
    driver_code;

    fn cuInit(_: u32) {
        IS_INITIALISED.store(true, Relaxed);
        gpu_of(0).map(drop).or(Err(Status::NO_DEVICE.into()))
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        give(version, VERSION)
    }

    fn cuGetErrorName(number: u32, name: Out<*const c_char>) {
        name_error(number, name)
    }

    fn cuGetErrorString(number: u32, text: Out<*const c_char>) {
        name_error(number, text)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        gpu_of(0).and_then(|_| give(count, MACHINE.visible.len() as i32))
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        gpu_of(ordinal).and_then(|_| give(device, ordinal))
    }

    fn cuDeviceGetName(name: *mut c_char, len: i32, device: i32) {
        gpu_of(device)?;
        require(len as usize > NAME.count_bytes(), || "the name does not fit".into())?;
        // SAFETY: the caller gives room for `len` bytes.
        unsafe { name.copy_from(NAME.as_ptr(), NAME.count_bytes() + 1) };
        Ok(())
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        give(uuid, [0xa0 + MACHINE.visible[gpu_of(device)?] as u8; 16])
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        gpu_of(device).and_then(|_| give(bytes, TOTAL_BYTES))
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) {
        const CAPABILITY_MAJOR: u32 = 75;
        const CAPABILITY_MINOR: u32 = 76;
        const MEMORY_POOLS_SUPPORTED: u32 = 115;
        gpu_of(device)?;
        match attribute {
            CAPABILITY_MAJOR => give(value, MACHINE.capability[0]),
            CAPABILITY_MINOR => give(value, MACHINE.capability[1]),
            MEMORY_POOLS_SUPPORTED => give(value, 1),
            _ => Err(Status::NOT_SUPPORTED.because(format!("attribute {attribute} is unknown"))),
        }
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        let gpu = gpu_of(device)?;
        gpu::lock().contexts[gpu].users += 1;
        give(context, gpu + 1)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let users = &mut gpu::lock().contexts[gpu_of(device)?].users;
        require(*users > 0, || "the context is not retained".into())?;
        *users -= 1;
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        give(context, CURRENT.get().map_or(0, |gpu| gpu + 1))
    }

    fn cuCtxSetCurrent(context: usize) {
        CURRENT.set(context.checked_sub(1).map(|gpu| gpu_of(gpu as i32)).transpose()?);
        Ok(())
    }

    fn cuCtxSynchronize() {
        Call::begin()?.wait_for_gpu().map(drop)
    }
}
