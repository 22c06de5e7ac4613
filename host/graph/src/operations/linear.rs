//! Projections.

use recipec_schema::schema::Linear;

use crate::context::{Context, Projection};
use crate::need::Need;
use crate::node::{Cost, Keeps, Node, Op, ValueId};

pub(crate) fn linear(context: &mut Context, x: ValueId, spec: Linear) -> ValueId {
    let Node { width, needs_gradient, .. } = context.nodes[x];
    let plain = projection(context, "", &[spec.outputs, width], spec, needs_gradient);
    let whole = match spec.without_adapter {
        true => plain,
        false => adapted(context, "", [spec.outputs, width], plain, needs_gradient),
    };
    node(context, x, spec.outputs, whole)
}

/// For a weight that is stored in another `shape` than a matrix's, as a convolution's is.
pub(crate) fn shaped(context: &mut Context, x: ValueId, shape: &[usize], bias: bool) -> ValueId {
    let spec = Linear::new(shape[0]).with_bias(bias);
    let needs_gradient = context.nodes[x].needs_gradient;
    let projection = projection(context, "", shape, spec, needs_gradient);
    node(context, x, spec.outputs, projection)
}

fn node(context: &mut Context, x: ValueId, outputs: usize, projection: Projection) -> ValueId {
    context.push(Node {
        is_trained: projection.is_trained,
        cost: Cost { flops: projection.flops, keeps: Keeps::InputIfTrained, ..Cost::default() },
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
    let trains_weight = context.parameters[first].is_trained;
    Projection {
        flops: flops([spec.outputs, inputs], input_needs_gradient, trains_weight),
        is_trained,
    }
}

/// The same with its LoRA adapter, if it has one.
pub(super) fn adapted(
    context: &mut Context,
    ending: &str,
    [outputs, inputs]: [usize; 2],
    plain: Projection,
    input_needs_gradient: bool,
) -> Projection {
    let Some(rank) = context.adapter(ending, [outputs, inputs]) else { return plain };
    let halves =
        flops([rank, inputs], input_needs_gradient, true) + flops([outputs, rank], true, true);
    Projection { flops: plain.flops + halves, is_trained: true }
}
