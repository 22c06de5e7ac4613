//! How parameters lie in flat buffers. A buffer is what ranks divide and send.

use std::ops::Range;

use recipec_plan::lower;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Model;

/// Every parameter, and every rank's part, starts at a multiple of this: tensor cores want it.
const ALIGNMENT: usize = 64;

/// The trained or the frozen parameters of one block, or of what lies between blocks.
pub(super) struct Layout {
    pub block: Option<usize>,
    pub is_trained: bool,
    pub members: Vec<(ParameterSpec, Range<usize>)>,
    /// With the zeros that fill gaps and make the ranks' parts equal.
    pub len: usize,
}

/// The members and their order do not depend on `ranks`, so checkpoints do not either.
pub(super) fn layouts(model: &Model, ranks: usize) -> Vec<Layout> {
    let mut layouts = Vec::new();
    for run in lower(model).parameters.chunk_by(|a, b| a.block == b.block) {
        for is_trained in [true, false] {
            let (mut members, mut end) = (Vec::new(), 0_usize);
            for spec in run.iter().filter(|spec| spec.is_trained == is_trained && !spec.is_buffer) {
                let start = end.next_multiple_of(ALIGNMENT);
                end = start + spec.elements() as usize;
                members.push((spec.clone(), start..end));
            }
            let len = end.next_multiple_of(ALIGNMENT * ranks);
            if len > 0 {
                layouts.push(Layout { block: run[0].block, is_trained, members, len });
            }
        }
    }
    layouts
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}
