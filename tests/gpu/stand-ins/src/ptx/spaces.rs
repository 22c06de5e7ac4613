//! PTX's state spaces, as one warp sees them.

use super::lanes::{LANES, Lanes, Mask, lanes_in};
use crate::error::{Result, Status};
use crate::memory::{Access, Memory};

/// Shared addresses lie far apart, so that neither kind runs over into the other.
pub const STATIC_SHARED: u64 = 1 << 10;
pub const DYNAMIC_SHARED: u64 = 1 << 20;
/// A generic address in one of these spaces is this far above its address within the space.
const SHARED_WINDOW: u64 = 1 << 60;
const LOCAL_WINDOW: u64 = 1 << 61;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Parameter,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" | "const" => Self::Global,
            "shared" => Self::Shared,
            "local" => Self::Local,
            "param" => Self::Parameter,
            _ => return None,
        })
    }

    pub fn window(self) -> u64 {
        match self {
            Self::Shared => SHARED_WINDOW,
            Self::Local => LOCAL_WINDOW,
            _ => 0,
        }
    }
}

/// A `cp.async` that has not been waited for.
pub struct PendingCopy {
    pub lane: usize,
    pub target: u64,
    pub bytes: Vec<u8>,
}

pub struct Spaces<'a> {
    pub global: &'a mut Memory,
    /// The static part, and the dynamic one.
    pub shared: &'a mut [Vec<u8>; 2],
    /// An equal part for each lane.
    pub local: &'a mut [u8],
    pub arguments: &'a mut [u8],
    pub copies: &'a mut Vec<PendingCopy>,
}

impl Spaces<'_> {
    /// An access must be aligned to its own size.
    pub fn bytes(
        &mut self,
        space: Space,
        lane: usize,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<&mut [u8]> {
        if !address.is_multiple_of(len as u64) {
            let reason = format!("{access:?} of {len} bytes at {address:#x} is not aligned");
            return Err(Status::MISALIGNED_ADDRESS.because(reason));
        }
        self.span(space, lane, address, len, access)
    }

    /// Gives `visit` the bytes of each lane. Most often one look finds that all are in bounds.
    #[inline(always)]
    pub fn for_each_lane(
        &mut self,
        space: Space,
        mask: Mask,
        addresses: &Lanes,
        len: usize,
        access: Access,
        mut visit: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let (mut low, mut high, mut bits) = (u64::MAX, 0, 0);
        for address in lanes_in(mask).map(|lane| addresses[lane]) {
            (low, high, bits) = (low.min(address), high.max(address), bits | address);
        }
        let is_plain = !matches!(space, Space::Generic | Space::Local) && high - low < 1 << 32;
        if is_plain
            && bits.is_multiple_of(len as u64)
            && let Ok(all) = self.span(space, 0, low, (high - low) as usize + len, access)
        {
            for lane in lanes_in(mask) {
                visit(lane, &mut all[(addresses[lane] - low) as usize..][..len]);
            }
            return Ok(());
        }
        lanes_in(mask).try_for_each(|lane| {
            self.bytes(space, lane, addresses[lane], len, access).map(|own| visit(lane, own))
        })
    }

    fn span(
        &mut self,
        space: Space,
        lane: usize,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<&mut [u8]> {
        let (space, address) = match (space, address & (SHARED_WINDOW | LOCAL_WINDOW)) {
            (Space::Generic, SHARED_WINDOW) => (Space::Shared, address - SHARED_WINDOW),
            (Space::Generic, LOCAL_WINDOW) => (Space::Local, address - LOCAL_WINDOW),
            _ => (space, address),
        };
        // Shared addresses are computed in 32 bits.
        let short = u64::from(address as u32);
        let (all, offset) = match space {
            Space::Generic | Space::Global => return self.global.bytes(address, len, access),
            Space::Shared if short >= DYNAMIC_SHARED => {
                (&mut *self.shared[1], short - DYNAMIC_SHARED)
            }
            Space::Shared => (&mut *self.shared[0], short.wrapping_sub(STATIC_SHARED)),
            Space::Local => {
                let each = self.local.len() / LANES;
                (&mut self.local[lane * each..][..each], address)
            }
            Space::Parameter => (&mut *self.arguments, address),
        };
        let size = all.len();
        all.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..len)).ok_or_else(|| {
            Status::ILLEGAL_ADDRESS.because(format!(
                "{access:?} of {len} bytes at {} is out of bounds of {size} in {space:?} memory",
                offset as i64
            ))
        })
    }
}
