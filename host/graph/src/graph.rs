//! A whole model, lowered.

use recipec_schema::Problems;
use recipec_schema::schema::Experts;

use crate::need::Need;
use crate::node::{Node, Op, Rows, ValueId};
use crate::parameters::ParameterSpec;
use crate::pictures::PictureLayout;

/// An expert's matrix with more numbers keeps a GPU busy by itself, and cuBLAS multiplies it faster
/// than the grouped kernels.
pub const LARGEST_GROUPED: usize = 1 << 22;

pub struct Graph {
    pub nodes: Vec<Node>,
    /// In the order of the forward pass.
    pub stages: Vec<Stage>,
    /// In that order too. Sums over all gradients follow it, so a resumed run depends on it.
    pub parameters: Vec<ParameterSpec>,
    /// What the head is given.
    pub output: ValueId,
    /// The head's place in `parameters`. When tied, it is the embedding's.
    pub head: usize,
    pub logit_softcap: Option<f32>,
    pub pictures: Option<PictureLayout>,
    /// The side of the image encoder's windows, in patches.
    pub tower_window: Option<usize>,
    /// The kernels that it runs, each with the sizes to check it on.
    pub needs: Vec<Need>,
    /// With an error among them, the graph can be listed and costed, and must not run.
    pub problems: Problems,
}

/// A layer, or what lies between layers.
#[derive(Clone, Debug)]
pub struct Stage {
    /// A batch that has none of these skips it.
    pub rows: Rows,
    /// For a layer with parameters, their `ParameterSpec::block`.
    pub block: Option<usize>,
    pub steps: Vec<Step>,
    /// The values that it takes from earlier stages.
    pub inputs: Vec<ValueId>,
    /// Those that it leaves for later ones.
    pub outputs: Vec<ValueId>,
}

impl Stage {
    /// The value to compute again, if it is a layer that leaves only one.
    pub fn recomputable(&self) -> Option<ValueId> {
        match self.outputs[..] {
            [output] if self.block.is_some() => Some(output),
            _ => None,
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = ValueId> {
        self.steps.iter().flat_map(Step::nodes)
    }
}

/// One kernel's work.
#[derive(Clone, Debug)]
pub struct Step {
    pub node: ValueId,
    /// The earlier nodes that the same kernel makes: a norm's sum, an activation's projection, or
    /// a projection's siblings.
    pub fused: Vec<ValueId>,
    /// The values that no later step reads.
    pub frees: Vec<ValueId>,
}

impl Step {
    pub fn nodes(&self) -> impl Iterator<Item = ValueId> {
        self.fused.iter().copied().chain([self.node])
    }
}

impl Graph {
    /// The nodes that run, in order.
    pub fn scheduled(&self) -> impl Iterator<Item = (ValueId, &Node)> {
        self.stages.iter().flat_map(Stage::nodes).map(|id| (id, &self.nodes[id]))
    }

    /// Each router's settings. All have the same `count` and `balance`.
    pub fn routers(&self) -> impl Iterator<Item = Experts> {
        self.scheduled().filter_map(|(_, node)| match &node.op {
            Op::Experts { mlp, .. } => mlp.experts,
            _ => None,
        })
    }

    /// The most 4-bit numbers that are decoded at once. Grouped products take all experts' together.
    pub fn decoded_numbers(&self, has_grouped_products: bool) -> usize {
        let single = self.parameters.iter().filter_map(|spec| Some(spec.nf4?.numbers()));
        let grouped = self.scheduled().filter_map(|(_, node)| match &node.op {
            Op::Experts { mlp, is_quantized: true, .. } if has_grouped_products => {
                let one = Some(node.width * mlp.ffn).filter(|&one| one <= LARGEST_GROUPED)?;
                Some(one * mlp.experts?.count)
            }
            _ => None,
        });
        single.chain(grouped).max().unwrap_or(0)
    }

    pub fn vocab_size(&self) -> usize {
        self.parameters[self.head].shape[0]
    }

    /// The number of weights, and how many of them are trained.
    pub fn parameter_counts(&self) -> (u64, u64) {
        let count = |only_trained: bool| {
            let specs = self.parameters.iter().filter(|spec| !spec.is_buffer);
            let specs = specs.filter(|spec| spec.is_trained || !only_trained);
            specs.map(ParameterSpec::elements).fold(0, u64::saturating_add)
        };
        (count(false), count(true))
    }
}
