//! Instructions that a warp executes as one: shuffles, and those of the tensor cores.

use std::array::from_fn;

use super::conversion::widen_bf16;
use super::lanes::{ALL_LANES, Action, LANES, Lanes, Mask, Register, Value, lanes_in};
use super::operands::{Address, Names};
use super::spaces::Space;
use crate::error::{Result, Status};
use crate::memory::Access;

pub fn decode(opcode: &[&str], operands: &[&str], names: &mut Names) -> Option<Action> {
    match (&*opcode.join("."), operands) {
        ("shfl.sync.bfly.b32", [targets, rest @ ..]) => {
            let (target, flag) = targets.split_once('|').unwrap_or((targets, "%unused0"));
            Some(butterfly(names.registers(&[target, flag])?, names.registers(rest)?))
        }
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16", [targets, rows]) => {
            Some(load_matrices(names.vector(targets)?, names.address(rows)?, false))
        }
        ("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", [targets, rows]) => {
            Some(load_matrices(names.vector(targets)?, names.address(rows)?, true))
        }
        ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", [d, a, b, c]) => {
            let [d, a, b, c] = [d, a, b, c].map(|text| names.vector(text));
            let (d, c) = (d?.try_into().ok()?, c?.try_into().ok()?);
            Some(multiply_add(d, a?.try_into().ok()?, b?.try_into().ok()?, c))
        }
        _ => None,
    }
}

fn require_lanes(mask: Mask, expected: Mask) -> Result<()> {
    let reason = || format!("lanes {mask:#x} take part, and it needs {expected:#x}");
    if mask == expected { Ok(()) } else { Err(Status::ILLEGAL_INSTRUCTION.because(reason())) }
}

fn butterfly([target, flag]: [Register; 2], operands: [Register; 4]) -> Action {
    Box::new(move |context, mask| {
        let [value, apart, limits, members] = operands.map(|operand| &context.registers[operand]);
        lanes_in(mask).try_for_each(|lane| require_lanes(mask, members[lane] as Mask))?;
        let partners: [_; LANES] = from_fn(|lane| {
            let (clamp, segment) = (limits[lane] as usize & 31, limits[lane] as usize >> 8 & 31);
            let partner = lane ^ (apart[lane] as usize & 31);
            (partner <= lane & segment | clamp & !segment).then_some(partner)
        });
        let values = from_fn(|lane| match partners[lane].unwrap_or(lane) {
            source if mask >> source & 1 == 1 => value[source],
            _ => f32::NAN.word(),
        });
        context.write(target, mask, values);
        context.write(flag, mask, partners.map(|partner| partner.is_some().word()));
        Ok(())
    })
}

/// Lanes 8i to 8i + 7 point at the rows of matrix i. A lane gets two neighbours of row lane / 4.
fn load_matrices(targets: Vec<Register>, rows: Address, is_transposed: bool) -> Action {
    Box::new(move |context, mask| {
        require_lanes(mask, ALL_LANES)?;
        let (mut loaded, addresses) = ([[0; 8]; LANES], rows.in_lanes(context.registers));
        let load = |lane: usize, bytes: &mut [u8]| {
            loaded[lane] = from_fn(|column| u16::from_le_bytes(bytes.as_chunks().0[column]));
        };
        context.spaces.for_each_lane(Space::Shared, mask, &addresses, 16, Access::Read, load)?;
        for (&target, matrix) in targets.iter().zip(loaded.as_chunks::<8>().0) {
            let at = |row: usize, column: usize| match is_transposed {
                true => u64::from(matrix[column][row]),
                false => u64::from(matrix[row][column]),
            };
            let pair = |row, column| at(row, column) | at(row, column + 1) << 16;
            context.registers[target] = from_fn(|lane| pair(lane / 4, lane % 4 * 2));
        }
        Ok(())
    })
}

/// An 8 × 8 matrix, of which a lane holds two neighbours in row lane / 4.
fn fragment(register: &Lanes) -> [[f32; 8]; 8] {
    let at = |row: usize, column: usize| register[row * 4 + column / 2] >> (column % 2 * 16);
    from_fn(|row| from_fn(|column| widen_bf16(at(row, column) as u16)))
}

/// d[16 × 8] = a[16 × 16] b[16 × 8] + c. The quarters of `a` go down first, and `b` is transposed.
fn multiply_add(d: [Register; 4], a: [Register; 4], b: [Register; 2], c: [Register; 4]) -> Action {
    Box::new(move |context, mask| {
        require_lanes(mask, ALL_LANES)?;
        let registers = &mut *context.registers;
        let right = b.map(|half| {
            let columns = fragment(&registers[half]);
            from_fn::<[f32; 8], 8, _>(|inner| from_fn(|column| columns[column][inner]))
        });
        let mut sums = [[[0.0_f32; 8]; 8]; 2];
        for (quarter, &register) in a.iter().enumerate() {
            for (sums, row) in sums[quarter % 2].iter_mut().zip(fragment(&registers[register])) {
                for (factor, right) in row.into_iter().zip(&right[quarter / 2]) {
                    *sums = from_fn(|column| factor.mul_add(right[column], sums[column]));
                }
            }
        }
        let results: [Lanes; 4] = from_fn(|i| {
            let sum = |lane: usize| sums[i / 2][lane / 4][lane % 4 * 2 + i % 2];
            from_fn(|lane| (sum(lane) + f32::from_word(registers[c[i]][lane])).word())
        });
        d.into_iter().zip(results).for_each(|(target, result)| registers[target] = result);
        Ok(())
    })
}
