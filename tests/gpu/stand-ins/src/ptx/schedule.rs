//! Runs a grid: a block at a time, and each of its warps as far ahead as barriers allow. The order
//! of the warps changes from block to block, so that a missing barrier gives wrong numbers.

use std::array::from_fn;
use std::cell::RefCell;

use super::lanes::{ALL_LANES, Context, LANES, Lanes, Mask};
use super::spaces::{PendingCopy, Spaces};
use super::{Effect, Geometry, Kernel};
use crate::error::{Result, Status};
use crate::memory::{Memory, POISON};

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Group {
    next: usize,
    mask: Mask,
    /// For the rest of its warp.
    is_waiting: bool,
}

#[derive(Default)]
struct Warp {
    registers: Vec<Lanes>,
    local: Vec<u8>,
    copies: Vec<PendingCopy>,
    /// Of the lanes that have not ended.
    groups: Vec<Group>,
}

thread_local! {
    /// Kept, because a large kernel's registers take megabytes.
    static WARPS: RefCell<Vec<Warp>> = RefCell::default();
}

fn coordinates(number: u64, [across, down, _]: [u32; 3]) -> [u64; 3] {
    let (across, down) = (u64::from(across), u64::from(down));
    [number % across, number / across % down, number / across / down]
}

impl Kernel {
    pub fn run(&self, geometry: &Geometry, arguments: &[u8], global: &mut Memory) -> Result<()> {
        let Geometry { grid, block, shared_bytes } = *geometry;
        let threads = block.iter().product::<u32>() as usize;
        let thread_ids: Vec<[Lanes; 3]> =
            Vec::from_iter((0..threads).step_by(LANES).map(|first| {
                let ids: [_; LANES] = from_fn(|lane| coordinates((first + lane) as u64, block));
                from_fn(|axis| ids.map(|id| id[axis]))
            }));
        let mut shared = [self.static_shared_bytes, shared_bytes].map(|len| vec![0; len]);
        let mut arguments = arguments.to_vec();

        WARPS.with_borrow_mut(|warps| {
            // Without barriers, each warp runs to its end and leaves its registers to the next.
            let at_once = if self.has_barrier { thread_ids.len() } else { 1 };
            warps.resize_with(warps.len().max(at_once), Warp::default);
            warps[..at_once].iter_mut().for_each(|warp| self.prepare(warp, geometry));

            let mut order = Vec::from_iter(0..thread_ids.len());
            for number in 0..grid.map(u64::from).iter().product() {
                let block_id = coordinates(number, grid);
                shared.iter_mut().for_each(|part| part.fill(POISON));
                for together in order.chunks(at_once) {
                    for (warp, &own) in warps.iter_mut().zip(together) {
                        warp.begin(&thread_ids[own], block_id, threads - own * LANES);
                    }
                    self.run_warps(&mut warps[..at_once], global, &mut shared, &mut arguments)
                        .map_err(|error| error.within(&format!("block {block_id:?}")))?;
                }
                order.reverse();
            }
            Ok(())
        })
    }

    fn prepare(&self, warp: &mut Warp, Geometry { grid, block, .. }: &Geometry) {
        warp.registers.resize(warp.registers.len().max(self.registers), [0; LANES]);
        warp.local.resize(self.local_bytes * LANES, 0);
        let sizes = (3..6).zip(block).chain((9..12).zip(grid)).map(|(at, &size)| (at, size.into()));
        for (register, value) in self.constants.iter().copied().chain(sizes) {
            warp.registers[register] = [value; LANES];
        }
    }

    fn run_warps(
        &self,
        warps: &mut [Warp],
        global: &mut Memory,
        shared: &mut [Vec<u8>; 2],
        arguments: &mut [u8],
    ) -> Result<()> {
        loop {
            let mut stops = Vec::new();
            for Warp { registers, local, copies, groups } in &mut *warps {
                let spaces = Spaces { global, shared, local, arguments, copies };
                let stop = self.run_warp(&mut Context { registers, spaces }, groups)?;
                stops.extend((!stops.contains(&stop)).then_some(stop));
            }
            match stops[..] {
                [None] => return Ok(()),
                [Some(_)] => {}
                _ => return Err(Status::LAUNCH_FAILED.because("not all threads reach a barrier")),
            }
        }
    }

    /// Up to the barrier that it returns, or to its end. The lanes that are furthest behind go
    /// first, which is how they meet again after a branch.
    fn run_warp(&self, context: &mut Context, groups: &mut Vec<Group>) -> Result<Option<usize>> {
        while !groups.is_empty() {
            groups.sort_unstable_by_key(|group| group.next);
            groups.dedup_by(|other, kept| {
                let is_same = other.next == kept.next;
                if is_same {
                    (kept.mask, kept.is_waiting) = (kept.mask | other.mask, false);
                }
                is_same
            });
            let is_alone = groups.len() == 1;
            let Some(place) = groups.iter().position(|group| is_alone || !group.is_waiting) else {
                let reason = "a warp diverged at a barrier, a shuffle or a matrix instruction";
                return Err(Status::ILLEGAL_INSTRUCTION.because(reason));
            };
            let Group { mut next, mut mask, .. } = groups.remove(place);
            let meeting = groups.get(place).map_or(usize::MAX, |group| group.next);

            let is_waiting = loop {
                if next >= meeting {
                    break false;
                }
                let instruction = &self.instructions[next];
                let active = mask
                    & instruction.guard.map_or(ALL_LANES, |(predicate, expected)| {
                        let bits = context.registers[predicate].iter().enumerate();
                        let holds = bits.fold(0, |holds, (lane, word)| holds | (word & 1) << lane);
                        (if expected { holds } else { !holds }) as Mask
                    });
                match &instruction.effect {
                    Effect::WarpWide(_) | Effect::Barrier if !is_alone => break true,
                    _ if active == 0 => next += 1,
                    Effect::EachLane(action) | Effect::WarpWide(action) => {
                        action(context, active).map_err(|error| error.within(&instruction.text))?;
                        next += 1;
                    }
                    Effect::Branch(target) if active == mask => next = *target,
                    Effect::Branch(target) => {
                        groups.push(Group { next: *target, mask: active, is_waiting: false });
                        (next, mask) = (next + 1, mask & !active);
                        break false;
                    }
                    Effect::Barrier => {
                        groups.push(Group { next: next + 1, mask, is_waiting: false });
                        return Ok(Some(next));
                    }
                    Effect::Exit => {
                        (next, mask) = (next + 1, mask & !active);
                        break false;
                    }
                }
            };
            groups.extend((mask != 0).then_some(Group { next, mask, is_waiting }));
        }
        Ok(None)
    }
}

impl Warp {
    /// The registers are in the order of `operands::SPECIAL`.
    fn begin(&mut self, thread_ids: &[Lanes; 3], block_id: [u64; 3], threads_left: usize) {
        self.registers[..3].copy_from_slice(thread_ids);
        self.registers[6..9].copy_from_slice(&block_id.map(|id| [id; LANES]));
        self.local.fill(POISON);
        self.copies.clear();
        let mask = ALL_LANES >> LANES.saturating_sub(threads_left);
        self.groups.clear();
        self.groups.push(Group { next: 0, mask, is_waiting: false });
    }
}
