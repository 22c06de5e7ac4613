use std::cell::RefCell;
use std::ops::{Add, Mul};

use super::graph::Node;
use super::layers::{Activation, Attention, Mlp, MlpKind};
use super::operations::{Heads, Linear, Normalization, Operation, Rope};

/// The nodes that `forward` applies to its input, written as one writes a PyTorch module.
///
/// ```
/// use recipec_schema::schema::{Activation, Linear, Normalization, nodes};
///
/// let layer = nodes(|x| {
///     let normed = x.norm("mlp_norm", Normalization::rms(1e-6));
///     let gate = normed.linear("mlp.gate", 256).activation(Activation::Silu);
///     let up = normed.linear("mlp.up", 256);
///     x + (gate * up).linear("mlp.down", Linear::residual(64))
/// });
/// assert_eq!(layer[6].inputs, ["input", "mlp.down"]);
/// ```
pub fn nodes(forward: impl for<'a> FnOnce(Tensor<'a>) -> Tensor<'a>) -> Vec<Node> {
    let trace = RefCell::new(Trace { nodes: Vec::new(), names: vec!["input".to_owned()] });
    let output = forward(Tensor { trace: &trace, number: 0 });
    let last = trace.borrow().nodes.last().map_or("input".to_owned(), |node| node.name.clone());
    // A list ends in its result.
    if output.name() != last {
        output.scale(1.0);
    }
    trace.into_inner().nodes
}

struct Trace {
    nodes: Vec<Node>,
    /// Of each value.
    names: Vec<String>,
}

/// A matrix with a row for each token, inside [`nodes`]. `+` and `*` work number by number.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    trace: &'a RefCell<Trace>,
    number: usize,
}

