//! Gathering, scattering and merging rows. Which rows, each batch says.

use recipec_schema::Code;

use super::pointwise::{add, require_tokens, scale};
use crate::context::Context;
use crate::node::{Index, Node, Op, Rows, ValueId};
use crate::parameters::Init;

/// Rows of the parameter that is listed at `table`.
pub(crate) fn lookup(
    context: &mut Context,
    table: usize,
    index: Index,
    rows: Rows,
    padding_id: Option<u32>,
) -> ValueId {
    let spec = &context.parameters[table];
    let op = Op::Lookup { table: spec.name.clone(), index, padding_id };
    let width = spec.shape[spec.shape.len() - 1];
    context.push(Node { is_trained: spec.is_trained, ..Node::new(op, &[], rows, width) })
}

pub(crate) fn interpolate(context: &mut Context, table: usize) -> ValueId {
    let spec = &context.parameters[table];
    let node =
        Node::new(Op::Interpolate { table: spec.name.clone() }, &[], Rows::Tiles, spec.shape[1]);
    context.push(Node { is_trained: spec.is_trained, ..node })
}

/// Lists a table with a row for each of the decoder's ids, and returns its place.
pub(crate) fn vocabulary(context: &mut Context, width: usize) -> usize {
    let decoder = &context.model.decoder;
    let table =
        context.parameter(".weight", &[decoder.vocab_size, width], context.init(width, false));
    table.added_rows = decoder.added_rows.min(decoder.vocab_size - 1);
    context.parameters.len() - 1
}

/// The decoder's tokens' rows of such a table.
pub(crate) fn tokens_of(context: &mut Context, table: usize) -> ValueId {
    let decoder = &context.model.decoder;
    let index = Index::Ids { rows: Rows::Tokens, limit: decoder.vocab_size };
    lookup(context, table, index, Rows::Tokens, decoder.padding_id)
}

pub(crate) fn embedding(context: &mut Context, x: ValueId, width: usize) -> ValueId {
    require_tokens(context, x);
    let table = vocabulary(context, width);
    tokens_of(context, table)
}

pub(crate) fn gather(
    context: &mut Context,
    inputs: &[ValueId],
    index: Index,
    rows: Rows,
) -> ValueId {
    context.push(Node::new(Op::Gather(index), inputs, rows, context.nodes[inputs[0]].width))
}

pub(crate) fn scatter_add(context: &mut Context, x: ValueId, index: Index, rows: Rows) -> ValueId {
    context.push(Node::new(Op::ScatterAdd(index), &[x], rows, context.nodes[x].width))
}

fn square_size(context: &Context) -> usize {
    context.model.connector.as_ref().map_or(1, |connector| connector.merge.pow(2))
}

/// The rows that a connector is given. Squares of one patch are a picture's tokens already.
pub(crate) fn features(context: &Context) -> Rows {
    if square_size(context) == 1 { Rows::PictureTokens } else { Rows::Features }
}

fn require_features(context: &mut Context, x: ValueId) {
    let rows = context.nodes[x].rows;
    if rows != features(context) {
        let message =
            format!("it works on the patches of each square, not on {}", rows.described());
        context.refuse(
            Code::BadGraph,
            "",
            message,
            "use it in a connector, before rows are joined",
        );
    }
}

pub(crate) fn merge(context: &mut Context, x: ValueId) -> ValueId {
    require_features(context, x);
    let width = context.nodes[x].width * square_size(context);
    context.push(Node::new(Op::Reshape, &[x], Rows::PictureTokens, width))
}

pub(crate) fn mean(context: &mut Context, x: ValueId) -> ValueId {
    require_features(context, x);
    let sums = scatter_add(context, x, Index::Squares, Rows::PictureTokens);
    scale(context, sums, (square_size(context) as f32).recip())
}

pub(crate) fn mark_padding(context: &mut Context, x: ValueId) -> ValueId {
    require_features(context, x);
    let Node { rows, width, .. } = context.nodes[x];
    let table = context.parameters.len();
    context.parameter(".weight", &[2, width], Init::ZERO);
    let marks = lookup(context, table, Index::PaddingKinds, Rows::Few, None);
    let marks = scatter_add(context, marks, Index::Padded, rows);
    add(context, x, marks)
}
