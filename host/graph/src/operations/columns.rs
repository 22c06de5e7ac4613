//! Cutting rows apart, and laying them side by side.

use std::ops::Range;

use recipec_schema::Code;

use super::pointwise::require_same_rows;
use crate::context::Context;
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
