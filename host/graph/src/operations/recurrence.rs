//! What carries something from token to token without attention.

use recipec_schema::Code;

use super::columns::head_dim;
use super::pointwise::require_tokens;
use crate::context::Context;
use crate::need::Need;
use crate::node::{Cost, Keeps, Node, Op, RecurrenceSettings, Rows, ValueId};
use crate::parameters::Init;

const MOST_STATE_NUMBERS: usize = 1 << 18;
/// The fewest tokens in a chunk. The backward pass holds two states for each.
const CHUNK: usize = 32;

pub(crate) fn convolution(context: &mut Context, x: ValueId, taps: usize, bias: bool) -> ValueId {
    require_tokens(context, x);
    let width = context.nodes[x].width;
    let is_trained = context.weight_and_bias("", &[width, 1, taps], Init::like_pytorch(taps), bias);
    context.need(Need::convolution(width, taps));
    context.push(Node {
        is_trained,
        cost: Cost { keeps: Keeps::Inputs, ..Cost::default() },
        ..Node::new(Op::Convolution { taps }, &[x], Rows::Tokens, width)
    })
}

pub(crate) fn recurrence(
    context: &mut Context,
    inputs: &[ValueId],
    heads: usize,
    key_heads: usize,
) -> ValueId {
    inputs.iter().for_each(|&input| require_tokens(context, input));
    let settings = RecurrenceSettings {
        heads,
        key_heads,
        key_dim: head_dim(context, inputs[1], key_heads),
        value_dim: head_dim(context, inputs[2], heads),
        is_delta_rule: inputs.len() == 5,
    };
    check(context, inputs, settings);
    context.need(Need::recurrence(settings));
    let [trains_decay, trains_bias] = [".a_log", ".dt_bias"]
        .map(|ending| context.parameter(ending, &[heads], Init::ZERO).is_trained);
    let is_trained = trains_decay || trains_bias;
    let needs_gradient =
        is_trained || inputs.iter().any(|&input| context.nodes[input].needs_gradient);

    let width = heads * settings.value_dim;
    let state = width as f64 * settings.key_dim as f64;
    let products = if settings.is_delta_rule { 3.0 } else { 2.0 };
    let cost = Cost {
        flops: 2.0 * state * products * if needs_gradient { 3.0 } else { 1.0 },
        keeps: Keeps::Inputs,
        passing_on_gpu: 2.0
            * (2.0 * state / CHUNK as f64 + 2.0 * (width + heads * settings.key_dim) as f64),
        ..Cost::default()
    };
    context.push(Node {
        is_trained,
        cost,
        ..Node::new(Op::Recurrence(settings), inputs, Rows::Tokens, width)
    })
}

fn check(context: &mut Context, inputs: &[ValueId], settings: RecurrenceSettings) {
    let RecurrenceSettings { heads, key_heads, key_dim, value_dim, .. } = settings;
    let widths = Vec::from_iter(inputs.iter().map(|&input| context.nodes[input].width));
    if !heads.is_multiple_of(key_heads) {
        let message = format!("{heads} heads cannot be shared among {key_heads} key heads");
        context.refuse(Code::NotDivisible, "", message, "make `heads` a multiple of `key_heads`");
    } else if widths[0] != widths[1] {
        let message = format!("its queries are {} wide and its keys {}", widths[0], widths[1]);
        context.refuse(Code::BadGraph, "", message, "make them alike");
    } else if let Some(width) = widths[3..].iter().find(|&&width| width != heads) {
        let message = format!("it has {width} step sizes or strengths for {heads} heads");
        context.refuse(Code::BadGraph, "", message, "give it one for each head");
    } else if key_dim * value_dim > MOST_STATE_NUMBERS {
        let message = format!("a head's state would have {key_dim} × {value_dim} numbers");
        context.refuse(Code::TooLarge, "", message, format!("the limit is {MOST_STATE_NUMBERS}"));
    }
}
