//! The GPUs that are pretended, as the environment describes them.

use std::env;
use std::sync::LazyLock;

const GPUS: usize = 4;
pub const TOTAL_BYTES: usize = 24 << 30;

pub struct Machine {
    /// The physical number of each visible GPU.
    pub visible: Vec<usize>,
    pub capability: [u32; 2],
    /// What other processes leave of each GPU's memory.
    pub free_bytes: usize,
    pub compiles_ptx: bool,
}

pub static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let number = |name: &str| env::var(name).ok().map(|text| text.parse::<usize>().expect(name));
    let visible = match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => {
            list.split(',').map_while(|gpu| gpu.parse().ok().filter(|&gpu| gpu < GPUS)).collect()
        }
        Err(_) => (0..GPUS).collect(),
    };
    // Of the supported GPUs, 8.6 has the least shared memory.
    let capability = number("STAND_IN_CAPABILITY").unwrap_or(86) as u32;
    Machine {
        visible,
        capability: [capability / 10, capability % 10],
        free_bytes: number("STAND_IN_FREE_MIB").map_or(TOTAL_BYTES, |mib| mib << 20),
        compiles_ptx: number("CUDA_DISABLE_PTX_JIT") != Some(1),
    }
});

impl Machine {
    /// The most that a block can ask for.
    pub fn shared_bytes(&self) -> usize {
        match self.capability {
            [8, 0] => 163 << 10,
            [9 | 10, _] => 227 << 10,
            _ => 99 << 10,
        }
    }
}
