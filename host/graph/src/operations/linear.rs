//! Projections.

use recipec_schema::schema::Linear;

use crate::context::{Context, Projection};
use crate::need::Need;
use crate::node::{Cost, Keeps, Node, Op, ValueId};

pub(crate) fn linear(context: &mut Context, x: ValueId, spec: Linear) -> ValueId {
    let Node { width, needs_gradient, .. } = context.nodes[x];
    let whole = match spec.without_adapter {
        true => projection(context, "", &[spec.outputs, width], spec, needs_gradient),
        false => tunable(context, "", width, spec, needs_gradient),
    };
    node(context, x, spec.outputs, whole)
}

/// For a weight that may be stored in another `shape` than a matrix's, as a convolution's is.
pub(crate) fn shaped(context: &mut Context, x: ValueId, shape: &[usize], bias: bool) -> ValueId {
    let spec = Linear::new(shape[0]).with_bias(bias);
    let needs_gradient = context.nodes[x].needs_gradient;
    let projection = match *shape {
        [_, inputs] => tunable(context, "", inputs, spec, needs_gradient),
        _ => projection(context, "", shape, spec, needs_gradient),
    };
    node(context, x, spec.outputs, projection)
}

fn node(context: &mut Context, x: ValueId, outputs: usize, projection: Projection) -> ValueId {
    let keeps = if projection.dropped > 0.0 { Keeps::Nothing } else { Keeps::InputIfTrained };
    context.push(Node {
        is_trained: projection.is_trained,
        cost: Cost {
            flops: projection.flops,
            keeps,
            kept_inside: [projection.dropped; 2],
            ..Cost::default()
        },
        ..Node::new(Op::Linear, &[x], context.nodes[x].rows, outputs)
    })
}

/// The product itself, then one for the input's gradient and one for the weight's.
fn flops([outputs, inputs]: [usize; 2], input_needs_gradient: bool, is_trained: bool) -> f64 {
    let passes = 1.0 + f64::from(input_needs_gradient) + f64::from(is_trained);
    2.0 * outputs as f64 * inputs as f64 * passes
}

/// Lists a projection whose name is the current node's and then `ending`.
pub(super) fn projection(
    context: &mut Context,
    ending: &str,
    shape: &[usize],
    spec: Linear,
    input_needs_gradient: bool,
) -> Projection {
    let first = context.parameters.len();
    let inputs = shape[1..].iter().product();
    let init = context.init(inputs, spec.residual);
    let is_trained = context.weight_and_bias(ending, shape, init, spec.bias);
    context.need(Need::linear(inputs, spec.outputs));
    context.parameters[first].is_projection = shape.len() == 2;
    let trains_weight = context.parameters[first].is_trained;
    Projection {
        flops: flops([spec.outputs, inputs], input_needs_gradient, trains_weight),
        dropped: 0.0,
        is_trained,
    }
}

/// The same for one that may be quantized, and may have a LoRA adapter.
pub(super) fn tunable(
    context: &mut Context,
    ending: &str,
    inputs: usize,
    spec: Linear,
    input_needs_gradient: bool,
) -> Projection {
    let (first, outputs) = (context.parameters.len(), spec.outputs);
    let plain = projection(context, ending, &[outputs, inputs], spec, input_needs_gradient);
    context.quantize(first);
    let Some(lora) = context.adapter(ending, [outputs, inputs]) else { return plain };
    let halves = flops([lora.rank, inputs], input_needs_gradient, true)
        + flops([outputs, lora.rank], true, true);
    let dropped = if lora.dropout > 0.0 { inputs as f64 } else { 0.0 };
    Projection { flops: plain.flops + halves, dropped, is_trained: true }
}
