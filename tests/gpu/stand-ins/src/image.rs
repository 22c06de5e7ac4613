//! Finds the PTX in what a program loads: plain text, or a fat binary.

use std::ffi::{CStr, c_char};
use std::slice;

use crate::error::{Result, Status};
use crate::machine::MACHINE;

const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const FATBIN_HEADER_BYTES: usize = 16;
const PTX: u64 = 1;
const MACHINE_CODE: u64 = 2;
const ZSTD_FLAG: u64 = 0x8000;

fn field(bytes: &[u8], start: usize, len: usize) -> u64 {
    bytes[start..start + len].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Machine code is not executed. It only has to be there if the driver may not compile the PTX.
///
/// # Safety
/// `image` is a whole fat binary, or a C string of at least three bytes.
pub unsafe fn ptx_in(image: *const c_char) -> Result<String> {
    // SAFETY: the caller's promise covers each length that is read here.
    let (ptx, has_machine_code) = unsafe {
        let bytes = |len| slice::from_raw_parts(image.cast::<u8>(), len);
        if bytes(4) == FATBIN_MAGIC {
            let len = field(bytes(FATBIN_HEADER_BYTES), 8, 8) as usize;
            unpack(&bytes(FATBIN_HEADER_BYTES + len)[FATBIN_HEADER_BYTES..])?
        } else {
            (CStr::from_ptr(image).to_bytes().to_vec(), false)
        }
    };
    if !has_machine_code && !MACHINE.compiles_ptx {
        return Err(Status::JIT_COMPILATION_DISABLED.into());
    }
    String::from_utf8(ptx).map_err(|_| Status::INVALID_IMAGE.because("the PTX is not text"))
}

/// The PTX, and whether there is machine code for this GPU.
fn unpack(mut entries: &[u8]) -> Result<(Vec<u8>, bool)> {
    let (mut ptx, mut has_machine_code) = (None, false);
    let [major, minor] = MACHINE.capability.map(u64::from);
    while !entries.is_empty() {
        let (header, rest) = entries.split_at(field(entries, 4, 4) as usize);
        let (payload, rest) = rest.split_at(field(header, 8, 8) as usize);
        let capability = field(header, 28, 4);
        match field(header, 0, 2) {
            _ if capability > 10 * major + minor => {}
            MACHINE_CODE => has_machine_code |= capability / 10 == major,
            PTX if field(header, 40, 8) & ZSTD_FLAG != 0 => {
                ptx = zstd::decode_all(&payload[..field(header, 16, 4) as usize]).ok();
            }
            PTX => ptx = Some(payload.to_vec()),
            _ => {}
        }
        entries = rest;
    }
    let missing = || Status::INVALID_IMAGE.because("the fat binary has no PTX for this GPU");
    Ok((ptx.ok_or_else(missing)?, has_machine_code))
}
