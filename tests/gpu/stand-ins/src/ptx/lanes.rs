//! A warp's registers, and instructions that compute each lane's result from its own operands.

use std::iter::successors;

use super::operands::Names;
use super::spaces::Spaces;
use crate::error::Result;

pub const LANES: usize = 32;
pub const ALL_LANES: Mask = Mask::MAX;

/// A bit for each lane.
pub type Mask = u32;
pub type Register = usize;
/// A value of any type is in the low bits, and reading ignores the others.
pub type Lanes = [u64; LANES];
pub type Action = Box<dyn Fn(&mut Context, Mask) -> Result<()> + Send + Sync>;

/// All that a warp can reach.
pub struct Context<'a> {
    pub registers: &'a mut [Lanes],
    pub spaces: Spaces<'a>,
}

impl Context<'_> {
    #[inline(always)]
    pub fn write(&mut self, target: Register, mask: Mask, values: Lanes) {
        let register = &mut self.registers[target];
        if mask == ALL_LANES {
            return *register = values;
        }
        for (lane, (word, value)) in register.iter_mut().zip(values).enumerate() {
            let taken = (u64::from(mask) >> lane & 1).wrapping_neg();
            *word = value & taken | *word & !taken;
        }
    }
}

pub fn lanes_in(mask: Mask) -> impl Iterator<Item = usize> {
    let without_first = |rest: &Mask| Some(rest & (rest - 1)).filter(|&rest| rest != 0);
    let masks = successors(Some(mask).filter(|&mask| mask != 0), without_first);
    masks.map(|rest| rest.trailing_zeros() as usize % LANES)
}

pub trait Value: Copy + 'static {
    fn from_word(word: u64) -> Self;
    fn word(self) -> u64;
}

macro_rules! values {
    ($($type:ty: $from:expr, $to:expr;)*) => {$(
        impl Value for $type {
            #[inline]
            fn from_word(word: u64) -> Self {
                let from: fn(u64) -> Self = $from;
                from(word)
            }

            #[inline]
            fn word(self) -> u64 {
                let to: fn(Self) -> u64 = $to;
                to(self)
            }
        }
    )*};
}

values! {
    bool: |word| word & 1 == 1, u64::from;
    u8: |word| word as _, u64::from;
    u16: |word| word as _, u64::from;
    u32: |word| word as _, u64::from;
    u64: |word| word, |x| x;
    i8: |word| word as _, |x| x as _;
    i16: |word| word as _, |x| x as _;
    i32: |word| word as _, |x| x as _;
    i64: |word| word as _, |x| x as _;
    f32: |word| f32::from_bits(word as _), |x| x.to_bits().into();
    f64: f64::from_bits, f64::to_bits;
}

/// The operands of an instruction whose target comes first.
pub struct Operands<'a, 'b>(pub &'a [&'a str], pub &'a mut Names<'b>);

/// Lanes that are not active compute too, on whatever they hold, so `$f` must not panic.
macro_rules! elementwise {
    ($($name:ident($($source:ident: $type:ident),*);)*) => {
        impl Operands<'_, '_> {$(
            pub fn $name<$($type: Value,)* Out: Value>(
                self,
                f: impl Fn($($type),*) -> Out + Send + Sync + 'static,
            ) -> Option<Action> {
                let [target, $($source),*] = self.1.registers(self.0)?;
                Some(Box::new(move |context, mask| {
                    $(let $source = &context.registers[$source];)*
                    let mut values = [0; LANES];
                    for (lane, value) in values.iter_mut().enumerate() {
                        *value = f($($type::from_word($source[lane])),*).word();
                    }
                    context.write(target, mask, values);
                    Ok(())
                }))
            }
        )*}
    };
}

elementwise! {
    unary(a: A);
    binary(a: A, b: B);
    ternary(a: A, b: B, c: C);
    quaternary(a: A, b: B, c: C, d: D);
}
