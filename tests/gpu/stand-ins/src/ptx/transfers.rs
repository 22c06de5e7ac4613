//! Loads, stores and asynchronous copies. There are no atomics: they would make runs differ.

use super::lanes::{ALL_LANES, Action, Context, LANES, Lanes, Register, lanes_in};
use super::operands::{Address, Names};
use super::spaces::{PendingCopy, Space};
use super::syntax::{bytes_of, literal};
use crate::memory::{Access, POISON};

impl Address {
    #[inline]
    pub fn in_lanes(self, registers: &[Lanes]) -> Lanes {
        registers[self.0].map(|base| base.wrapping_add(self.1))
    }
}

pub fn decode(opcode: &[&str], operands: &[&str], names: &mut Names) -> Option<Action> {
    match (opcode, operands) {
        (["ld", modifiers @ .., kind], [targets, address]) => {
            let (space, address) = (space_of(modifiers)?, names.address(address)?);
            let load =
                [load::<1>, load::<2>, load::<4>, load::<8>][bytes_of(kind)?.ilog2() as usize];
            Some(load(space, address, names.vector(targets)?, kind.starts_with('s')))
        }
        (["st", modifiers @ .., kind], [address, sources]) => {
            let stores = [store::<1>, store::<2>, store::<4>, store::<8>];
            let store = stores[bytes_of(kind)?.ilog2() as usize];
            Some(store(space_of(modifiers)?, names.address(address)?, names.vector(sources)?))
        }
        (["cp", "async", "ca" | "cg", "shared", "global"], [target, source, len, valid]) => {
            let (target, source) = (names.address(target)?, names.address(source)?);
            Some(start_copy(target, source, literal(len)? as usize, names.register(valid)?))
        }
        (["cp", "async", "wait_all"], []) => Some(finish_copies()),
        _ => None,
    }
}

fn space_of(modifiers: &[&str]) -> Option<Space> {
    let mut meaningful = modifiers.iter().filter(|it| !["v2", "v4", "nc", "volatile"].contains(it));
    let space = meaningful.next().map_or(Some(Space::Generic), |name| Space::named(name));
    space.filter(|_| meaningful.next().is_none())
}

fn load<const BYTES: usize>(
    space: Space,
    address: Address,
    targets: Vec<Register>,
    is_signed: bool,
) -> Action {
    let value = move |bytes: &[u8; BYTES]| {
        let mut word = [if is_signed && bytes[BYTES - 1] >= 0x80 { 0xff } else { 0 }; 8];
        word[..BYTES].copy_from_slice(bytes);
        u64::from_le_bytes(word)
    };
    Box::new(move |Context { registers, spaces }, mask| {
        let (len, addresses) = (BYTES * targets.len(), address.in_lanes(registers));
        // Parameters, sizes and strides are loaded often, and alike by all lanes.
        let is_uniform = !matches!(space, Space::Generic | Space::Local)
            && mask == ALL_LANES
            && addresses.iter().fold(0, |apart, own| apart | own ^ addresses[0]) == 0;
        let mask = if is_uniform { 1 } else { mask };
        spaces.for_each_lane(space, mask, &addresses, len, Access::Read, |lane, bytes| {
            for (&target, bytes) in targets.iter().zip(bytes.as_chunks().0) {
                match is_uniform {
                    true => registers[target] = [value(bytes); LANES],
                    false => registers[target][lane] = value(bytes),
                }
            }
        })
    })
}

fn store<const BYTES: usize>(space: Space, address: Address, sources: Vec<Register>) -> Action {
    Box::new(move |Context { registers, spaces }, mask| {
        let (len, addresses) = (BYTES * sources.len(), address.in_lanes(registers));
        spaces.for_each_lane(space, mask, &addresses, len, Access::Write, |lane, bytes| {
            for (&source, bytes) in sources.iter().zip(bytes.as_chunks_mut::<BYTES>().0) {
                bytes.copy_from_slice(&registers[source][lane].to_le_bytes()[..BYTES]);
            }
        })
    })
}

/// The worst that hardware may do: the old bytes go at once, and the new ones come at the last
/// moment. Even a source of which no byte is `valid` has to exist.
fn start_copy(target: Address, source: Address, len: usize, valid: Register) -> Action {
    Box::new(move |Context { registers, spaces }, mask| {
        let [targets, sources] = [target, source].map(|address| address.in_lanes(registers));
        for lane in lanes_in(mask) {
            let (target, source) = (targets[lane], sources[lane]);
            let mut bytes = spaces.bytes(Space::Global, lane, source, len, Access::Read)?.to_vec();
            bytes[len.min(registers[valid][lane] as u32 as usize)..].fill(0);
            spaces.bytes(Space::Shared, lane, target, len, Access::Write)?.fill(POISON);
            spaces.copies.push(PendingCopy { lane, target, bytes });
        }
        Ok(())
    })
}

fn finish_copies() -> Action {
    Box::new(|Context { spaces, .. }, mask| {
        let own = Vec::from_iter(spaces.copies.extract_if(.., |copy| mask >> copy.lane & 1 == 1));
        for PendingCopy { lane, target, bytes } in own {
            let target = spaces.bytes(Space::Shared, lane, target, bytes.len(), Access::Write)?;
            target.copy_from_slice(&bytes);
        }
        Ok(())
    })
}
