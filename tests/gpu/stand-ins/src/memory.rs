//! Device memory. Every access is checked against the live allocations, and against what other
//! streams did to the same allocation.

use std::collections::BTreeMap;

use crate::error::{Result, Status};
use crate::streams::{Clock, Position};

/// It is NaN as f32 and as bf16, and too large as an index.
pub const POISON: u8 = 0xff;
/// No host has such addresses, so reading one there is a segmentation fault.
const DEVICE: u64 = 1 << 62;
/// Allocations lie this far apart, and an address is never used again.
const OFFSET_BITS: u32 = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

struct Allocation {
    gpu: usize,
    bytes: Vec<u8>,
    last_write: Option<Position>,
    /// The last one of each stream, since that write.
    reads: Vec<Position>,
    /// Saves looking for a race at each of a kernel's accesses.
    checked: Option<(Position, Access)>,
}

/// The task that is running.
#[derive(Default)]
pub struct Accessor {
    pub gpu: usize,
    pub position: Position,
    pub clock: Clock,
}

#[derive(Default)]
pub struct Memory {
    allocations: Vec<Option<Box<Allocation>>>,
    /// Pinned host memory, by its address, which is the same for kernels.
    pinned: BTreeMap<u64, Vec<u8>>,
    pub accessor: Accessor,
}

fn split(address: u64) -> (usize, usize) {
    let place = address.wrapping_sub(DEVICE);
    ((place >> OFFSET_BITS) as usize, (place & ((1 << OFFSET_BITS) - 1)) as usize)
}

fn pinned_bytes(
    pinned: &mut BTreeMap<u64, Vec<u8>>,
    address: u64,
    len: usize,
) -> Option<&mut [u8]> {
    let (start, bytes) = pinned.range_mut(..=address).next_back()?;
    bytes.get_mut((address - start) as usize..)?.get_mut(..len)
}

impl Memory {
    pub fn pin(&mut self, len: usize) -> u64 {
        let mut bytes = vec![POISON; len];
        let address = bytes.as_mut_ptr() as u64;
        self.pinned.insert(address, bytes);
        address
    }

    pub fn unpin(&mut self, address: u64) -> bool {
        self.pinned.remove(&address).is_some()
    }

    pub fn is_pinned(&mut self, address: u64, len: usize) -> bool {
        pinned_bytes(&mut self.pinned, address, len).is_some()
    }

    /// An address at which nothing lives yet.
    pub fn reserve(&mut self) -> u64 {
        self.allocations.push(None);
        DEVICE + ((self.allocations.len() as u64 - 1) << OFFSET_BITS)
    }

    /// Memory that all streams may use at once, such as a module's constants.
    pub fn constant(&mut self, gpu: usize, bytes: Vec<u8>) -> u64 {
        let address = self.reserve();
        self.place(address, gpu, bytes);
        address
    }

    fn place(&mut self, address: u64, gpu: usize, bytes: Vec<u8>) {
        let allocation = Allocation { gpu, bytes, last_write: None, reads: vec![], checked: None };
        self.allocations[split(address).0] = Some(allocation.into());
    }

    pub fn allocate(&mut self, address: u64, len: usize) -> Result<()> {
        self.place(address, self.accessor.gpu, vec![POISON; len]);
        self.bytes(address, len, Access::Write).map(drop)
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        self.bytes(address, 0, Access::Write)?;
        self.allocations[split(address).0] = None;
        Ok(())
    }

    #[inline]
    pub fn bytes(&mut self, address: u64, len: usize, access: Access) -> Result<&mut [u8]> {
        let (number, offset) = split(address);
        let Some(Some(allocation)) = self.allocations.get_mut(number) else {
            let reason = || format!("{access:?} at {address:#x}, where nothing is allocated");
            let pinned = pinned_bytes(&mut self.pinned, address, len);
            return pinned.ok_or_else(|| Status::ILLEGAL_ADDRESS.because(reason()));
        };
        let position = self.accessor.position;
        if !allocation.checked.is_some_and(|(last, most)| last == position && access <= most) {
            allocation.admit(&self.accessor, access)?;
        }
        let size = allocation.bytes.len();
        allocation.bytes.get_mut(offset..offset + len).ok_or_else(|| {
            let reason =
                format!("{access:?} of {len} bytes at {offset} is out of bounds of {size}");
            Status::ILLEGAL_ADDRESS.because(reason)
        })
    }

    pub fn read(&mut self, address: u64, len: usize) -> Result<Vec<u8>> {
        Ok(self.bytes(address, len, Access::Read)?.to_vec())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.bytes(address, bytes.len(), Access::Write)?.copy_from_slice(bytes);
        Ok(())
    }
}

impl Allocation {
    /// A race is found whichever of its two sides happens to run first.
    #[cold]
    fn admit(&mut self, accessor: &Accessor, access: Access) -> Result<()> {
        let Accessor { gpu, position, clock } = accessor;
        if *gpu != self.gpu {
            let reason = format!("GPU {gpu} uses the memory of GPU {}", self.gpu);
            return Err(Status::ILLEGAL_ADDRESS.because(reason));
        }
        let reads = self.reads.iter().filter(|_| access == Access::Write);
        if let Some(other) = self.last_write.iter().chain(reads).find(|&&it| !clock.follows(it)) {
            return Err(Status::LAUNCH_FAILED.because(format!(
                "{access:?} by stream {} races with stream {}: a wait is missing",
                position.stream, other.stream
            )));
        }
        match access {
            Access::Read => {
                self.reads.retain(|read| read.stream != position.stream);
                self.reads.push(*position);
            }
            Access::Write => (self.last_write, self.reads) = (Some(*position), Vec::new()),
        }
        self.checked = Some((*position, access));
        Ok(())
    }
}
