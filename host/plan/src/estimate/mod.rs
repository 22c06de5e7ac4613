//! What training will cost, worked out from the description: memory, arithmetic and disk.

mod arithmetic;
mod disk;
mod fit;
mod job;
mod memory;

pub use recipec_graph::{Flops, Load};

pub use self::arithmetic::Arithmetic;
pub use self::disk::Disk;
pub use self::job::{Execution, Graphs, Job, stored_decoder};
pub use self::memory::{LEAST_TRANSIENT_GRADIENT, Memory, cpu_head_rows};
use crate::schema::Parallel;
use crate::wording::parse_byte_size;
use crate::{Code, Problem};

/// What `parallel.memory` says that one device has.
pub fn stated_memory(parallel: &Parallel) -> crate::Result<Option<f64>> {
    let unreadable = |text| {
        Problem::error(Code::InvalidValue, format!("`{text}` is not a size"))
            .at("parallel.memory")
            .hint("give a number and a unit, as in 80GiB or 24GB")
    };
    let bytes = |text: &String| parse_byte_size(text).ok_or_else(|| unreadable(text.clone()));
    Ok(parallel.memory.as_ref().map(bytes).transpose()?)
}
