//! Attention.

use recipec_schema::Code;
use recipec_schema::schema::{Bidirectional, Heads, Positions};
use recipec_schema::wording::listed;

use super::columns;
use super::pointwise::{require_random_keys, require_same_rows};
use super::rows::{features, lookup};
use crate::context::Context;
use crate::need::Need;
use crate::node::{AttentionSettings, Cost, Index, Keeps, Mask, Node, Op, Rows, ValueId};
use crate::parameters::Init;

pub(crate) fn attention(context: &mut Context, [q, k, v]: [ValueId; 3], spec: Heads) -> ValueId {
    let Heads { heads, kv_heads, dropout, .. } = spec;
    let Node { rows, width, .. } = context.nodes[q];
    let head_dim = columns::head_dim(context, q, heads);
    check_heads(context, k, spec, head_dim);
    let value_dim = columns::head_dim(context, v, kv_heads);
    let is_trained = spec.sinks && context.parameter(".sinks", &[heads], Init::ZERO).is_trained;
    require_same_rows(context, k, v);
    require_random_keys(context, q, dropout);
    let keys = context.nodes[k].rows;
    let settings = AttentionSettings {
        heads,
        kv_heads,
        head_dim,
        value_dim,
        softcap: spec.softcap.map(|cap| cap as f32),
        has_sinks: spec.sinks,
        scale: spec.scale.map_or((head_dim as f32).sqrt().recip(), |scale| {
            (scale as f32).max(f32::MIN_POSITIVE)
        }),
        mask: mask(context, rows, keys, spec.window),
        window_side: spec.window.filter(|_| rows == Rows::Tiles),
        sees_pictures_whole: keys == Rows::Tokens && is_bidirectional(context, spec.window),
        dropout,
        keys,
    };
    let mut inputs = vec![q, k, v];
    if spec.relative_bias {
        inputs.extend(relative_bias(context, rows, keys, heads));
    }
    for need in Need::attention(settings, spec.relative_bias) {
        context.need(need);
    }
    let needs_gradient =
        is_trained || inputs.iter().any(|&input| context.nodes[input].needs_gradient);
    let output_width = heads * value_dim;
    let cost = Cost {
        flops_per_pair: 2.0
            * (width + output_width) as f64
            * if needs_gradient { 3.0 } else { 1.0 },
        keeps: Keeps::Inputs,
        // The GPU's kernel keeps its output, with what rounding took from it.
        keeps_output_on_gpu: true,
        kept_inside: [0.0, output_width as f64],
        ..Cost::default()
    };
    let op = Op::Attention { settings, site: context.dropout_site() };
    context.push(Node { is_trained, cost, ..Node::new(op, &inputs, rows, output_width) })
}

fn check_heads(context: &mut Context, keys: ValueId, spec: Heads, head_dim: usize) {
    let Heads { heads, kv_heads, .. } = spec;
    let keys = context.nodes[keys].width;
    if !heads.is_multiple_of(kv_heads) {
        let divisors = (1..=heads).filter(|&n| heads.is_multiple_of(n)).map(|n| n.to_string());
        let message =
            format!("{heads} heads cannot be shared among {kv_heads} key and value heads");
        let hint = format!("use one of {}", listed(divisors));
        context.refuse(Code::NotDivisible, "kv_heads", message, hint);
    } else if keys != kv_heads * head_dim {
        let message = format!("its keys are {keys} wide, for {kv_heads} heads of {head_dim}");
        context.refuse(Code::BadGraph, "", message, format!("make them {}", kv_heads * head_dim));
    }
}

fn mask(context: &mut Context, queries: Rows, keys: Rows, window: Option<usize>) -> Mask {
    match (queries, keys) {
        (Rows::Tokens, Rows::Tokens) => return Mask::Causal { window },
        (Rows::Tiles, Rows::Tiles) => {
            window.into_iter().for_each(|side| take_window(context, side));
            return Mask::Full;
        }
        (Rows::Tokens | Rows::Source, Rows::Source) => {}
        (Rows::PictureTokens, keys) if keys == features(context) => {}
        _ => {
            let message = format!("{} cannot attend to {}", queries.described(), keys.described());
            let hint = "move it into a layer; in a connector, take the `mean` for the queries";
            context.refuse(Code::BadGraph, "", message, hint);
        }
    }
    if window.is_some() {
        let message =
            "only attention among a decoder's tokens, or among patches, has a window".to_owned();
        context.refuse(Code::Conflict, "window", message, "make `window` null");
    }
    Mask::Full
}

/// The rows of a tile are ordered window by window, which serves one size of them.
fn take_window(context: &mut Context, side: usize) {
    let has_class_token = context.model.vision.as_ref().is_some_and(|vision| vision.class_token);
    if has_class_token || *context.tower_window.get_or_insert(side) != side {
        let message = "an image encoder has windows of one size, and none beside a class token";
        context.refuse(Code::Conflict, "window", message.to_owned(), "make `window` null");
    }
}

fn is_bidirectional(context: &Context, window: Option<usize>) -> bool {
    match context.model.connector.as_ref().and_then(|connector| connector.bidirectional) {
        Some(Bidirectional::AllLayers) => true,
        Some(Bidirectional::WindowedLayers) => window.is_some(),
        None => false,
    }
}

/// All layers of a part share one table.
fn relative_bias(context: &mut Context, rows: Rows, keys: Rows, heads: usize) -> Option<ValueId> {
    let name = format!("{}.distances.weight", context.part.part.name());
    let table = context.parameters.iter().position(|spec| spec.name == name);
    match (context.part.positions, table) {
        (Some(&Positions::Relative { buckets, max_distance }), Some(table))
            if rows == keys && context.parameters[table].shape[1] == heads =>
        {
            let index = Index::Distances { rows, buckets, max_distance };
            Some(lookup(context, table, index, Rows::Few, None))
        }
        _ => {
            let hint = "it needs `relative` positions, attention within one sequence, and as many heads wherever it is used";
            context.refuse(Code::BadGraph, "", "it cannot have a `relative_bias`".to_owned(), hint);
            None
        }
    }
}
