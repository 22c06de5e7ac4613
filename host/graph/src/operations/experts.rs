//! A router, and the MLPs that it chooses among.

use recipec_schema::Code;
use recipec_schema::schema::{ExpertGroups, Experts, Linear, Mlp, MlpKind};

use super::linear::{projection, tunable};
use super::pointwise::require_same_rows;
use crate::context::{Context, Projection};
use crate::need::Need;
use crate::node::{Cost, Keeps, Node, Op, Rows, ValueId};
use crate::parameters::Init;

pub(crate) fn experts(context: &mut Context, inputs: &[ValueId], mlp: &Mlp) -> ValueId {
    let x = inputs[0];
    let Node { rows, width, needs_gradient, .. } = context.nodes[x];
    let Some(experts) = mlp.experts else {
        let message = "its `mlp` has no `experts`".to_owned();
        context.refuse(Code::BadGraph, "", message, "set them, or use `linear` nodes");
        return x;
    };
    check(context, rows, experts);
    let Experts { count, top_k, .. } = experts;
    if mlp.limit.is_some() && mlp.kind != MlpKind::Gated {
        let message = "only gated experts have a `limit`".to_owned();
        context.refuse(Code::Conflict, "limit", message, "remove it");
    }
    let router = router(context, inputs, experts);
    let (mut flops, mut dropped, mut trains_experts) = (router.flops, 0.0, false);
    let first = context.parameters.len();
    for expert in 0..count {
        let own = one(context, expert, mlp, width, needs_gradient);
        flops += own.flops * top_k as f64 / count as f64;
        dropped += own.dropped / count as f64;
        trains_experts |= own.is_trained;
    }
    let is_gated = mlp.kind == MlpKind::Gated;
    context.need(Need::activation(mlp.ffn, mlp.into(), is_gated));
    context.need(Need::experts(experts, [width, mlp.ffn], mlp.bias));

    // Each choice keeps a copy of its row, its result, and what the activation was given.
    let kept = |keeps_activated: bool| {
        let inner = 1.0 + f64::from(is_gated) + f64::from(trains_experts && keeps_activated);
        top_k as f64 * (2.0 * width as f64 + inner * mlp.ffn as f64 + dropped)
    };
    let cost = Cost {
        flops,
        keeps: if inputs.len() == 1 { Keeps::InputIfTrained } else { Keeps::Nothing },
        passing: 3.0 * (top_k * width) as f64,
        kept_inside: [kept(mlp.dropout > 0.0), kept(true)],
        inner_width: top_k * mlp.ffn,
        ..Cost::default()
    };
    let is_quantized = context.parameters[first..].iter().any(|spec| spec.nf4.is_some());
    let op = Op::Experts { mlp: mlp.clone(), site: context.dropout_site(), is_quantized };
    let is_trained = router.is_trained || trains_experts;
    context.push(Node { is_trained, cost, ..Node::new(op, inputs, rows, width) })
}

fn router(context: &mut Context, inputs: &[ValueId], experts: Experts) -> Projection {
    let Node { width, needs_gradient, .. } = context.nodes[inputs[0]];
    let count = experts.count;
    let mut router = Projection::default();
    if let &[x, logits] = inputs {
        require_same_rows(context, x, logits);
        if context.nodes[logits].width != count {
            let message =
                format!("it has {} logits for {count} experts", context.nodes[logits].width);
            context.refuse(Code::BadGraph, "", message, "give it one for each");
        }
    } else {
        router = projection(context, ".router", &[count, width], count.into(), needs_gradient);
    }
    if experts.choice_bias {
        context.buffer(".choice_bias", count, Init::ZERO);
    }
    if experts.learned_scales {
        router.is_trained |= context.parameter(".scales", &[count], Init::ONE).is_trained;
    }
    router
}

fn one(
    context: &mut Context,
    expert: usize,
    mlp: &Mlp,
    width: usize,
    input_needs_gradient: bool,
) -> Projection {
    let widening = Linear::new(mlp.ffn).with_bias(mlp.bias);
    let parts = [
        ("gate", widening, width),
        ("up", widening, width),
        ("down", Linear::residual(width).with_bias(mlp.bias), mlp.ffn),
    ];
    let mut whole = Projection::default();
    for (name, spec, inputs) in parts.into_iter().skip((mlp.kind == MlpKind::Plain).into()) {
        let ending = format!(".experts.{expert}.{name}");
        let needs_gradient = input_needs_gradient || (spec.residual && whole.is_trained);
        let part = tunable(context, &ending, inputs, spec, needs_gradient);
        whole.dropped += part.dropped;
        whole.flops += part.flops;
        whole.is_trained |= part.is_trained;
    }
    whole
}

fn check(context: &mut Context, rows: Rows, experts: Experts) {
    let Experts { count, top_k, balance, .. } = experts;
    let earlier = context.nodes.iter().rev().find_map(|node| match &node.op {
        Op::Experts { mlp, .. } => mlp.experts,
        _ => None,
    });
    if top_k > count {
        let message = format!("a token cannot go to {top_k} of {count} experts");
        context.refuse(Code::Conflict, "experts.top_k", message, "lower `top_k`, or add `experts`");
    } else if let Some(groups) = experts.groups.filter(|groups| !fits(*groups, experts)) {
        let message = format!(
            "a token cannot go to {top_k} of {count} experts in {} of {} equal groups, ranked by their best {}",
            groups.top_k, groups.count, groups.best
        );
        context.refuse(Code::Conflict, "experts.groups", message, "correct `groups`");
    } else if rows != Rows::Tokens || context.place.layer.is_none() {
        let message = "only a decoder's layers have experts".to_owned();
        context.refuse(Code::Conflict, "experts", message, "use a plain MLP here");
    } else if earlier.is_some_and(|earlier| (earlier.count, earlier.balance) != (count, balance)) {
        let message = "its `count` or `balance` differs from an earlier layer's".to_owned();
        let hint = "make them alike: the balancing loss pools all layers";
        context.refuse(Code::Conflict, "experts", message, hint);
    }
}

fn fits(groups: ExpertGroups, experts: Experts) -> bool {
    let size = experts.count / groups.count;
    experts.count.is_multiple_of(groups.count)
        && groups.top_k <= groups.count
        && groups.best <= size
        && experts.top_k <= groups.top_k * size
}
