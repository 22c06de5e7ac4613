use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::operations::Operation;
use super::unknown::{UnknownFields, is_default};

/// A stack whose layers are lists of nodes. Each list starts from the value `input`, and ends in
/// its last node, which is as wide as the residual stream.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Graph {
    /// What is done to the embeddings. In a decoder, pictures' rows usually come in after it.
    #[serde(default)]
    pub before: Vec<Node>,
    /// Each kind of layer, by name.
    pub kinds: BTreeMap<String, Vec<Node>>,
    /// The kind of each layer. A shorter list repeats.
    pub order: Vec<String>,
    /// What follows the last layer: usually the final norm.
    #[serde(default)]
    pub after: Vec<Node>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Graph {
    /// All layers alike.
    pub fn repeating(layer: Vec<Node>) -> Self {
        let mut graph = Self::default();
        graph.push_layer("layer", || layer);
        graph
    }

    /// Appends a layer. `nodes` is called only for the first of its kind.
    pub fn push_layer(&mut self, kind: &str, nodes: impl FnOnce() -> Vec<Node>) {
        self.kinds.entry(kind.to_owned()).or_insert_with(nodes);
        self.order.push(kind.to_owned());
    }

    /// The nodes of every list.
    pub fn nodes_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        self.before.iter_mut().chain(self.kinds.values_mut().flatten()).chain(&mut self.after)
    }
}

/// One operation on matrices that have a row for each token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Node {
    /// Names its value and its parameters, as `mlp.up` does `decoder.blocks.0.mlp.up.weight`.
    pub name: String,
    /// Each is `input`, an earlier node of this list (which may take that name), or a published one.
    /// A decoder may read
    /// `source`, the encoder's output; a connector, the tower's `hidden_states.N`.
    pub inputs: Vec<String>,
    pub op: Operation,
    /// Whether later layers may read it, until one publishes the same name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub publish: bool,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Node {
    pub fn new(name: impl Into<String>, inputs: Vec<String>, op: Operation) -> Self {
        Self { name: name.into(), inputs, op, publish: false, unknown: UnknownFields::default() }
    }
}
