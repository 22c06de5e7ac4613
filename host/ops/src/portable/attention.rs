//! Attention, a sequence and a tile of queries at a time.

use std::ops::Range;

use candle_core::{D, Result, Tensor};
use candle_nn::ops::log_softmax;

use super::activation::{softcapped, times_slope};
use crate::{AttentionGradients, AttentionShape, SequenceRows};

const TILE_ROWS: usize = 128;

/// One sequence's tensors as `[heads, rows, head_dim]`, with each key head repeated for its group.
struct Sequence<'a> {
    shape: &'a AttentionShape,
    rows: &'a SequenceRows,
    q: Tensor,
    k: Tensor,
    v: Tensor,
}

struct Softmax {
    probabilities: Tensor,
    /// What is left for the sinks.
    sunk: Option<Tensor>,
    /// Of the soft-cap.
    slope: Option<Tensor>,
}

fn split_heads(
    x: &Tensor,
    rows: &Range<usize>,
    heads: usize,
    shape: &AttentionShape,
) -> Result<Tensor> {
    let (len, head_dim) = (rows.len(), x.dim(1)? / heads);
    x.narrow(0, rows.start, len)?
        .reshape((len, heads, 1, head_dim))?
        .permute((1, 2, 0, 3))?
        .broadcast_as((heads, shape.heads / heads, len, head_dim))?
        .contiguous()?
        .reshape((shape.heads, len, head_dim))
}

fn join_heads(x: &Tensor) -> Result<Tensor> {
    x.transpose(0, 1)?.contiguous()?.flatten_from(1)
}

fn tile_of(x: &Tensor, tile: &Range<usize>) -> Result<Tensor> {
    x.narrow(1, tile.start, tile.len())?.contiguous()
}

impl<'a> Sequence<'a> {
    fn new(
        [q, k, v]: [&Tensor; 3],
        rows: &'a SequenceRows,
        shape: &'a AttentionShape,
    ) -> Result<Self> {
        let q = split_heads(q, &rows.queries, shape.heads, shape)?;
        Ok(Self {
            shape,
            rows,
            q,
            k: split_heads(k, &rows.keys, shape.kv_heads, shape)?,
            v: split_heads(v, &rows.keys, shape.kv_heads, shape)?,
        })
    }

    fn tiles(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.rows.queries.len();
        (0..len).step_by(TILE_ROWS).map(move |start| start..len.min(start + TILE_ROWS))
    }

    fn softmax(&self, tile: &Range<usize>) -> Result<Softmax> {
        let keys = self.rows.keys.len();
        let mask = tile.clone().flat_map(|query| {
            let visible = self.shape.visible(self.rows, query);
            (0..keys).map(move |key| if visible.contains(&key) { 0.0 } else { f32::NEG_INFINITY })
        });
        let mask = Tensor::from_vec(mask.collect(), (tile.len(), keys), self.q.device())?;
        let scores = (tile_of(&self.q, tile)?.matmul(&self.k.t()?)? * f64::from(self.shape.scale))?;
        let (scores, slope) = softcapped(scores, self.shape.softcap)?;
        let mut scores = scores.broadcast_add(&mask)?;
        if let Some(bias) = &self.shape.bias {
            let picked = bias.index_select(&self.distances(bias, tile)?, 0)?;
            scores = (picked.t()?.reshape(scores.shape())? + scores)?;
        }
        let Some(sinks) = &self.shape.sinks else {
            return Ok(Softmax {
                probabilities: log_softmax(&scores, D::Minus1)?.exp()?,
                sunk: None,
                slope,
            });
        };
        let sinks = sinks.reshape(((), 1, 1))?.broadcast_as((self.shape.heads, tile.len(), 1))?;
        let all = log_softmax(&Tensor::cat(&[scores, sinks], 2)?, D::Minus1)?.exp()?;
        let probabilities = all.narrow(2, 0, keys)?.contiguous()?;
        Ok(Softmax { probabilities, sunk: Some(all.narrow(2, keys, 1)?), slope })
    }

