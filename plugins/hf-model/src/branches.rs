//! The branches that many families' layers are made of.

use recipec_sdk::schema::{
    Attention, Blocks, Heads, Linear, Mlp, Node, Normalization, Rope, Tensor, nodes,
};

/// Attention with its four projections.
#[derive(Clone)]
pub struct SelfAttention {
    pub sizes: Attention,
    pub width: usize,
    pub heads: Heads,
    pub rope: Option<Rope>,
    /// On the queries and the keys, before RoPE.
    pub qk_norm: Option<Normalization>,
}

impl SelfAttention {
    pub fn new(sizes: &Blocks, rope: Option<&Rope>) -> Self {
        let heads = Heads::from(&sizes.attention);
        Self {
            sizes: sizes.attention.clone(),
            width: sizes.width,
            heads,
            rope: rope.cloned(),
            qk_norm: None,
        }
    }

    pub fn with_head_norm(self, norm: impl Into<Normalization>) -> Self {
        Self { qk_norm: Some(norm.into().per_head(self.sizes.head_dim)), ..self }
    }

    pub fn with_window(&self, window: Option<usize>) -> Self {
        Self { heads: self.heads.with_window(window), ..self.clone() }
    }

    pub fn forward<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        let (keys, values) = (self.keys(x), self.values(x));
        self.output(self.queries(x).attention("attention", keys, values, self.heads))
    }

    pub fn queries<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        self.placed(x.queries("attention", &self.sizes), "query")
    }

    pub fn keys<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        self.placed(x.keys("attention", &self.sizes), "key")
    }

    pub fn values<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        x.values("attention", &self.sizes)
    }

    /// Norms and turns a projection. Its `kind` is `query` or `key`.
    pub fn placed<'a>(&self, x: Tensor<'a>, kind: &str) -> Tensor<'a> {
        let x = self.qk_norm.map_or(x, |norm| x.norm(&format!("attention.{kind}_norm"), norm));
        self.rope.as_ref().map_or(x, |rope| x.rope(rope))
    }

    pub fn output<'a>(&self, mixed: Tensor<'a>) -> Tensor<'a> {
        mixed.linear(
            "attention.output",
            Linear::residual(self.width).with_bias(self.sizes.output_bias),
        )
    }
}

/// Adds a branch to the stream. A recipe's `dropout` applies here.
pub fn joined<'a>(x: Tensor<'a>, name: &str, branch: Tensor<'a>) -> Tensor<'a> {
    x + branch.dropout(&format!("{name}.dropout"), 0.0)
}

/// Llama's layer, with any two branches.
pub fn pre_norm_layer(
    norm: impl Into<Normalization>,
    mixer: impl for<'a> FnOnce(Tensor<'a>) -> Tensor<'a>,
    mlp: impl for<'a> FnOnce(Tensor<'a>) -> Tensor<'a>,
) -> Vec<Node> {
    let norm = norm.into();
    nodes(|x| {
        let x = joined(x, "attention", mixer(x.norm("attention_norm", norm)));
        joined(x, "mlp", mlp(x.norm("mlp_norm", norm)))
    })
}

/// The same MLP with another inner width.
pub fn resized(mlp: &Mlp, ffn: usize) -> Mlp {
    let mut other = mlp.clone();
    other.ffn = ffn;
    other
}
