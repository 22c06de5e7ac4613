//! LayerNorm and RMSNorm.

use recipec_schema::Code;
use recipec_schema::schema::{NormScale, Normalization};

use crate::context::Context;
use crate::need::Need;
use crate::node::{Cost, Keeps, Node, NormSettings, Op, ValueId};
use crate::parameters::Init;

pub(crate) fn norm(context: &mut Context, x: ValueId, spec: Normalization) -> ValueId {
    let Node { rows, width, .. } = context.nodes[x];
    let group = spec.group.unwrap_or(width);
    if !width.is_multiple_of(group) {
        let message = format!("a row of {width} numbers has no whole groups of {group}");
        context.refuse(Code::NotDivisible, "", message, "use the width of one head");
    }
    let (offset, init) = match spec.scale {
        NormScale::Weight => (0.0, Some(Init::ONE)),
        NormScale::OnePlusWeight => (1.0, Some(Init::ZERO)),
        NormScale::None => (1.0, None),
    };
    if init.is_none() && spec.norm.bias {
        let message = "a norm without a weight has no bias".to_owned();
        context.refuse(Code::BadGraph, "", message, "turn `bias` off");
    }
    let is_trained =
        init.is_some_and(|init| context.weight_and_bias("", &[group], init, spec.norm.bias));
    let settings = NormSettings { kind: spec.norm.kind, eps: spec.norm.eps, offset };
    context.need(Need::Norm { width: group, settings });
    context.push(Node {
        is_trained,
        cost: Cost { keeps: Keeps::Inputs, is_cheap: group == width, ..Cost::default() },
        ..Node::new(Op::Norm { settings, group, has_weight: init.is_some() }, &[x], rows, width)
    })
}
