//! Each node's parameters.

use candle_core::{Result, Tensor};
use recipec_graph::{Node, Op, RopeTable};
use recipec_ops::{Layer, Parameter};

use crate::experts::Experts;
use crate::weights::Weights;

pub(crate) enum Module {
    Stateless,
    /// As a matrix of the node's width.
    Table(Parameter),
    Layer(Layer),
    /// Its place among the model's distinct tables.
    Rope(usize),
    Experts(Experts),
}

impl Module {
    /// `like` has the type and the device of all weights.
    pub fn new(
        node: &Node,
        weights: &Weights,
        like: &Tensor,
        ropes: &mut Vec<RopeTable>,
    ) -> Result<Self> {
        let table = |name: &str| {
            let table = weights.parameter(name)?;
            table.as_matrix(table.value.elem_count() / node.width).map(Self::Table)
        };
        Ok(match &node.op {
            Op::Lookup { table: name, .. } => table(name)?,
            Op::Weight => table(&format!("{}.weight", node.name))?,
            Op::Linear => {
                let layer = weights.layer(&node.name)?;
                Self::Layer(Layer { weight: layer.weight.as_matrix(node.width)?, ..layer })
            }
            Op::Norm { has_weight: true, .. } => Self::Layer(weights.layer(&node.name)?),
            Op::Norm { group, .. } => {
                let value = Tensor::zeros(*group, like.dtype(), like.device())?;
                Self::Layer(Parameter { value, grad: None }.into())
            }
            Op::Rope(table) => {
                Self::Rope(ropes.iter().position(|known| known == table).unwrap_or_else(|| {
                    ropes.push(*table);
                    ropes.len() - 1
                }))
            }
            Op::Experts { mlp, .. } => Self::Experts(Experts::new(&node.name, mlp, weights)?),
            _ => Self::Stateless,
        })
    }
}
