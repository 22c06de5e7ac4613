//! How parameters lie in flat buffers. A buffer is what ranks divide and send.

use std::ops::Range;

use recipec_plan::optimizer_state::{BLOCK, Rule};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Optimizer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Trained(Rule),
    Frozen,
    /// Frozen, and in words instead of numbers.
    Quantized,
}

impl Kind {
    fn of(optimizer: &Optimizer, spec: &ParameterSpec) -> Self {
        let frozen = if spec.nf4.is_some() { Self::Quantized } else { Self::Frozen };
        Rule::of(optimizer, spec).map_or(frozen, Self::Trained)
    }

    pub fn rule(self) -> Option<Rule> {
        if let Self::Trained(rule) = self { Some(rule) } else { None }
    }

    /// Every parameter, and every rank's part, starts at a multiple of this. Tensor cores want
    /// that, and no rank may cut a block of 8-bit moments.
    fn alignment(self) -> usize {
        if self == Self::Trained(Rule::AdamW8bit) { BLOCK } else { 64 }
    }
}

/// The parameters of one kind in one block, or in what lies between blocks.
pub(super) struct Layout {
    pub block: Option<usize>,
    pub kind: Kind,
    pub members: Vec<(ParameterSpec, Range<usize>)>,
    /// With the zeros that fill gaps and make the ranks' parts equal.
    pub len: usize,
}

impl Layout {
    pub fn is_trained(&self) -> bool {
        self.kind.rule().is_some()
    }
}

/// The members and their order do not depend on `ranks`, so checkpoints do not either.
pub(super) fn layouts(specs: &[ParameterSpec], optimizer: &Optimizer, ranks: usize) -> Vec<Layout> {
    let mut layouts = Vec::new();
    for run in specs.chunk_by(|a, b| a.block == b.block) {
        for kind in Rule::ALL.map(Kind::Trained).into_iter().chain([Kind::Frozen, Kind::Quantized])
        {
            let (mut members, mut end) = (Vec::new(), 0_usize);
            for spec in run.iter().filter(|spec| Kind::of(optimizer, spec) == kind) {
                let start = end.next_multiple_of(kind.alignment());
                end = start + spec.nf4.map_or(spec.elements() as usize, |layout| layout.words());
                members.push((spec.clone(), start..end));
            }
            let len = end.next_multiple_of(kind.alignment() * ranks);
            if len > 0 {
                layouts.push(Layout { block: run[0].block, kind, members, len });
            }
        }
    }
    layouts
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}
