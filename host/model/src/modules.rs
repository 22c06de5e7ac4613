//! Each node's parameters.

use candle_core::{DType, Device, Error, Result, Tensor};
use recipec_graph::{Node, Op, RopeTable};
use recipec_ops::{Expert, Experts, Layer, Parameter, Router};
use recipec_plan::schema::{Mlp, MlpKind};

use crate::weights::Weights;

pub(crate) enum Module {
    Stateless,
    /// As a matrix of the node's width, or as one row.
    Table(Parameter),
    Number(f32),
    Bounds([f32; 2]),
    /// A row each.
    Standardize {
        shift: Parameter,
        scale: Parameter,
    },
    Sinks(Parameter),
    /// `a_log` and `dt_bias`.
    Recurrence([Parameter; 2]),
    Layer(Layer),
    /// Its place among the model's distinct tables.
    Rope(usize),
    Experts(Box<Experts>),
}

fn experts(node: &Node, mlp: &Mlp, weights: &Weights) -> Result<Experts> {
    let spec = mlp.experts.ok_or_else(|| Error::msg("there are no experts"))?;
    let own = |ending: &str| format!("{}.{ending}", node.name);
    let expert = |number| {
        let layer = |part| weights.layer(&own(&format!("experts.{number}.{part}")));
        let gate = (mlp.kind == MlpKind::Gated).then(|| layer("gate")).transpose()?;
        Ok(Expert { gate, up: layer("up")?, down: layer("down")? })
    };
    let choice_bias = spec.choice_bias.then(|| weights.buffer(&own("choice_bias")));
    let scales = spec.learned_scales.then(|| weights.parameter(&own("scales"))?.as_matrix(1));
    let router = Router {
        spec,
        layer: (node.inputs.len() == 1).then(|| weights.layer(&own("router"))).transpose()?,
        choice_bias: choice_bias.transpose()?.unwrap_or_default(),
        scales: scales.transpose()?,
    };
    let each = (0..spec.count).map(expert).collect::<Result<_>>()?;
    Ok(Experts::new(router, each, mlp.into(), mlp.dropout))
}

impl Module {
    /// Constants get the type and the device that the model computes with.
    pub fn new(
        node: &Node,
        weights: &Weights,
        (dtype, device): (DType, &Device),
        ropes: &mut Vec<RopeTable>,
    ) -> Result<Self> {
        let own = |ending: &str| weights.parameter(&format!("{}.{ending}", node.name));
        let buffer = |ending: &str| weights.buffer(&format!("{}.{ending}", node.name));
        let constant = |value: Tensor| -> Result<_> {
            let value = value.to_dtype(dtype)?.contiguous()?.to_device(device)?;
            Ok(Parameter { value, grad: None })
        };
        Ok(match &node.op {
            Op::Lookup { table, .. } | Op::Interpolate { table } => {
                let table = weights.parameter(table)?;
                Self::Table(table.as_matrix(table.value.elem_count() / node.width)?)
            }
            Op::Weight => Self::Table(own("weight")?.as_matrix(1)?),
            Op::StoredScale => Self::Number(weights.buffer(&node.name)?[0]),
            Op::Clamp => Self::Bounds([buffer("min")?[0], buffer("max")?[0]]),
            Op::Standardize => {
                let row = |ending| Tensor::from_vec(buffer(ending)?, (1, node.width), &Device::Cpu);
                Self::Standardize {
                    shift: constant(row("bias")?.neg()?)?,
                    scale: constant(row("scale")?)?,
                }
            }
            Op::Attention { settings, .. } if settings.has_sinks => Self::Sinks(own("sinks")?),
            Op::Recurrence(_) => Self::Recurrence([own("a_log")?, own("dt_bias")?]),
            Op::Repeat { times } => {
                let one = Tensor::eye(node.width / times, dtype, &Device::Cpu)?;
                Self::Layer(constant(one.repeat((*times, 1))?)?.into())
            }
            Op::Linear | Op::Convolution { .. } => {
                let layer = weights.layer(&node.name)?;
                match layer.nf4 {
                    Some(_) => Self::Layer(layer),
                    None => {
                        Self::Layer(Layer { weight: layer.weight.as_matrix(node.width)?, ..layer })
                    }
                }
            }
            Op::Norm { has_weight: true, .. } => Self::Layer(weights.layer(&node.name)?),
            Op::Norm { group, .. } => {
                let value = Tensor::zeros(*group, dtype, device)?;
                Self::Layer(Parameter { value, grad: None }.into())
            }
            Op::Rope(table) => {
                Self::Rope(ropes.iter().position(|known| known == table).unwrap_or_else(|| {
                    ropes.push(table.clone());
                    ropes.len() - 1
                }))
            }
            Op::Experts { mlp, .. } => Self::Experts(experts(node, mlp, weights)?.into()),
            _ => Self::Stateless,
        })
    }

    pub fn has_dropout(&self, node: &Node) -> bool {
        let probability = match (&node.op, self) {
            (Op::Dropout { probability, .. }, _) => *probability,
            (Op::Attention { settings, .. }, _) => settings.dropout,
            (Op::Experts { mlp, .. }, _) => mlp.dropout,
            (_, Self::Layer(Layer { adapter: Some(adapter), .. })) => adapter.dropout,
            _ => 0.0,
        };
        probability > 0.0
    }
}
