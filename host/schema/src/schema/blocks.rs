use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_SIZE;
use super::graph::Graph;
use super::layers::{Activation, Attention, Experts, Mlp, MlpKind, Norm, NormKind};
use super::operations::Operation;
use super::unknown::{UnknownFields, is_default};

const MAX_LAYERS: usize = 4096;

/// A stack of layers: a `graph`, or for short the `norm`, `attention` and `mlp` of a pre-norm
/// transformer block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Blocks {
    /// The number of blocks.
    #[schemars(range(min = 1, max = MAX_LAYERS))]
    pub layers: usize,
    /// The width of the residual stream.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub width: usize,
    #[serde(default = "Norm::absent", skip_serializing_if = "Norm::is_absent")]
    pub norm: Norm,
    #[serde(default = "Attention::absent", skip_serializing_if = "Attention::is_absent")]
    pub attention: Attention,
    #[serde(default = "Mlp::absent", skip_serializing_if = "Mlp::is_absent")]
    pub mlp: Mlp,
    /// Dropout on each branch before it joins the residual stream. A graph has nodes for it.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub residual_dropout: f64,
    /// Dropout after the final norm.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub output_dropout: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub graph: Option<Graph>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Blocks {
    pub fn new(layers: usize, width: usize, norm: Norm, attention: Attention, mlp: Mlp) -> Self {
        Self {
            layers,
            width,
            norm,
            attention,
            mlp,
            residual_dropout: 0.0,
            output_dropout: 0.0,
            graph: None,
            unknown: UnknownFields::default(),
        }
    }

    /// Its `norm`, `attention` and `mlp` say nothing, and must be left alone.
    pub fn of_graph(layers: usize, width: usize, graph: Graph) -> Self {
        let blocks = Self::new(layers, width, Norm::absent(), Attention::absent(), Mlp::absent());
        Self { graph: Some(graph), ..blocks }
    }

    /// Sets the dropout on attention weights and residual branches, and wherever else there is some.
    pub fn set_dropout(&mut self, probability: f64) {
        if self.output_dropout > 0.0 {
            self.output_dropout = probability;
        }
        if let Some(graph) = &mut self.graph {
            return graph.nodes_mut().for_each(|node| node.op.set_dropout(probability));
        }
        self.attention.dropout = probability;
        self.residual_dropout = probability;
        if self.mlp.dropout > 0.0 {
            self.mlp.dropout = probability;
        }
    }

    /// The settings of its routed experts, in either form.
    pub fn experts_mut(&mut self) -> impl Iterator<Item = &mut Experts> {
        let nodes = self.graph.iter_mut().flat_map(Graph::nodes_mut);
        let in_graph = nodes.filter_map(|node| match &mut node.op {
            Operation::Experts { mlp } => mlp.experts.as_mut(),
            _ => None,
        });
        in_graph.chain(&mut self.mlp.experts)
    }
}

/// What a field of the short form holds beside a graph. No plan can have these values.
trait Absent: PartialEq + Sized {
    fn absent() -> Self;

    fn is_absent(&self) -> bool {
        *self == Self::absent()
    }
}

impl Absent for Norm {
    fn absent() -> Self {
        Self::new(NormKind::Rms, 0.0)
    }
}

impl Absent for Attention {
    fn absent() -> Self {
        Self::new(0, 0, 0)
    }
}

impl Absent for Mlp {
    fn absent() -> Self {
        Self::new(MlpKind::Plain, 0, Activation::Identity)
    }
}
