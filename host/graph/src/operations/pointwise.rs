//! Operations on each number by itself.

use recipec_schema::Code;
use recipec_schema::schema::Activation;

use crate::context::Context;
use crate::need::Need;
use crate::node::{Cost, Keeps, Node, Op, Rows, ValueId};
use crate::parameters::Init;

/// With the rows and the width of its first input.
fn like_input(context: &Context, op: Op, inputs: &[ValueId]) -> Node {
    let Node { rows, width, .. } = context.nodes[inputs[0]];
    Node::new(op, inputs, rows, width)
}

pub(super) fn require_same_rows(context: &mut Context, a: ValueId, b: ValueId) {
    let [a, b] = [a, b].map(|input| context.nodes[input].rows);
    if a != b {
        let message = format!("it reads both {} and {}", a.described(), b.described());
        context.refuse(Code::BadGraph, "", message, "only attention brings those together");
    }
}

pub(super) fn require_tokens(context: &mut Context, x: ValueId) {
    let rows = context.nodes[x].rows;
    if rows != Rows::Tokens {
        let message = format!("it works on the decoder's tokens, not on {}", rows.described());
        context.refuse(
            Code::BadGraph,
            "",
            message,
            "use it in a decoder's `before`, or its layers",
        );
    }
}

fn require_same_shape(context: &mut Context, a: ValueId, b: ValueId) {
    require_same_rows(context, a, b);
    let [a, b] = [a, b].map(|input| context.nodes[input].width);
    if a != b {
        let message = format!("its inputs are {a} and {b} wide");
        context.refuse(Code::BadGraph, "", message, "project one to the other's width");
    }
}

pub(crate) fn add(context: &mut Context, a: ValueId, b: ValueId) -> ValueId {
    require_same_shape(context, a, b);
    context.push(like_input(context, Op::Add, &[a, b]))
}

pub(crate) fn activation(context: &mut Context, x: ValueId, function: Activation) -> ValueId {
    activated(context, &[x], function)
}

pub(crate) fn multiply(context: &mut Context, a: ValueId, b: ValueId) -> ValueId {
    require_same_shape(context, a, b);
    activated(context, &[a, b], Activation::Identity)
}

/// Which kernel it needs is known only after fusion.
fn activated(context: &mut Context, inputs: &[ValueId], function: Activation) -> ValueId {
    context.push(Node {
        cost: Cost { keeps: Keeps::Inputs, is_cheap: true, ..Cost::default() },
        ..like_input(context, Op::Activation(function), inputs)
    })
}

pub(crate) fn weight(context: &mut Context, x: ValueId, shape: &[usize]) -> ValueId {
    let width = context.nodes[x].width;
    let numbers = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
    let shape = if numbers.is_some_and(|numbers| width.is_multiple_of(numbers)) {
        shape
    } else {
        let message = format!("a weight of shape {shape:?} does not fit a row of {width} numbers");
        context.refuse(Code::BadGraph, "", message, format!("use the shape [{width}]"));
        &[width]
    };
    let spec = context.parameter(".weight", shape, Init::ONE);
    spec.decays = false;
    let is_trained = spec.is_trained;
    context.need(Need::activation(width, Activation::Identity.into(), true));
    context.push(Node {
        is_trained,
        cost: Cost { keeps: Keeps::Inputs, ..Cost::default() },
        ..like_input(context, Op::Weight, &[x])
    })
}

pub(crate) fn scale(context: &mut Context, x: ValueId, factor: f32) -> ValueId {
    if factor == 1.0 { x } else { context.push(like_input(context, Op::Scale(factor), &[x])) }
}

pub(crate) fn stored_scale(context: &mut Context, x: ValueId) -> ValueId {
    context.buffer("", 1, Init::ONE);
    context.push(like_input(context, Op::StoredScale, &[x]))
}

pub(crate) fn clamp(context: &mut Context, x: ValueId) -> ValueId {
    for (ending, bound) in [(".min", f32::NEG_INFINITY), (".max", f32::INFINITY)] {
        context.buffer(ending, 1, Init::Constant(bound)).is_scalar = true;
    }
    context.need(Need::Clamp);
    context.push(Node {
        cost: Cost { keeps: Keeps::Inputs, ..Cost::default() },
        ..like_input(context, Op::Clamp, &[x])
    })
}

pub(crate) fn standardize(context: &mut Context, x: ValueId) -> ValueId {
    let width = context.nodes[x].width;
    context.buffer(".bias", width, Init::ZERO);
    context.buffer(".scale", width, Init::ONE);
    context.need(Need::activation(width, Activation::Identity.into(), true));
    context.push(Node {
        cost: Cost { keeps: Keeps::Inputs, ..Cost::default() },
        ..like_input(context, Op::Standardize, &[x])
    })
}

pub(crate) fn scale_by_position(
    context: &mut Context,
    x: ValueId,
    beta: f32,
    length: usize,
) -> ValueId {
    require_tokens(context, x);
    context.push(like_input(context, Op::ScaleByPosition { beta, length }, &[x]))
}

pub(crate) fn dropout(context: &mut Context, x: ValueId, probability: f64) -> ValueId {
    if probability == 0.0 {
        return x;
    }
    require_random_keys(context, x, probability);
    let op = Op::Dropout { probability, site: context.dropout_site() };
    context.push(like_input(context, op, &[x]))
}

pub(super) fn require_random_keys(context: &mut Context, x: ValueId, dropout: f64) {
    if dropout > 0.0 && matches!(context.nodes[x].rows, Rows::Features | Rows::PictureTokens) {
        let message = "a connector has no dropout".to_owned();
        context.refuse(Code::Conflict, "dropout", message, "set it to 0");
    }
}
