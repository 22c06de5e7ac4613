//! cuRAND. Candle makes a generator for each device. Drawing from it is left out on purpose: all
//! of recipec's randomness is counter-based.

use super::{Out, give};
use crate::error::Status;
use crate::gpu::Call;

fn rand_code(_: Status) -> u32 {
    const PREEXISTING_FAILURE: u32 = 202;
    PREEXISTING_FAILURE
}

export! {
    rand_code;

    fn curandCreateGenerator(generator: Out<usize>, _: u32) {
        give(generator, Call::begin()?.gpu + 1)
    }

    fn curandDestroyGenerator(generator: usize) {
        Call::begin()?.require_own(generator - 1, "generator")
    }

    fn curandSetStream(_: usize, stream: usize) {
        Call::begin()?.stream(stream).map(drop)
    }

    fn curandSetPseudoRandomGeneratorSeed(generator: usize, _: u64) {
        Call::begin()?.require_own(generator - 1, "generator")
    }
}
