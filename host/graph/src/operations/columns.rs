//! Cutting rows apart, and laying them side by side.

use std::ops::Range;

use recipec_schema::Code;
use recipec_schema::schema::MAX_SIZE;

use super::pointwise::require_same_rows;
use crate::context::Context;
use crate::need::Need;
use crate::node::{Node, Op, ValueId};

pub(super) fn head_dim(context: &mut Context, x: ValueId, heads: usize) -> usize {
    let width = context.nodes[x].width;
    if !width.is_multiple_of(heads) {
        let message = format!("a row of {width} numbers cannot be cut into {heads} heads");
        context.refuse(Code::NotDivisible, "", message, "use a number of heads that divides it");
    }
    width.div_ceil(heads.max(1))
}

pub(crate) fn slice(
    context: &mut Context,
    x: ValueId,
    heads: usize,
    columns: Range<usize>,
) -> ValueId {
    let head_dim = head_dim(context, x, heads);
    if columns.end > head_dim {
        let message = format!("the columns {columns:?} lie beyond the {head_dim} that there are");
        context.refuse(Code::BadGraph, "", message, "correct `start` or `width`");
    }
    let op = Op::Slice { heads, start: columns.start };
    context.push(Node::new(op, &[x], context.nodes[x].rows, heads * columns.len()))
}

pub(crate) fn join(context: &mut Context, inputs: &[ValueId], heads: usize) -> ValueId {
    let mut width = 0;
    for &input in inputs {
        require_same_rows(context, inputs[0], input);
        width += heads * head_dim(context, input, heads);
    }
    context.push(Node::new(Op::Join { heads }, inputs, context.nodes[inputs[0]].rows, width))
}

pub(crate) fn layer_slice(context: &mut Context, x: ValueId, width: usize) -> ValueId {
    if context.place.layer.is_none() {
        let message = "outside a layer, it has no number to go by".to_owned();
        context.refuse(Code::BadGraph, "", message, "use a `slice`");
    }
    let start = context.place.layer.unwrap_or(0) * width;
    slice(context, x, 1, start..start + width)
}

pub(crate) fn repeat(context: &mut Context, x: ValueId, times: usize) -> ValueId {
    let Node { rows, width, .. } = context.nodes[x];
    if (times * width).saturating_mul(width) > MAX_SIZE {
        let message = format!("a row of {width} numbers is too wide to repeat {times} times");
        context.refuse(Code::TooLarge, "", message, "use a `join`");
    }
    context.need(Need::linear(width, times * width));
    context.push(Node::new(Op::Repeat { times }, &[x], rows, times * width))
}
