//! Moves and conversions between registers.

use std::array::from_fn;

use super::lanes::{Action, Lanes, Operands, Register};
use super::operands::Names;
use super::spaces::Space;
use super::syntax::bytes_of;

pub fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// To the nearest, and to even.
pub fn round_to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    if x.is_nan() { 0x7fff } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

pub fn round_to_f32(rounding: &str) -> Option<fn(f64) -> f32> {
    fn down(x: f64) -> f32 {
        if f64::from(x as f32) > x { (x as f32).next_down() } else { x as f32 }
    }
    Some(match rounding {
        "rn" => |x| x as f32,
        "rm" => down,
        "rp" => |x| -down(-x),
        "rz" => |x| down(x.abs()).copysign(x as f32),
        _ => return None,
    })
}

fn round_to_whole(rounding: &str) -> Option<fn(f64) -> f64> {
    Some(match rounding {
        "rni" => f64::round_ties_even,
        "rmi" => f64::floor,
        "rpi" => f64::ceil,
        "rzi" => f64::trunc,
        _ => return None,
    })
}

/// Runs `$body` with `$alias` as the type that `$kind` names, if that is one of those listed.
macro_rules! typed {
    ($kind:expr, $alias:ident in integers, $body:expr) => {
        typed!($kind, $alias in ["u8" u8, "u16" u16, "u32" u32, "u64" u64,
            "s8" i8, "s16" i16, "s32" i32, "s64" i64], $body)
    };
    ($kind:expr, $alias:ident in floats, $body:expr) => {
        typed!($kind, $alias in ["f32" f32, "f64" f64], $body)
    };
    ($kind:expr, $alias:ident in [$($name:literal $type:ty),*], $body:expr) => {
        match $kind {
            $($name => {
                type $alias = $type;
                $body
            })*
            _ => None,
        }
    };
}

pub fn decode(opcode: &[&str], operands: &[&str], names: &mut Names) -> Option<Action> {
    if let (["mov", kind], [target, source]) = (opcode, operands)
        && (target.starts_with('{') || source.starts_with('{'))
    {
        return repack(bytes_of(kind)?, names.vector(target)?, names.vector(source)?);
    }
    let on = Operands(operands, names);
    match *opcode {
        ["mov", _] => on.unary(|a: u64| a),
        ["cvta", space, "u64"] => {
            let window = Space::named(space)?.window();
            on.unary(move |a: u64| a.wrapping_add(window))
        }
        ["cvta", "to", space, "u64"] => {
            let window = Space::named(space)?.window();
            on.unary(move |a: u64| a.wrapping_sub(window))
        }
        ["cvt", "rn", "bf16", "f32"] => on.unary(round_to_bf16),
        ["cvt", "rn", "bf16x2", "f32"] => on.binary(|high, low| {
            u32::from(round_to_bf16(high)) << 16 | u32::from(round_to_bf16(low))
        }),
        ["cvt", "f32", "bf16"] => on.unary(widen_bf16),
        ["cvt", "f64", "f32"] => on.unary(|a: f32| f64::from(a)),
        ["cvt", "rn", "f32", "f64"] => on.unary(|a: f64| a as f32),
        ["cvt", "sat", "f32", "f32"] => on.unary(|a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 }),
        ["cvt", "rn", to, from] => {
            typed!(from, From in integers, typed!(to, To in floats, on.unary(|a: From| a as To)))
        }
        ["cvt", rounding, to @ ("f32" | "f64"), from] if to == from => {
            let round = round_to_whole(rounding)?;
            typed!(to, Both in floats, on.unary(move |a: Both| round(a as _) as Both))
        }
        ["cvt", rounding, to, from] => {
            let round = round_to_whole(rounding)?;
            typed!(from, From in floats, {
                typed!(to, To in integers, on.unary(move |a: From| round(a as _) as To))
            })
        }
        ["cvt", to, from] => {
            typed!(from, From in integers, typed!(to, To in integers, on.unary(|a: From| a as To)))
        }
        _ => None,
    }
}

/// Joins registers into one of `bytes`, or splits one. The first part is the lowest.
fn repack(bytes: usize, targets: Vec<Register>, sources: Vec<Register>) -> Option<Action> {
    let [target_bits, source_bits] = [&targets, &sources].map(|parts| 8 * bytes / parts.len());
    let source_mask = u64::MAX >> (64 - source_bits);
    Some(Box::new(move |context, mask| {
        let whole: Lanes = from_fn(|lane| {
            let parts = sources.iter().map(|&source| context.registers[source][lane] & source_mask);
            parts.zip((0..).step_by(source_bits)).map(|(part, shift)| part << shift).sum()
        });
        for (&target, shift) in targets.iter().zip((0..).step_by(target_bits)) {
            context.write(target, mask, whole.map(|word| word >> shift));
        }
        Ok(())
    }))
}
