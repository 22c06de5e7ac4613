//! Walks a model's description, and names each tensor on the way.

use super::{Init, ParameterSpec, matches};
use crate::schema::{
    Attention, Blocks, Connector, Decoder, Encoder, Lora, MlpKind, Model, Part, Positions, Vision,
};

/// Every parameter of the model, in the order of the forward pass.
pub fn list(model: &Model) -> Vec<ParameterSpec> {
    let mut list = List {
        specs: Vec::new(),
        part: Part::Vision,
        is_used: true,
        blocks: 0,
        lora: model.lora.as_ref(),
    };
    if let Some((vision, connector)) = model.vision.as_ref().zip(model.connector.as_ref()) {
        list.vision(vision);
        list.connector(connector, vision.feature_width(), model.decoder.blocks.width);
    }
    // A shared embedding comes before the encoder, which it feeds.
    list.begin(Part::Decoder);
    list.vocabulary("embedding", &model.decoder);
    if let Some(encoder) = &model.encoder {
        list.encoder(encoder, model.decoder.init_std);
    }
    list.decoder(&model.decoder, model.encoder.as_ref().map(|encoder| encoder.blocks.width));
    for spec in list.specs.iter_mut().filter(|spec| !spec.is_adapter) {
        let mut saved = model.lora.iter().flat_map(|lora| &lora.modules_to_save);
        spec.is_trained &= !model.frozen.iter().any(|pattern| spec.matches(pattern))
            || saved.any(|pattern| spec.matches(pattern));
    }
    list.specs
}

struct List<'a> {
    lora: Option<&'a Lora>,
    specs: Vec<ParameterSpec>,
    /// These two apply to what is added next.
    part: Part,
    is_used: bool,
    blocks: usize,
}

