//! What is refused before it is lowered, because its very listing would take too long.

use recipec_schema::schema::{Blocks, Model, Node, Operation};
use recipec_schema::{Code, Problem};

const MOST_NODES_IN_A_LIST: usize = 256;
const MOST_INPUTS: usize = 64;
/// Allows the most layers in each part, in the short form.
const MOST_NODES: usize = 400_000;
const NODES_IN_THE_SHORT_FORM: usize = 30;
const MOST_MLPS: usize = 40_000;

pub fn oversized(model: &Model) -> Option<Problem> {
    let stacks = [
        ("vision", model.vision.as_ref().map(|vision| &vision.blocks)),
        ("encoder", model.encoder.as_ref().map(|encoder| &encoder.blocks)),
        ("decoder", Some(&model.decoder.blocks)),
    ];
    let mut nodes = 0;
    let mut mlps = 0;
    let mut lists = Vec::new();
    for (part, blocks) in stacks.into_iter().filter_map(|(part, blocks)| Some((part, blocks?))) {
        if let Some(graph) = &blocks.graph {
            let at = format!("model.{part}.blocks.graph");
            lists.push((format!("{at}.before"), &graph.before));
            lists.extend(
                graph.kinds.iter().map(|(kind, list)| (format!("{at}.kinds.{kind}"), list)),
            );
            lists.push((format!("{at}.after"), &graph.after));
            mlps += experts_in(&graph.before) + experts_in(&graph.after);
        }
        for (own_nodes, own_mlps) in layer_sizes(blocks) {
            nodes += own_nodes;
            mlps += own_mlps;
        }
    }
    if let Some(list) = model.connector.as_ref().and_then(|connector| connector.graph.as_ref()) {
        lists.push(("model.connector.graph".to_owned(), list));
        mlps += experts_in(list);
    }
    let outputs = model.vision.as_ref().map_or(0, |vision| vision.features.earlier_outputs.len());
    let too_many = |count: usize, what: &str, limit: usize| {
        let message = format!("the blocks hold {count} {what} in all, and the limit is {limit}");
        let problem = Problem::error(Code::TooLarge, message).at("model");
        (count > limit).then(|| problem.hint(format!("use fewer layers or {what}")))
    };
    (lists.into_iter().find_map(|(at, list)| too_long(&at, list)))
        .or_else(|| too_many(mlps, "experts", MOST_MLPS))
        .or_else(|| too_many(nodes + outputs, "nodes", MOST_NODES))
}

/// The nodes and the MLPs of each layer.
fn layer_sizes(blocks: &Blocks) -> Vec<(usize, usize)> {
    let Some(graph) = &blocks.graph else {
        let mlps = blocks.mlp.experts.map_or(1, |experts| experts.count);
        return vec![(NODES_IN_THE_SHORT_FORM, mlps); blocks.layers];
    };
    let kinds = graph.order.iter().cycle().take(blocks.layers);
    let lists = kinds.filter_map(|kind| graph.kinds.get(kind));
    // A longer list is refused whatever it holds.
    lists
        .map(|list| (list.len(), experts_in(&list[..list.len().min(MOST_NODES_IN_A_LIST)])))
        .collect()
}

fn experts_in(list: &[Node]) -> usize {
    let count = |node: &Node| match &node.op {
        Operation::Experts { mlp } => mlp.experts.map_or(0, |experts| experts.count),
        _ => 0,
    };
    list.iter().map(count).sum()
}

fn too_long(at: &str, list: &[Node]) -> Option<Problem> {
    let (index, node) = (list.iter().enumerate())
        .find(|(index, node)| *index == MOST_NODES_IN_A_LIST || node.inputs.len() > MOST_INPUTS)?;
    let message = match index {
        MOST_NODES_IN_A_LIST => format!("it is past the limit of {index} nodes in one list"),
        _ => format!("it has more than {MOST_INPUTS} inputs"),
    };
    let problem = Problem::error(Code::TooLarge, format!("node `{}`: {message}", node.name));
    Some(problem.at(format!("{at}[{index}]")).hint("split the layer, or use coarser operations"))
}
