//! The tensors that a model description implies, and the optimizer's treatment of each.

use crate::schema::{
    Blocks, Connector, Decoder, MlpKind, Model, Optimizer, Part, Positions, Vision,
};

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
    pub part: Part,
    /// Rows at the end that stored weights lack.
    pub added_rows: usize,
    /// False if it is frozen or takes no part in the loss.
    pub is_trained: bool,
    /// Its block, counted over all the blocks that the forward pass goes through.
    pub block: Option<usize>,
}

/// Whether `pattern` is `name` or a dotted prefix of it, with `*` for any text.
pub fn matches(name: &str, pattern: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(mut rest) = name.strip_prefix(pieces.next().unwrap_or_default()) else {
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

impl ParameterSpec {
    pub fn elements(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }

    pub fn matches(&self, pattern: &str) -> bool {
        matches(&self.name, pattern)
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
    let mut list = List { specs: Vec::new(), part: Part::Vision, is_used: true, blocks: 0 };
    if let Some((vision, connector)) = model.vision.as_ref().zip(model.connector.as_ref()) {
        list.vision(vision);
        list.connector(connector, vision.blocks.width, model.decoder.blocks.width);
    }
    list.decoder(&model.decoder);
    for spec in &mut list.specs {
        spec.is_trained &= !model.frozen.iter().any(|pattern| spec.matches(pattern));
    }
    list.specs
}

/// The number of weights in the model, and how many of them are trained.
pub fn count(model: &Model) -> (u64, u64) {
    list(model).iter().fold((0, 0), |(all, trained), spec| {
        let elements = spec.elements();
        (
            all.saturating_add(elements),
            trained.saturating_add(if spec.is_trained { elements } else { 0 }),
        )
    })
}

struct List {
    specs: Vec<ParameterSpec>,
    /// These two apply to what is added next.
    part: Part,
    is_used: bool,
    blocks: usize,
}

impl List {
    fn push(&mut self, name: &str, shape: &[usize], init: Init) {
        let Self { part, is_used: is_trained, .. } = *self;
        let name = format!("{}.{name}", part.name());
        self.specs.push(ParameterSpec {
            name,
            shape: shape.to_vec(),
            init,
            part,
            added_rows: 0,
            is_trained,
            block: None,
        });
    }

    fn layer(&mut self, name: &str, shape: &[usize], init: Init, bias: bool) {
        self.push(&format!("{name}.weight"), shape, init);
        if bias {
            self.push(&format!("{name}.bias"), &shape[..1], Init::Constant(0.0));
        }
    }

    fn linear(&mut self, name: &str, shape: [usize; 2], std: f64, bias: bool) {
        self.layer(name, &shape, Init::Normal { std }, bias);
    }

    fn norm(&mut self, name: &str, blocks: &Blocks) {
        self.layer(name, &[blocks.width], Init::Constant(1.0), blocks.norm.bias);
    }

    fn vision(&mut self, vision: &Vision) {
        let (width, patch, std) = (vision.blocks.width, vision.patch_size, vision.init_std);
        self.layer("patches", &[width, 3, patch, patch], Init::Normal { std }, vision.patch_bias);
        if vision.class_token {
            self.push("class_token", &[width], Init::Normal { std });
        }
        self.linear("positions", [vision.positions(), width], std, false);
        if vision.input_norm {
            self.norm("input_norm", &vision.blocks);
        }
        for layer in 0..vision.blocks.layers {
            self.is_used = layer < vision.used_layers();
            self.block(layer, &vision.blocks, std);
        }
        self.is_used = vision.features.final_norm;
        self.norm("final_norm", &vision.blocks);
    }

    /// Fresh projections have the variance of PyTorch's `Linear`.
    fn connector(&mut self, connector: &Connector, vision_width: usize, width: usize) {
        (self.part, self.is_used) = (Part::Connector, true);
        let mut project = |name, inputs: usize| {
            self.linear(
                name,
                [width, inputs],
                (3.0 * inputs as f64).sqrt().recip(),
                connector.bias,
            );
        };
        project("input", vision_width * connector.merge.pow(2));
        if connector.activation.is_some() {
            project("output", width);
        }
    }

    fn decoder(&mut self, decoder: &Decoder) {
        (self.part, self.is_used) = (Part::Decoder, true);
        self.vocabulary("embedding", decoder);
        if let Positions::Learned { max_len } = decoder.positions {
            self.linear("positions", [max_len, decoder.blocks.width], decoder.init_std, false);
        }
        for layer in 0..decoder.blocks.layers {
            self.block(layer, &decoder.blocks, decoder.init_std);
        }
        self.norm("final_norm", &decoder.blocks);
        if !decoder.tied_head {
            self.vocabulary("head", decoder);
        }
    }

    fn vocabulary(&mut self, name: &str, decoder: &Decoder) {
        self.linear(name, [decoder.vocab_size, decoder.blocks.width], decoder.init_std, false);
        if let Some(spec) = self.specs.last_mut() {
            spec.added_rows = decoder.added_rows.min(decoder.vocab_size - 1);
        }
    }

    fn block(&mut self, layer: usize, blocks: &Blocks, std: f64) {
        let Blocks { width, ref attention, ref mlp, .. } = *blocks;
        let residual_std = std / (2.0 * blocks.layers as f64).sqrt();
        let queries = attention.heads * attention.head_dim;
        let keys = attention.kv_heads * attention.head_dim;
        let name = |part: &str| format!("blocks.{layer}.{part}");

        let first = self.specs.len();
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
        if self.is_used {
            self.specs[first..].iter_mut().for_each(|spec| spec.block = Some(self.blocks));
            self.blocks += 1;
        }
    }
}