impl List<'_> {
    fn begin(&mut self, part: Part) {
        (self.part, self.is_used) = (part, true);
    }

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
            is_adapter: false,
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

    /// A projection inside a block, with an adapter if it is a target.
    fn projection(&mut self, name: &str, [outputs, inputs]: [usize; 2], std: f64, bias: bool) {
        self.linear(name, [outputs, inputs], std, bias);
        let whole_name = format!("{}.{name}", self.part.name());
        let is_target =
            |lora: &&Lora| lora.targets.iter().any(|target| matches(&whole_name, target));
        let Some(lora) = self.lora.filter(|lora| self.is_used && is_target(lora)) else { return };
        let first = self.specs.len();
        self.push(
            &format!("{name}.lora_a"),
            &[lora.rank, inputs],
            Init::Normal { std: like_pytorch(inputs) },
        );
        self.push(&format!("{name}.lora_b"), &[outputs, lora.rank], Init::Constant(0.0));
        self.specs[first..].iter_mut().for_each(|spec| spec.is_adapter = true);
    }

    fn norm(&mut self, name: &str, blocks: &Blocks) {
        self.layer(name, &[blocks.width], Init::Constant(1.0), blocks.norm.bias);
    }

    fn vision(&mut self, vision: &Vision) {
        let (width, patch, std) = (vision.blocks.width, vision.patch_size, vision.init_std);
        let shape: &[_] = if vision.channels_last {
            &[width, 3 * patch * patch]
        } else {
            &[width, 3, patch, patch]
        };
        self.layer("patches", shape, Init::Normal { std }, vision.patch_bias);
        if vision.class_token {
            self.push("class_token", &[width], Init::Normal { std });
        }
        self.linear("positions", [vision.positions(), width], std, false);
        if vision.input_norm {
            self.norm("input_norm", &vision.blocks);
        }
        for layer in 0..vision.blocks.layers {
            self.is_used = layer < vision.used_layers();
            self.block(layer, &vision.blocks, std, None);
        }
        self.is_used = vision.features.final_norm;
        if !vision.without_final_norm {
            self.norm("final_norm", &vision.blocks);
        }
    }

    fn connector(&mut self, connector: &Connector, features: usize, width: usize) {
        self.begin(Part::Connector);
        if connector.marks_padding {
            self.layer("padding", &[2, features], Init::Constant(0.0), false);
        }
        let mut project =
            |name, shape: [usize; 2], bias| self.linear(name, shape, like_pytorch(shape[1]), bias);
        let mut inputs = features.saturating_mul(connector.merge.pow(2));
        if let Some(Attention { heads, kv_heads, head_dim, qkv_bias, output_bias, .. }) =
            connector.pooling
        {
            inputs = heads * head_dim;
            project("pooling.query", [inputs, features], qkv_bias);
            project("pooling.key", [kv_heads * head_dim, features], qkv_bias);
            project("pooling.value", [kv_heads * head_dim, features], qkv_bias);
            project("pooling.output", [inputs, inputs], output_bias);
        }
        let inner = connector.gated_ffn.unwrap_or(width);
        if connector.gated_ffn.is_some() {
            project("gate", [inner, inputs], connector.bias);
        }
        project("input", [inner, inputs], connector.bias);
        if connector.activation.is_some() {
            project("output", [width, inner], connector.bias);
        }
    }

    fn encoder(&mut self, encoder: &Encoder, std: f64) {
        self.begin(Part::Encoder);
        if let Some(rows) = encoder.vocab_size {
            self.linear("embedding", [rows, encoder.blocks.width], std, false);
        }
        self.stack(&encoder.positions, &encoder.blocks, std, None);
    }

    fn decoder(&mut self, decoder: &Decoder, source_width: Option<usize>) {
        self.begin(Part::Decoder);
        if decoder.input_only_rows > 0 {
            let shape = [decoder.input_only_rows, decoder.blocks.width];
            self.linear("input_only_embedding", shape, decoder.init_std, false);
        }
        self.stack(&decoder.positions, &decoder.blocks, decoder.init_std, source_width);
        if !decoder.tied_head {
            self.vocabulary("head", decoder);
        }
    }

    fn stack(
        &mut self,
        positions: &Positions,
        blocks: &Blocks,
        std: f64,
        source_width: Option<usize>,
    ) {
        match *positions {
            Positions::Learned { max_len } => {
                self.linear("positions", [max_len, blocks.width], std, false)
            }
            Positions::Relative { buckets, .. } => {
                self.linear("distances", [buckets, blocks.attention.heads], std, false)
            }
            Positions::Rope { .. } => {}
        }
        (0..blocks.layers).for_each(|layer| self.block(layer, blocks, std, source_width));
        self.norm("final_norm", blocks);
    }

    fn vocabulary(&mut self, name: &str, decoder: &Decoder) {
        self.linear(name, [decoder.vocab_size, decoder.blocks.width], decoder.init_std, false);
        if let Some(spec) = self.specs.last_mut() {
            spec.added_rows = decoder.added_rows.min(decoder.vocab_size - 1);
        }
    }

    /// With `source_width`, the block also attends to an encoder of that width.
    fn block(&mut self, layer: usize, blocks: &Blocks, std: f64, source_width: Option<usize>) {
        let Blocks { width, ref attention, ref mlp, .. } = *blocks;
        let residual_std = std / (2.0 * blocks.layers as f64).sqrt();
        let queries = attention.heads * attention.head_dim;
        let keys = attention.kv_heads * attention.head_dim;
        let first = self.specs.len();

        for (kind, attended) in [("attention", Some(width)), ("cross_attention", source_width)] {
            let (name, Some(attended)) = (format!("blocks.{layer}.{kind}"), attended) else {
                continue;
            };
            self.norm(&format!("{name}_norm"), blocks);
            self.projection(&format!("{name}.query"), [queries, width], std, attention.qkv_bias);
            self.projection(&format!("{name}.key"), [keys, attended], std, attention.qkv_bias);
            self.projection(&format!("{name}.value"), [keys, attended], std, attention.qkv_bias);
            self.projection(
                &format!("{name}.output"),
                [width, queries],
                residual_std,
                attention.output_bias,
            );
        }

        let name = format!("blocks.{layer}.mlp");
        self.norm(&format!("{name}_norm"), blocks);
        let mut names = vec![name.clone()];
        if let Some(experts) = mlp.experts {
            self.linear(&format!("{name}.router"), [experts.count, width], std, false);
            names = (0..experts.count).map(|expert| format!("{name}.experts.{expert}")).collect();
        }
        for name in names {
            if mlp.kind == MlpKind::Gated {
                self.projection(&format!("{name}.gate"), [mlp.ffn, width], std, mlp.bias);
            }
            self.projection(&format!("{name}.up"), [mlp.ffn, width], std, mlp.bias);
            self.projection(&format!("{name}.down"), [width, mlp.ffn], residual_std, mlp.bias);
        }
        if self.is_used {
            self.specs[first..].iter_mut().for_each(|spec| spec.block = Some(self.blocks));
            self.blocks += 1;
        }
    }
}

/// The standard deviation of a fresh `Linear` in PyTorch.
fn like_pytorch(inputs: usize) -> f64 {
    (3.0 * inputs as f64).sqrt().recip()
}
