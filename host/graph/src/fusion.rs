//! Turns each stage's nodes into the steps that run: it fuses what one kernel can do, and says when
//! each value is no longer needed.

use std::collections::HashMap;
use std::ops::Range;

use recipec_schema::schema::Activation;

use crate::graph::{Stage, Step};
use crate::node::{Node, Op, Rows, ValueId};

/// A stage before it is scheduled.
pub(crate) struct Span {
    pub rows: Rows,
    pub block: Option<usize>,
    pub nodes: Range<ValueId>,
}

/// How many inputs each value is, with `output` as the head's.
pub(crate) fn readers(nodes: &[Node], spans: &[Span], output: ValueId) -> Vec<usize> {
    let mut readers = vec![0; nodes.len()];
    let used = spans.iter().flat_map(|span| &nodes[span.nodes.clone()]);
    for &input in used.flat_map(|node| &node.inputs).chain([&output]) {
        readers[input] += 1;
    }
    readers
}

pub(crate) fn schedule(nodes: &mut [Node], spans: &[Span], output: ValueId) -> Vec<Stage> {
    let readers = readers(nodes, spans, output);
    let stage = |span: &Span| {
        let order = fuse_gates(nodes, span.nodes.clone(), &readers);
        let steps = fuse_neighbours(nodes, &order, &readers);
        Stage { rows: span.rows, block: span.block, steps, inputs: Vec::new(), outputs: Vec::new() }
    };
    let mut stages = Vec::from_iter(spans.iter().map(stage));
    trace_lifetimes(nodes, spans, &mut stages, output);
    stages
}

/// `activation(gate) × up` becomes one node. Returns the order of those that are left.
fn fuse_gates(nodes: &mut [Node], span: Range<ValueId>, readers: &[usize]) -> Vec<ValueId> {
    let is_private = |id: ValueId| readers[id] == 1 && span.contains(&id);
    let mut order = Vec::new();
    for id in span.clone() {
        if let (Op::Activation(Activation::Identity), &[a, b]) =
            (&nodes[id].op, &nodes[id].inputs[..])
            && let Some([activated, factor]) = [[a, b], [b, a]].into_iter().find(|&[own, _]| {
                is_private(own)
                    && matches!((&nodes[own].op, &nodes[own].inputs[..]), (Op::Activation(_), [_]))
            })
        {
            let gate = nodes[activated].inputs[0];
            nodes[id].op = nodes[activated].op.clone();
            nodes[id].inputs = vec![gate, factor];
            order.retain(|&earlier| earlier != activated);
            // The gate runs last. The order of gradients' sums follows, and so do a resumed run's bits.
            if is_private(gate) {
                order.retain(|&earlier| earlier != gate);
                order.push(gate);
            }
        }
        order.push(id);
    }
    order
}

fn fuse_neighbours(nodes: &[Node], order: &[ValueId], readers: &[usize]) -> Vec<Step> {
    // Siblings share their memory, so they must also end together, in their one reader.
    let are_siblings = |a: ValueId, b: ValueId| {
        let reads_both = |id: &ValueId| [a, b].iter().all(|own| nodes[*id].inputs.contains(own));
        (&nodes[a].inputs, nodes[a].width) == (&nodes[b].inputs, nodes[b].width)
            && [readers[a], readers[b]] == [1, 1]
            && order.iter().any(reads_both)
    };
    let mut steps: Vec<Step> = Vec::new();
    for &id in order {
        let node = &nodes[id];
        let earlier = steps.pop_if(|last| {
            let follows = node.inputs == [last.node] && last.fused.is_empty();
            match (&nodes[last.node].op, &node.op) {
                (Op::Add, Op::Norm { group, .. }) => follows && *group == node.width,
                (Op::Linear, Op::Activation(_)) => follows,
                (Op::Linear, Op::Linear) => are_siblings(last.node, id),
                _ => false,
            }
        });
        let fused = earlier.iter().flat_map(Step::nodes).collect();
        steps.push(Step { node: id, fused, frees: Vec::new() });
    }
    steps
}

fn trace_lifetimes(nodes: &[Node], spans: &[Span], stages: &mut [Stage], output: ValueId) {
    // By value, the stage and the step that read it last.
    let mut last_read = HashMap::new();
    for (number, (stage, span)) in stages.iter_mut().zip(spans).enumerate() {
        for (place, step) in stage.steps.iter().enumerate() {
            for &input in step.nodes().flat_map(|id| &nodes[id].inputs) {
                last_read.insert(input, (number, place));
                if !span.nodes.contains(&input) && !stage.inputs.contains(&input) {
                    stage.inputs.push(input);
                }
            }
        }
    }
    last_read.insert(output, (stages.len(), 0));
    for (number, span) in spans.iter().enumerate() {
        for id in span.nodes.clone() {
            let Some(&(reader, place)) = last_read.get(&id) else { continue };
            if reader > number {
                stages[number].outputs.push(id);
            }
            if let Some(stage) = stages.get_mut(reader) {
                stage.steps[place].frees.push(id);
            }
        }
    }
}
