//! The nodes that the short forms stand for. No other code reads their fields.

use std::borrow::Cow;

use recipec_schema::schema::{
    Attention, Blocks, Connector, Graph, Heads, Linear, Node, Positions, Rope, Tensor, Vision,
    nodes,
};

/// The graph of an encoder or a decoder of tokens.
pub(crate) fn of_stack<'a>(
    blocks: &'a Blocks,
    positions: &Positions,
    has_source: bool,
) -> Cow<'a, Graph> {
    blocks.graph.as_ref().map_or_else(
        || {
            let mut graph = Graph::repeating(layer(blocks, Some(positions), has_source));
            graph.after = nodes(|x| x.norm("final_norm", blocks.norm));
            Cow::Owned(graph)
        },
        Cow::Borrowed,
    )
}

pub(crate) fn of_tower(vision: &Vision) -> Cow<'_, Graph> {
    let blocks = &vision.blocks;
    blocks.graph.as_ref().map_or_else(
        || {
            let mut graph = Graph::repeating(layer(blocks, None, false));
            if vision.input_norm {
                graph.before = nodes(|x| x.norm("input_norm", blocks.norm));
            }
            if !vision.without_final_norm {
                graph.after = nodes(|x| x.norm("final_norm", blocks.norm));
            }
            Cow::Owned(graph)
        },
        Cow::Borrowed,
    )
}

/// The pre-norm transformer block.
fn layer(blocks: &Blocks, positions: Option<&Positions>, has_source: bool) -> Vec<Node> {
    let Blocks { width, norm, ref attention, ref mlp, residual_dropout, .. } = *blocks;
    let output = Linear::residual(width).with_bias(attention.output_bias);
    let has_rope = matches!(positions, Some(Positions::Rope { .. }));
    let mut heads = Heads::from(attention);
    heads.relative_bias = matches!(positions, Some(Positions::Relative { .. }));
    nodes(|mut x| {
        let placed =
            |rows| if has_rope { Tensor::rope(rows, &Rope::new(attention.head_dim)) } else { rows };
        let normed = x.norm("attention_norm", norm);
        let queries = placed(normed.queries("attention", attention));
        let keys = placed(normed.keys("attention", attention));
        let values = normed.values("attention", attention);
        let mixed = queries.attention("attention", keys, values, heads);
        x = x + mixed
            .linear("attention.output", output)
            .dropout("attention.dropout", residual_dropout);

        if has_source {
            let queries =
                x.norm("cross_attention_norm", norm).queries("cross_attention", attention);
            let mixed = attend_to(x.read("source"), queries, "cross_attention", attention);
            let branch = mixed.linear("cross_attention.output", output);
            x = x + branch.dropout("cross_attention.dropout", residual_dropout);
        }

        let branch = x.norm("mlp_norm", norm).mlp("mlp", mlp, width);
        x + branch.dropout("mlp.dropout", residual_dropout)
    })
}

fn attend_to<'a>(
    other: Tensor<'a>,
    queries: Tensor<'a>,
    name: &str,
    attention: &Attention,
) -> Tensor<'a> {
    let keys = other.keys(name, attention);
    let values = other.values(name, attention);
    queries.attention(name, keys, values, Heads::from(attention).with_window(None))
}

/// `width` is the decoder's.
pub(crate) fn of_connector<'a>(
    connector: &'a Connector,
    vision: &Vision,
    width: usize,
) -> Cow<'a, [Node]> {
    if let Some(graph) = &connector.graph {
        return Cow::Borrowed(graph);
    }
    let projection = |outputs| Linear::new(outputs).with_bias(connector.bias);
    let expanded = nodes(|mut x| {
        let state = |skipped: &usize| {
            let layers = vision.blocks.layers.saturating_sub(*skipped);
            x.read(&format!("hidden_states.{}", layers.min(vision.used_layers())))
        };
        let earlier = Vec::from_iter(vision.features.earlier_outputs.iter().map(state));
        if !earlier.is_empty() {
            x = x.join(1, &earlier);
        }
        if connector.marks_padding {
            x = x.mark_padding("padding");
        }
        x = match &connector.pooling {
            None => x.merge(),
            Some(pooling) => {
                let mixed = attend_to(x, x.mean().queries("pooling", pooling), "pooling", pooling);
                let output = Linear::new(pooling.heads * pooling.head_dim);
                mixed.linear("pooling.output", output.with_bias(pooling.output_bias))
            }
        };
        let inner = match (connector.activation, connector.gated_ffn) {
            (None, _) => return x.linear("input", projection(width)),
            (Some(function), None) => x.linear("input", projection(width)).activation(function),
            (Some(function), Some(ffn)) => {
                x.linear("gate", projection(ffn)).activation(function)
                    * x.linear("input", projection(ffn))
            }
        };
        inner.linear("output", projection(width))
    });
    Cow::Owned(expanded)
}

/// The builder's dense MLP would pass over it.
pub(crate) fn has_idle_limit(blocks: &Blocks) -> bool {
    blocks.mlp.limit.is_some() && blocks.mlp.experts.is_none()
}

/// A message and its hint, if the fields of a tower and its connector contradict each other.
pub(crate) fn contradiction(
    vision: &Vision,
    connector: &Connector,
) -> Option<(&'static str, &'static str)> {
    let features = &vision.features;
    let usable = features.skipped_layers..=vision.blocks.layers;
    let has_short_form = connector.pooling.is_some()
        || connector.activation.is_some()
        || connector.gated_ffn.is_some()
        || connector.marks_padding
        || connector.bias;
    if features.earlier_outputs.iter().any(|skipped| !usable.contains(skipped)) {
        Some((
            "an earlier output is not among the blocks that are used",
            "leave out at least `skipped_layers`, and at most all",
        ))
    } else if vision.blocks.graph.is_some() && (vision.input_norm || vision.without_final_norm) {
        Some((
            "`input_norm` and `without_final_norm` have no effect on a graph",
            "leave them out, and use its `before` and `after`",
        ))
    } else if features.final_norm && vision.without_final_norm {
        Some(("the final norm is applied, and there is none", "turn one of the two off"))
    } else if connector.graph.is_some() && (has_short_form || !features.earlier_outputs.is_empty())
    {
        Some((
            "the connector has a graph, and fields that a graph replaces",
            "leave out those that make its projections, and read `hidden_states.N` in place of `earlier_outputs`",
        ))
    } else if vision.channels_last && vision.frames.is_some() {
        Some(("only a convolution's kernel has `frames`", "turn `channels_last` off"))
    } else if connector.gated_ffn.is_some() && connector.activation.is_none() {
        Some(("a gated connector has no activation", "give it one"))
    } else if connector.pooling.as_ref().is_some_and(|pooling| pooling.window.is_some()) {
        Some(("pooling has no window", "leave it unset"))
    } else {
        None
    }
}
