//! Arithmetic, logic and comparisons. What hardware approximates is rounded correctly here.

use super::conversion::round_to_f32;
use super::lanes::{Action, Operands, Value};
use super::operands::Names;

macro_rules! integers {
    ($opcode:expr, $on:expr, $type:ty, $wide:ty) => {{
        const BITS: u32 = <$type>::BITS;
        let wide = |a: $type, b: $type| <$wide>::from(a) * <$wide>::from(b);
        match $opcode {
            ["add"] => $on.binary(<$type>::wrapping_add),
            ["sub"] => $on.binary(<$type>::wrapping_sub),
            ["neg"] => $on.unary(<$type>::wrapping_neg),
            ["abs"] => $on.unary(|a: $type| a.max(a.wrapping_neg())),
            ["min"] => $on.binary(<$type>::min),
            ["max"] => $on.binary(<$type>::max),
            ["mul", "lo"] => $on.binary(<$type>::wrapping_mul),
            ["mul", "hi"] => $on.binary(move |a, b| (wide(a, b) >> BITS) as $type),
            ["mul", "wide"] => $on.binary(move |a, b| wide(a, b) as u64),
            ["mad", "lo"] => $on.ternary(|a: $type, b, c| a.wrapping_mul(b).wrapping_add(c)),
            ["mad", "wide"] => $on.ternary(move |a, b, c| (wide(a, b) as u64).wrapping_add(c)),
            ["div"] => $on.binary(|a: $type, b| a.checked_div(b).unwrap_or(!0)),
            ["rem"] => $on.binary(|a: $type, b| a.checked_rem(b).unwrap_or(!0)),
            ["shl"] => $on.binary(<$type>::unbounded_shl),
            ["shr"] => $on.binary(<$type>::unbounded_shr),
            ["clz"] => $on.unary(<$type>::leading_zeros),
            ["popc"] => $on.unary(<$type>::count_ones),
            ["bfi"] => $on.quaternary(|field: $type, into: $type, start: u8, len: u8| {
                let bits = (!<$type>::unbounded_shl(!0, len.into())).unbounded_shl(start.into());
                into & !bits | field.unbounded_shl(start.into()) & bits
            }),
            ["setp", relation] => compare::<$type>(relation, $on, u64::from),
            _ => None,
        }
    }};
}

macro_rules! floats {
    ($opcode:expr, $on:expr, $type:ty) => {{
        let flushed = |x: $type| if x.is_subnormal() { <$type>::copysign(0.0, x) } else { x };
        match $opcode {
            ["add"] | ["add", "rn"] => $on.binary(|a: $type, b: $type| a + b),
            ["sub"] | ["sub", "rn"] => $on.binary(|a: $type, b: $type| a - b),
            ["mul"] | ["mul", "rn"] => $on.binary(|a: $type, b: $type| a * b),
            ["div", "rn" | "approx" | "full"] => $on.binary(|a: $type, b: $type| a / b),
            ["fma", "rn"] => $on.ternary(<$type>::mul_add),
            ["neg"] => $on.unary(|a: $type| -a),
            ["abs"] => $on.unary(<$type>::abs),
            ["min"] => $on.binary(<$type>::min),
            ["max"] => $on.binary(<$type>::max),
            ["copysign"] => $on.binary(|sign, size: $type| size.copysign(sign)),
            ["sqrt", "rn" | "approx"] => $on.unary(<$type>::sqrt),
            ["rsqrt", "approx"] => $on.unary(|a: $type| a.sqrt().recip()),
            ["rcp", "rn" | "approx"] => $on.unary(<$type>::recip),
            ["rcp", "approx", "ftz"] => $on.unary(move |a| flushed(flushed(a).recip())),
            ["ex2", "approx"] => $on.unary(<$type>::exp2),
            ["ex2", "approx", "ftz"] => $on.unary(move |a: $type| flushed(a.exp2())),
            ["lg2", "approx"] => $on.unary(<$type>::log2),
            ["setp", relation] => compare::<$type>(relation, $on, u64::from),
            ["set", relation, "f32"] => compare::<$type>(relation, $on, |it| f32::from(it).word()),
            _ => None,
        }
    }};
}

pub fn decode(opcode: &[&str], operands: &[&str], names: &mut Names) -> Option<Action> {
    let ((kind, opcode), on) = (opcode.split_last()?, Operands(operands, names));
    match (opcode, *kind) {
        (["and"], _) => on.binary(|a: u64, b: u64| a & b),
        (["or"], _) => on.binary(|a: u64, b: u64| a | b),
        (["xor"], _) => on.binary(|a: u64, b: u64| a ^ b),
        (["not"], _) => on.unary(|a: u64| !a),
        (["selp"], _) => on.ternary(|a: u64, b: u64, first: bool| if first { a } else { b }),
        (["prmt"], "b32") => on.ternary(permute),
        (["fma", rounding @ ("rm" | "rp" | "rz")], "f32") => {
            let round = round_to_f32(rounding)?;
            on.ternary(move |a: f32, b: f32, c: f32| {
                round(f64::from(a).mul_add(b.into(), c.into()))
            })
        }
        (["add", rounding @ ("rm" | "rp" | "rz")], "f32") => {
            let round = round_to_f32(rounding)?;
            on.binary(move |a: f32, b: f32| round(f64::from(a) + f64::from(b)))
        }
        (_, "f32") => floats!(opcode, on, f32),
        (_, "f64") => floats!(opcode, on, f64),
        (_, "s16") => integers!(opcode, on, i16, i32),
        (_, "s32") => integers!(opcode, on, i32, i64),
        (_, "s64") => integers!(opcode, on, i64, i128),
        (_, "u16" | "b16") => integers!(opcode, on, u16, u32),
        (_, "u32" | "b32") => integers!(opcode, on, u32, u64),
        (_, "u64" | "b64") => integers!(opcode, on, u64, u128),
        _ => None,
    }
}

/// Each of four nibbles chooses one of the eight bytes, or with its top bit that byte's sign.
fn permute(low: u32, high: u32, choices: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
        let byte = bytes[(choices >> shift & 7) as usize];
        if choices >> shift & 8 == 0 { byte } else { (byte.cast_signed() >> 7).cast_unsigned() }
    }))
}

/// A relation that ends in `u` also holds if either number is NaN.
fn compare<T: Value + PartialOrd>(
    relation: &str,
    on: Operands,
    result: impl Fn(bool) -> u64 + Send + Sync + 'static,
) -> Option<Action> {
    let [less, equal, greater] = match relation.trim_end_matches('u') {
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" | "lo" => [true, false, false],
        "le" | "ls" => [true, true, false],
        "gt" | "hi" => [false, false, true],
        "ge" | "hs" => [false, true, true],
        "num" => [true; 3],
        "nan" => [false; 3],
        _ => return None,
    };
    let unordered = relation.ends_with('u') || relation == "nan";
    on.binary(move |a: T, b: T| {
        let (is_less, is_equal, is_greater) = (a < b, a == b, a > b);
        let is_unordered = !(is_less | is_equal | is_greater);
        result(less & is_less | equal & is_equal | greater & is_greater | unordered & is_unordered)
    })
}
