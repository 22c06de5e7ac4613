//! Rotary positions.

use recipec_schema::Code;
use recipec_schema::schema::{Axis, Positions, Rope, RopeFactors};

use crate::context::Context;
use crate::need::Need;
use crate::node::{Node, Op, RopeTable, Rows, ValueId};

pub(crate) fn rope(context: &mut Context, x: ValueId, spec: &Rope) -> ValueId {
    let Node { rows, width, .. } = context.nodes[x];
    let Rope { head_dim, interleaved: is_interleaved, .. } = *spec;
    let rotary_dim = spec.rotary_dim.unwrap_or(head_dim);
    if !rotary_dim.is_multiple_of(2) {
        let message = format!("RoPE turns pairs of numbers, and a head has {rotary_dim}");
        let hint = "choose a width and a number of heads that give each head an even width";
        context.refuse(Code::NotDivisible, "head_dim", message, hint);
    } else if rotary_dim > head_dim || !width.is_multiple_of(head_dim) {
        let message =
            format!("a row of {width} has no heads of {head_dim} with {rotary_dim} to turn");
        context.refuse(Code::BadGraph, "", message, "correct `head_dim` or `rotary_dim`");
    } else if !matches!(rows, Rows::Tokens | Rows::Source | Rows::Tiles) {
        let message = format!("{} have no positions", rows.described());
        context.refuse(Code::BadGraph, "", message, "move it into a layer");
    }
    let (base, scaling, factors) = match (spec, context.part.positions) {
        (Rope { base: Some(base), scaling, factors, .. }, _)
        | (
            Rope { scaling: None, factors: None, .. },
            Some(Positions::Rope { base, scaling, factors, .. }),
        ) => (*base, *scaling, factors.clone()),
        _ => {
            let hint = "set it; only a RoPE without `scaling` and `factors` can take that of the part's `positions`";
            context.refuse(Code::BadGraph, "", "it has no `base`".to_owned(), hint);
            (1.0, None, None)
        }
    };
    if let Some(factors) = &factors {
        check_factors(context, factors, rotary_dim / 2);
    }
    if spec.scaling.is_some_and(|scaling| scaling.shortest >= scaling.longest) {
        let message = "`shortest` is not below `longest`".to_owned();
        context.refuse(Code::Conflict, "", message, "swap or correct them");
    }
    let axes = axes(context, spec, rows, rotary_dim / 2);
    let heads = (width / head_dim.max(1)).min(4);
    context.need(Need::Rotation {
        heads,
        head_dim,
        rotary_dim,
        is_interleaved,
        has_factors: factors.is_some(),
        has_axes: !axes.is_empty(),
    });
    let table =
        RopeTable { rows, head_dim, rotary_dim, is_interleaved, base, scaling, factors, axes };
    context.push(Node::new(Op::Rope(table), &[x], rows, width))
}

fn axes(context: &mut Context, spec: &Rope, rows: Rows, pairs: usize) -> Vec<Axis> {
    if rows != Rows::Tiles && !spec.axes.is_empty() {
        let message = "only an image encoder's RoPE has `axes`".to_owned();
        context.refuse(
            Code::BadGraph,
            "",
            message,
            "for a decoder, set the connector's `rope_axes`",
        );
    }
    let connector = context.model.connector.as_ref().filter(|_| rows == Rows::Tokens);
    let axes = connector.map_or(&spec.axes, |connector| &connector.rope_axes);
    if !axes.is_empty() && axes.len() != pairs {
        let message = format!("RoPE has {} axes for the {pairs} pairs that turn", axes.len());
        context.refuse(Code::BadGraph, "", message, "give it one for each pair");
    }
    axes.clone()
}

fn check_factors(context: &mut Context, factors: &RopeFactors, pairs: usize) {
    let mut lists = factors.long.iter().map(|long| &long.frequencies).chain([&factors.frequencies]);
    if let Some(list) = lists.find(|list| list.len() != pairs) {
        let message = format!("RoPE has {} factors for the {pairs} pairs that turn", list.len());
        context.refuse(Code::BadGraph, "", message, "give it one for each pair");
    }
}
