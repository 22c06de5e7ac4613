//! A whole model: its loss on a batch, and its logits for the next token.

use candle_core::{DType, Result, Tensor};
use recipec_data::Sample;
use recipec_ops::{Backend, LossShape, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::Model;

use crate::decoder::Decoder;
use crate::rows::Rows;
use crate::vision::Vision;
use crate::{Host, KvCache, Weights};

/// What a training pass needs beyond a measuring one.
#[derive(Clone, Copy)]
pub struct Learning<'a> {
    /// A dropout key for each sample.
    pub keys: &'a [Key],
    /// The weight of one token's loss in the gradient.
    pub gradient_scale: f32,
    pub label_smoothing: f32,
    pub recompute: bool,
}

pub struct Network {
    vision: Option<Vision>,
    decoder: Decoder,
}

impl Network {
    pub fn new(model: &Model, weights: &Weights) -> Result<Self> {
        let parts = model.vision.as_ref().zip(model.connector.as_ref());
        let vision = parts.map(|(vision, connector)| Vision::new(vision, connector, weights));
        Ok(Self { vision: vision.transpose()?, decoder: Decoder::new(&model.decoder, weights)? })
    }

    /// The loss of each supervised token, if there is one, still on the device. With `learning`,
    /// dropout is on and the gradients are added to the parameters' buffers.
    pub fn losses(
        &self,
        backend: &Backend,
        host: &dyn Host,
        batch: &[Sample],
        learning: Option<Learning>,
    ) -> Result<Option<Tensor>> {
        let all_labels = batch.iter().flat_map(|sample| &sample.labels);
        let (supervised, labels): (Vec<u32>, Vec<u32>) =
            (0..).zip(all_labels).filter_map(|(row, label)| Some((row, (*label)?))).unzip();
        if labels.is_empty() {
            return Ok(None);
        }
        let lengths: Vec<_> = batch.iter().map(|sample| sample.tokens.len()).collect();
        let rows = self.decoder.with_rotation(Rows::of_sequences(&lengths, learning));
        let tile_rows = self.vision.as_ref().map(|vision| vision.rows(batch, learning));

        let mut tape =
            if learning.is_some() { Tape::training(backend) } else { Tape::inference(backend) };
        let mut x = self.embed(&mut tape, batch, tile_rows.as_ref(), host)?;
        x = self.decoder.forward(&mut tape, x, &rows, host, None)?;
        if supervised.len() < rows.positions.len() {
            x = tape.select_rows(&x, supervised)?;
        }
        x = self.decoder.final_norm(&mut tape, &x)?;
        let shape = LossShape {
            labels: &labels,
            smoothing: learning.map_or(0.0, |learning| learning.label_smoothing),
            gradient_scale: learning.map(|learning| learning.gradient_scale),
        };
        tape.finish_with_loss(x, &self.decoder.head.weight, &shape).map(Some)
    }

    /// Appends the tokens of `piece` to the cache, and returns the logits of the token after them.
    pub fn next_logits(
        &self,
        backend: &Backend,
        host: &dyn Host,
        piece: &Sample,
        cache: &mut KvCache,
    ) -> Result<Vec<f32>> {
        let batch = std::slice::from_ref(piece);
        let rows = self.decoder.with_rotation(Rows::continuing(cache.tokens(), piece.tokens.len()));
        let tile_rows = self.vision.as_ref().map(|vision| vision.rows(batch, None));
        let mut tape = Tape::inference(backend);
        let mut x = self.embed(&mut tape, batch, tile_rows.as_ref(), host)?;
        x = self.decoder.forward(&mut tape, x, &rows, host, Some(cache))?;
        x = tape.select_rows(&x, vec![piece.tokens.len() as u32 - 1])?;
        x = self.decoder.final_norm(&mut tape, &x)?;
        tape.linear(&x, &self.decoder.head)?.value().squeeze(0)?.to_dtype(DType::F32)?.to_vec1()
    }

    /// The tokens' embeddings, with the pictures' features in place of their tokens.
    fn embed<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        batch: &[Sample],
        tile_rows: Option<&'a Rows>,
        host: &'a dyn Host,
    ) -> Result<Var> {
        let tokens: Vec<_> = batch.iter().flat_map(|sample| &sample.tokens).copied().collect();
        let mut sources: Vec<u32> = (0..tokens.len() as u32).collect();
        let text = self.decoder.embed(tape, tokens)?;
        let Some((vision, rows)) =
            self.vision.as_ref().zip(tile_rows.filter(|rows| !rows.sequences.is_empty()))
        else {
            return Ok(text);
        };
        let (mut start, mut feature) = (0, sources.len() as u32);
        for sample in batch {
            for &position in &sample.image_positions {
                sources[start + position] = feature;
                feature += 1;
            }
            start += sample.tokens.len();
        }
        let features = vision.forward(tape, batch, rows, host)?;
        let both = tape.join_rows(&text, &features)?;
        tape.select_rows(&both, sources)
    }
}