    /// The row of the bias for each query and key.
    fn distances(&self, bias: &Tensor, tile: &Range<usize>) -> Result<Tensor> {
        let (bias_rows, keys) = (bias.dim(0)?, self.rows.keys.len());
        let firsts =
            tile.clone().map(|query| AttentionShape::first_distance(bias_rows, self.rows, query));
        Tensor::from_iter(firsts.flat_map(|first| (first as u32..).take(keys)), bias.device())
    }

    fn dropped(&self, weights: &Tensor, tile: &Range<usize>) -> Result<Tensor> {
        let Some(dropout) = &self.shape.dropout else { return Ok(weights.clone()) };
        let first_row = self.rows.queries.start;
        let keys = self.rows.keys.len();
        let masks = (0..self.shape.heads)
            .flat_map(|head| tile.clone().map(move |query| dropout.mask(first_row + query, head)));
        let factors = masks.flat_map(|mask| (0..keys).map(move |key| mask.factor(key)));
        weights * Tensor::from_vec(factors.collect(), weights.shape(), weights.device())?
    }
}

pub(super) fn forward(qkv: [&Tensor; 3], shape: &AttentionShape) -> Result<Tensor> {
    let mut outputs = Vec::new();
    for rows in &shape.sequences {
        let sequence = Sequence::new(qkv, rows, shape)?;
        for tile in sequence.tiles() {
            let weights = sequence.dropped(&sequence.softmax(&tile)?.probabilities, &tile)?;
            outputs.push(join_heads(&weights.matmul(&sequence.v)?)?);
        }
    }
    Tensor::cat(&outputs, 0)
}

pub(super) fn backward(
    dy: &Tensor,
    qkv: [&Tensor; 3],
    shape: &AttentionShape,
) -> Result<AttentionGradients> {
    let mut dbias = shape.bias.as_ref().map(Tensor::zeros_like).transpose()?;
    let mut dq = Vec::new();
    let mut dk = Vec::new();
    let mut dv = Vec::new();
    let mut dsinks = Vec::new();
    for rows in &shape.sequences {
        let sequence = Sequence::new(qkv, rows, shape)?;
        let dy = split_heads(dy, &rows.queries, shape.heads, shape)?;
        let mut dk_sum = sequence.k.zeros_like()?;
        let mut dv_sum = sequence.v.zeros_like()?;
        for tile in sequence.tiles() {
            let dy = tile_of(&dy, &tile)?;
            let Softmax { probabilities, sunk, slope } = sequence.softmax(&tile)?;
            dv_sum = (dv_sum + sequence.dropped(&probabilities, &tile)?.t()?.matmul(&dy)?)?;
            let dprobabilities = sequence.dropped(&dy.matmul(&sequence.v.t()?)?, &tile)?;
            let mean = (&probabilities * &dprobabilities)?.sum_keepdim(D::Minus1)?;
            let dscores = (probabilities * dprobabilities.broadcast_sub(&mean)?)?;
            if let Some(dbias) = &mut dbias {
                let by_pair = dscores.flatten_from(1)?.t()?.contiguous()?;
                *dbias = dbias.index_add(&sequence.distances(dbias, &tile)?, &by_pair, 0)?;
            }
            if let Some(sunk) = sunk {
                dsinks.push(join_heads(&(sunk * mean)?.neg()?)?);
            }
            let dscores = (times_slope(dscores, slope)? * f64::from(shape.scale))?;
            dq.push(join_heads(&dscores.matmul(&sequence.k)?)?);
            dk_sum = (dk_sum + dscores.t()?.matmul(&tile_of(&sequence.q, &tile)?)?)?;
        }
        let grouped = (shape.kv_heads, shape.heads_per_key(), rows.keys.len(), ());
        dk.push(join_heads(&dk_sum.reshape(grouped)?.sum(1)?)?);
        dv.push(join_heads(&dv_sum.reshape(grouped)?.sum(1)?)?);
    }
    Ok(AttentionGradients {
        qkv: [Tensor::cat(&dq, 0)?, Tensor::cat(&dk, 0)?, Tensor::cat(&dv, 0)?],
        bias: dbias,
        sinks: shape.sinks.as_ref().map(|_| Tensor::cat(&dsinks, 0)).transpose()?,
    })
}
