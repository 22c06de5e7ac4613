//! The arithmetic of training: the matrix products and attention, without any recomputation.

use super::Load;
use crate::parameters::{self, ParameterSpec};
use crate::schema::{Blocks, Model, Part};

/// Floating-point operations for each unit of a sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flops {
    token: f64,
    supervised: f64,
    source: f64,
    tile: f64,
    /// For each query and key that it sees.
    decoder_pair: f64,
    encoder_pair: f64,
    window: Option<usize>,
}

impl Flops {
    pub fn of(model: &Model) -> Self {
        let (decoder, specs) = (&model.decoder, parameters::list(model));
        let mut flops = Self { window: decoder.blocks.attention.window, ..Self::default() };
        let positions = model.vision.as_ref().map_or(0, |vision| vision.positions()) as f64;
        let head = if decoder.tied_head { "decoder.embedding" } else { "decoder.head" };
        let mut is_reached = false;
        for spec in &specs {
            is_reached |= spec.is_trained;
            // The product itself, the input's gradient, and the weight's.
            let passes =
                |is_reached: bool| 1.0 + f64::from(is_reached) + f64::from(spec.is_trained);
            let product = 2.0 * spec.elements() as f64 * share_in_use(spec, &decoder.blocks);
            let own = product * passes(is_reached);
            let attention = match spec.name.ends_with(".attention.query.weight") {
                true => 4.0 * spec.shape[0] as f64 * if is_reached { 3.0 } else { 1.0 },
                false => 0.0,
            };
            let reads_source =
                ["*.cross_attention.key", "*.cross_attention.value"].map(|name| spec.matches(name));
            match spec.part {
                _ if spec.matches(head) => flops.supervised += product * passes(true),
                _ if spec.shape.len() < 2 => {}
                Part::Connector => flops.tile += own * model.tokens_per_tile() as f64,
                _ if spec.block.is_none() && !spec.matches("vision.patches") => {}
                Part::Vision => flops.tile += (own + attention * positions) * positions,
                Part::Encoder => {
                    flops.source += own;
                    flops.encoder_pair += attention;
                }
                Part::Decoder if reads_source.contains(&true) => flops.source += own,
                Part::Decoder => {
                    flops.token += own;
                    flops.decoder_pair += attention;
                }
            }
        }
        flops
    }

    pub fn for_sample(&self, load: Load) -> f64 {
        let [tokens, supervised, source, tiles] =
            [load.tokens, load.supervised, load.source, load.tiles].map(|count| count as f64);
        let reach = self.window.map_or(tokens, |window| tokens.min(window as f64));
        let causal_pairs = reach * (tokens - (reach - 1.0) / 2.0);
        self.token * tokens
            + self.supervised * supervised
            + self.source * source
            + self.tile * tiles
            + self.decoder_pair * (causal_pairs + tokens * source)
            + self.encoder_pair * source * source
    }
}

fn share_in_use(spec: &ParameterSpec, blocks: &Blocks) -> f64 {
    let experts = blocks.mlp.experts.filter(|_| spec.matches("*.experts"));
    experts.map_or(1.0, |experts| experts.top_k as f64 / experts.count as f64)
}
