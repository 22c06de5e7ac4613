//! After the last layer has mixed its tokens, only those that reach the head still matter.

use std::collections::{HashMap, HashSet};

use crate::fusion::Span;
use crate::node::{Node, Op, Rows, ValueId};

/// Whether each row of its result follows from the same row of its inputs, wherever that row stands.
fn is_row_by_row(op: &Op) -> bool {
    matches!(
        op,
        Op::Linear
            | Op::Repeat { .. }
            | Op::Norm { .. }
            | Op::Weight
            | Op::Activation(_)
            | Op::Add
            | Op::Scale(_)
            | Op::StoredScale
            | Op::Clamp
            | Op::Standardize
            | Op::Dropout { .. }
            | Op::Slice { .. }
            | Op::Join { .. }
    )
}

/// The nodes of `layer` that only the head's rows are wanted of. The gather of those follows it.
fn tail(nodes: &[Node], layer: &Span) -> HashSet<ValueId> {
    let later = &nodes[layer.nodes.end + 1..];
    let mut read_whole = HashSet::<&ValueId>::from_iter(later.iter().flat_map(|node| &node.inputs));
    let mut tail = HashSet::new();
    for id in layer.nodes.clone().rev() {
        let node = &nodes[id];
        if node.rows == Rows::Tokens && is_row_by_row(&node.op) && !read_whole.contains(&id) {
            tail.insert(id);
        } else {
            read_whole.extend(&node.inputs);
        }
    }
    tail
}

/// Moves the gather that starts the last span as far into the layer before it as it can go.
/// Returns the new place of `output`.
pub(super) fn gather_early(nodes: &mut Vec<Node>, spans: &mut [Span], output: ValueId) -> ValueId {
    let [.., layer, last] = spans else { return output };
    let (tail, gather) = (tail(nodes, layer), nodes[last.nodes.start].clone());
    let saves_a_product = tail.iter().any(|&id| matches!(nodes[id].op, Op::Linear));
    if !saves_a_product || !tail.contains(&gather.inputs[0]) {
        return output;
    }
    let (mut places, mut gathered) = (HashMap::new(), HashMap::new());
    let (first, old_gather) = (layer.nodes.start, last.nodes.start);
    for (id, mut node) in (first..).zip(nodes.split_off(first)) {
        if id == old_gather {
            places.insert(id, places[&node.inputs[0]]);
            (layer.nodes.end, last.nodes.start) = (nodes.len(), nodes.len());
            continue;
        }
        for input in &mut node.inputs {
            let place = places.get(input).copied().unwrap_or(*input);
            *input = match tail.contains(&id) && !tail.contains(input) {
                true => *gathered.entry(place).or_insert_with(|| {
                    let Node { width, needs_gradient, .. } = nodes[place];
                    nodes.push(Node {
                        inputs: vec![place],
                        width,
                        needs_gradient,
                        ..gather.clone()
                    });
                    nodes.len() - 1
                }),
                false => place,
            };
        }
        if tail.contains(&id) {
            node.rows = Rows::Predicting;
        }
        places.insert(id, nodes.len());
        nodes.push(node);
    }
    last.nodes.end = nodes.len();
    places[&output]
}
