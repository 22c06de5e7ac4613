//! The tensors that a model description implies, and the optimizer's treatment of each.

use crate::schema::{Blocks, MlpKind, Model, Optimizer, Positions};

/// How a fresh parameter is filled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    Constant(f32),
    Normal { std: f64 },
}

#[derive(Clone, Debug)]
pub struct ParameterSpec {
    /// The name in checkpoints and in `optimizer.groups`.
    pub name: String,
    /// Linear weights are `[outputs, inputs]`.
    pub shape: Vec<usize>,
    pub init: Init,
}

impl ParameterSpec {
    pub fn elements(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }

    /// Whether `pattern` is this name or a dotted prefix of it, with `*` for any text.
    pub fn matches(&self, pattern: &str) -> bool {
        let mut pieces = pattern.split('*');
        let Some(mut rest) = self.name.strip_prefix(pieces.next().unwrap_or_default()) else {
            return false;
        };
        let at_boundary = |rest: &str| rest.is_empty() || rest.starts_with('.');
        let Some(last) = pieces.next_back() else { return at_boundary(rest) };
        for piece in pieces {
            let Some((_, after)) = rest.split_once(piece) else { return false };
            rest = after;
        }
        rest.match_indices(last).any(|(start, _)| at_boundary(&rest[start + last.len()..]))
    }

    /// The factor on the learning rate, and the weight decay.
    pub fn lr_scale_and_decay(&self, optimizer: &Optimizer) -> (f64, f64) {
        let usual_decay = if self.shape.len() > 1 { optimizer.weight_decay } else { 0.0 };
        match optimizer.groups.iter().find(|group| self.matches(&group.parameters)) {
            Some(group) => (group.lr_scale, group.weight_decay.unwrap_or(usual_decay)),
            None => (1.0, usual_decay),
        }
    }
}

/// Every parameter of the model, in the order of the forward pass.
pub fn list(model: &Model) -> Vec<ParameterSpec> {
    let decoder = &model.decoder;
    let (width, std) = (decoder.blocks.width, decoder.init_std);
    let mut list = List::default();
    list.linear("decoder.embedding", [decoder.vocab_size, width], std, false);
    if let Positions::Learned { max_len } = decoder.positions {
        list.linear("decoder.positions", [max_len, width], std, false);
    }
    for layer in 0..decoder.blocks.layers {
        list.block(&format!("decoder.blocks.{layer}"), &decoder.blocks, std);
    }
    list.norm("decoder.final_norm", &decoder.blocks);
    if !decoder.tied_head {
        list.linear("decoder.head", [decoder.vocab_size, width], std, false);
    }
    list.0
}

/// The number of weights in the model.
pub fn count(model: &Model) -> u64 {
    list(model).iter().map(ParameterSpec::elements).fold(0, u64::saturating_add)
}

#[derive(Default)]
struct List(Vec<ParameterSpec>);

impl List {
    fn layer(&mut self, name: &str, shape: &[usize], init: Init, bias: bool) {
        self.0.push(ParameterSpec { name: format!("{name}.weight"), shape: shape.to_vec(), init });
        if bias {
            let (name, shape) = (format!("{name}.bias"), vec![shape[0]]);
            self.0.push(ParameterSpec { name, shape, init: Init::Constant(0.0) });
        }
    }

    fn linear(&mut self, name: &str, shape: [usize; 2], std: f64, bias: bool) {
        self.layer(name, &shape, Init::Normal { std }, bias);
    }

    fn norm(&mut self, name: &str, blocks: &Blocks) {
        self.layer(name, &[blocks.width], Init::Constant(1.0), blocks.norm.bias);
    }

    fn block(&mut self, block: &str, blocks: &Blocks, std: f64) {
        let Blocks { width, ref attention, ref mlp, .. } = *blocks;
        let residual_std = std / (2.0 * blocks.layers as f64).sqrt();
        let queries = attention.heads * attention.head_dim;
        let keys = attention.kv_heads * attention.head_dim;
        let name = |part: &str| format!("{block}.{part}");

        self.norm(&name("attention_norm"), blocks);
        self.linear(&name("attention.query"), [queries, width], std, attention.qkv_bias);
        self.linear(&name("attention.key"), [keys, width], std, attention.qkv_bias);
        self.linear(&name("attention.value"), [keys, width], std, attention.qkv_bias);
        let output = name("attention.output");
        self.linear(&output, [width, queries], residual_std, attention.output_bias);

        self.norm(&name("mlp_norm"), blocks);
        if mlp.kind == MlpKind::Gated {
            self.linear(&name("mlp.gate"), [mlp.ffn, width], std, mlp.bias);
        }
        self.linear(&name("mlp.up"), [mlp.ffn, width], std, mlp.bias);
        self.linear(&name("mlp.down"), [width, mlp.ffn], residual_std, mlp.bias);
    }
}
