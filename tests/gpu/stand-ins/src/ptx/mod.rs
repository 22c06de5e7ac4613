//! An interpreter for PTX. Each instruction becomes a closure that works on a whole warp.
//!
//! An instruction that it does not know is a fault that names it. Most are one line in
//! `arithmetic.rs`.

mod arithmetic;
mod conversion;
mod lanes;
mod lifetimes;
mod loading;
mod operands;
mod schedule;
mod spaces;
mod syntax;
mod transfers;
mod warp_wide;

use std::ops::Range;

pub use self::conversion::{round_to_bf16, widen_bf16};
use self::lanes::{Action, Register};
pub use self::syntax::initial_value;

pub struct Kernel {
    /// Where each lies among the arguments.
    pub parameters: Vec<Range<usize>>,
    pub most_threads: Option<u32>,
    pub static_shared_bytes: usize,
    local_bytes: usize,
    registers: usize,
    /// Immediates and the addresses of variables are registers that nothing writes to.
    constants: Vec<(Register, u64)>,
    instructions: Vec<Instruction>,
    has_barrier: bool,
}

#[derive(Clone, Copy)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: usize,
}

struct Instruction {
    /// A predicate, and the value that it must have.
    guard: Option<(Register, bool)>,
    effect: Effect,
    text: String,
}

enum Effect {
    EachLane(Action),
    /// It waits for all lanes of the warp that have not ended.
    WarpWide(Action),
    Branch(usize),
    Barrier,
    Exit,
}