impl Tensor<'_> {
    fn name(self) -> String {
        self.trace.borrow().names[self.number].clone()
    }

    /// A value from outside this list: one that was published, or the encoder's `source`.
    pub fn read(self, name: &str) -> Self {
        let names = &mut self.trace.borrow_mut().names;
        names.push(name.to_owned());
        Self { number: names.len() - 1, ..self }
    }

    /// Lets later layers read it by its name.
    pub fn publish(self) -> Self {
        let name = self.name();
        let nodes = &mut self.trace.borrow_mut().nodes;
        let node = nodes.iter_mut().rfind(|node| node.name == name);
        node.expect("only a node of this list can be published: use `named` first").publish = true;
        self
    }

    /// The same numbers under a name, by which they can be published.
    pub fn named(self, name: &str) -> Self {
        self.apply(name, &[], Operation::Scale { factor: 1.0 })
    }

    /// Any operation, on this value and then `others`.
    pub fn apply(self, name: &str, others: &[Self], op: Operation) -> Self {
        let inputs = [self].iter().chain(others).map(|input| input.name()).collect();
        self.trace.borrow_mut().nodes.push(Node::new(name, inputs, op));
        if name == "input" {
            // The host would take the list's input for this node. Under this name it refuses it.
            self.trace.borrow_mut().names[0] = "the input, which a node has hidden".to_owned();
        }
        self.read(name)
    }

    fn unnamed(self, kind: &str, others: &[Self], op: Operation) -> Self {
        let place = self.trace.borrow().nodes.len();
        self.apply(&format!("{kind}_{place}"), others, op)
    }

    pub fn linear(self, name: &str, linear: impl Into<Linear>) -> Self {
        self.apply(name, &[], Operation::Linear(linear.into()))
    }

    pub fn norm(self, name: &str, norm: impl Into<Normalization>) -> Self {
        self.apply(name, &[], Operation::Norm(norm.into()))
    }

    pub fn weight(self, name: &str, shape: &[usize]) -> Self {
        self.apply(name, &[], Operation::Weight { shape: shape.to_vec() })
    }

    pub fn activation(self, function: Activation) -> Self {
        self.unnamed("activation", &[], Operation::Activation { function })
    }

    pub fn scale(self, factor: f64) -> Self {
        self.unnamed("scale", &[], Operation::Scale { factor })
    }

    pub fn stored_scale(self, name: &str) -> Self {
        self.apply(name, &[], Operation::StoredScale {})
    }

    pub fn clamp(self, name: &str) -> Self {
        self.apply(name, &[], Operation::Clamp {})
    }

    pub fn standardize(self, name: &str) -> Self {
        self.apply(name, &[], Operation::Standardize {})
    }

    pub fn scale_by_position(self, beta: f64, length: usize) -> Self {
        self.unnamed("scale", &[], Operation::ScaleByPosition { beta, length })
    }

    /// With a probability of 0 it costs nothing, and a recipe's `dropout` can still turn it on.
    pub fn dropout(self, name: &str, probability: f64) -> Self {
        self.apply(name, &[], Operation::Dropout { probability })
    }

    /// The `columns` of each of a row's `heads`.
    pub fn slice(self, heads: usize, columns: std::ops::Range<usize>) -> Self {
        let op = Operation::Slice { start: columns.start, width: columns.len(), heads };
        self.unnamed("slice", &[], op)
    }

    /// Cuts each of a row's `heads` into parts of these widths.
    pub fn split<const N: usize>(self, heads: usize, widths: [usize; N]) -> [Self; N] {
        let mut end = 0;
        widths.map(|width| {
            end += width;
            self.slice(heads, end - width..end)
        })
    }

    pub fn layer_slice(self, width: usize) -> Self {
        self.unnamed("slice", &[], Operation::LayerSlice { width })
    }

    pub fn repeat(self, times: usize) -> Self {
        self.unnamed("repeat", &[], Operation::Repeat { times })
    }

    /// The rows of another table, for the same tokens.
    pub fn embedding(self, name: &str, width: usize) -> Self {
        self.apply(name, &[], Operation::Embedding { width })
    }

    pub fn convolution(self, name: &str, taps: usize, bias: bool) -> Self {
        self.apply(name, &[], Operation::Convolution { taps, bias })
    }

    /// Of these queries. `others` are keys, values, step sizes and, for the delta rule, strengths.
    pub fn recurrence(self, name: &str, others: &[Self], heads: usize, key_heads: usize) -> Self {
        self.apply(name, others, Operation::Recurrence { heads, key_heads })
    }

    pub fn join(self, heads: usize, others: &[Self]) -> Self {
        self.unnamed("join", others, Operation::Join { heads })
    }

    pub fn rope(self, rope: &Rope) -> Self {
        let name = self.name();
        let branch = name.split('.').next().unwrap_or_default();
        self.unnamed(&format!("{branch}.rope"), &[], Operation::Rope(rope.clone()))
    }

    /// Of these queries.
    pub fn attention(self, name: &str, keys: Self, values: Self, heads: impl Into<Heads>) -> Self {
        self.apply(name, &[keys, values], Operation::Attention(heads.into()))
    }

    /// The projection `NAME.query`.
    pub fn queries(self, name: &str, attention: &Attention) -> Self {
        self.heads(&format!("{name}.query"), attention.heads, attention)
    }

    /// The projection `NAME.key`.
    pub fn keys(self, name: &str, attention: &Attention) -> Self {
        self.heads(&format!("{name}.key"), attention.kv_heads, attention)
    }

    /// The projection `NAME.value`.
    pub fn values(self, name: &str, attention: &Attention) -> Self {
        self.heads(&format!("{name}.value"), attention.kv_heads, attention)
    }

    fn heads(self, name: &str, heads: usize, attention: &Attention) -> Self {
        let width = heads.saturating_mul(attention.head_dim);
        self.linear(name, Linear::new(width).with_bias(attention.qkv_bias))
    }

    /// The projections `NAME.gate`, `NAME.up` and `NAME.down`, or routed experts.
    pub fn mlp(self, name: &str, mlp: &Mlp, width: usize) -> Self {
        if mlp.experts.is_some() {
            return self.apply(name, &[], Operation::Experts { mlp: mlp.clone() });
        }
        let widen = |part: &str| {
            self.linear(&format!("{name}.{part}"), Linear::new(mlp.ffn).with_bias(mlp.bias))
        };
        let mut inner = match mlp.kind {
            MlpKind::Plain => widen("up").activation(mlp.activation),
            MlpKind::Gated => widen("gate").activation(mlp.activation) * widen("up"),
        };
        if mlp.dropout > 0.0 {
            inner = inner.dropout(&format!("{name}.inner_dropout"), mlp.dropout);
        }
        inner.linear(&format!("{name}.down"), Linear::residual(width).with_bias(mlp.bias))
    }

    /// Routed experts, chosen by these `logits`.
    pub fn experts(self, name: &str, logits: Self, mlp: &Mlp) -> Self {
        self.apply(name, &[logits], Operation::Experts { mlp: mlp.clone() })
    }

    pub fn merge(self) -> Self {
        self.unnamed("merge", &[], Operation::Merge {})
    }

    pub fn mean(self) -> Self {
        self.unnamed("mean", &[], Operation::Mean {})
    }

    pub fn mark_padding(self, name: &str) -> Self {
        self.apply(name, &[], Operation::MarkPadding {})
    }
}

impl Add for Tensor<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.unnamed("add", &[other], Operation::Add {})
    }
}

impl Mul for Tensor<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.unnamed("multiply", &[other], Operation::Multiply {})
    }
}
