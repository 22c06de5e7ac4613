//! Launches the flash attention of `kernels/attention.cu`.

use std::cmp::Reverse;

use candle_core::{DType, Result, Tensor};

use super::launching::{PACK, WARP, input, int, narrowed, output};
use super::{Argument, Driver, TunedGpu};
use crate::{Attended, AttentionShape, Mask};

const TILE: usize = 64;
const WIDTHS: [usize; 4] = [32, 64, 96, 128];
/// Of `QueryFacts`.
const FACTS_BYTES: usize = 16;

/// The width of the kernels that take this head, or why there are none.
pub(super) fn width_for(
    head_dim: usize,
    has_bias: bool,
    dtype: DType,
) -> std::result::Result<usize, String> {
    if has_bias {
        return Err("flash attention takes no position bias".to_owned());
    }
    if dtype != DType::BF16 {
        return Err("flash attention needs `train.precision=bf16`".to_owned());
    }
    let width = WIDTHS.into_iter().find(|&width| width >= head_dim);
    width.filter(|_| head_dim.is_multiple_of(PACK)).ok_or_else(|| {
        format!("flash attention needs heads of up to 128 numbers, in multiples of {PACK}")
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Queries,
    Keys,
}

/// Five numbers for each tile. Causal tiles with the most work come first, so that no long one
/// is left for the end.
fn work(shape: &AttentionShape, pass: Pass) -> Result<Vec<u32>> {
    let mut tiles = Vec::new();
    for sequence in &shape.sequences {
        let (queries, keys) = (&sequence.queries, &sequence.keys);
        let rows = if pass == Pass::Keys { keys.len() } else { queries.len() };
        tiles.extend((0..rows).step_by(TILE).map(|start| {
            let effort = if pass == Pass::Keys { rows - start } else { start };
            (effort, [queries.start, queries.len(), keys.start, keys.len(), start])
        }));
    }
    tiles.sort_by_key(|(effort, _)| Reverse(*effort));
    tiles.into_iter().flat_map(|(_, numbers)| numbers).map(narrowed).collect()
}

impl<D: Driver> TunedGpu<D> {
    pub(super) fn flash_forward(
        &self,
        qkv: [&Tensor; 3],
        shape: &AttentionShape,
        width: usize,
    ) -> Result<Attended> {
        let out = self.empty(qkv[0].shape())?;
        let remainder = self.empty(qkv[0].shape())?;
        let log_sums = self.empty_f32(out.dim(0)? * shape.heads)?;
        self.launch_tiles(
            Pass::Forward,
            width,
            &[output(&out), output(&remainder), output(&log_sums)],
            qkv,
            shape,
        )?;
        Ok(Attended { output: out.clone(), saved: vec![out, remainder, log_sums] })
    }

    pub(super) fn flash_backward(
        &self,
        dy: &Tensor,
        qkv: [&Tensor; 3],
        saved: &[Tensor],
        shape: &AttentionShape,
        width: usize,
    ) -> Result<[Tensor; 3]> {
        let [out, remainder, log_sums] = saved else {
            candle_core::bail!("attention saved nothing")
        };
        let [dq, dk, dv] = qkv.map(|x| self.empty(x.shape()));
        let dq = dq?;
        let dk = dk?;
        let dv = dv?;
        let means = self.empty_f32(log_sums.elem_count())?;
        let own =
            [output(&dq), output(&means), input(dy), input(out), input(remainder), input(log_sums)];
        self.launch_tiles(Pass::Queries, width, &own, qkv, shape)?;
        let own = [output(&dk), output(&dv), input(dy), input(log_sums), input(&means)];
        self.launch_tiles(Pass::Keys, width, &own, qkv, shape)?;
        Ok([dq, dk, dv])
    }

    /// `own` are the arguments that come before `ATTENTION_PARAMETERS`.
    fn launch_tiles(
        &self,
        pass: Pass,
        width: usize,
        own: &[Argument],
        qkv: [&Tensor; 3],
        shape: &AttentionShape,
    ) -> Result<()> {
        let tile_bytes = TILE * (width + PACK) * DType::BF16.size_in_bytes();
        let (kernel, heads, shared_bytes) = match pass {
            Pass::Forward => ("attend", shape.heads, 3 * tile_bytes),
            Pass::Queries => ("differentiate_queries", shape.heads, 4 * tile_bytes),
            Pass::Keys => {
                ("differentiate_keys", shape.kv_heads, 5 * tile_bytes + TILE * FACTS_BYTES)
            }
        };
        let all_keys = qkv[1].dim(0)?;
        let window = match shape.mask {
            Mask::Full => 0,
            Mask::Causal { window } => window.unwrap_or(all_keys).min(all_keys),
        };
        let work = self.table(&work(shape, pass)?)?;
        let dropout = self.device_dropout(shape.dropout.as_ref())?;
        let sizes = [int(shape.heads)?, int(shape.kv_heads)?, int(shape.head_dim)?, int(window)?];
        let scale = [Argument::Float(shape.scale)];
        let arguments =
            [own, &qkv.map(input), &[input(&work)], &sizes, &scale, &dropout.arguments()].concat();
        let blocks = [work.elem_count() / 5 * heads, 1];
        self.launch(&format!("{kernel}_{width}"), blocks, 4 * WARP, shared_bytes, &arguments)
    }
}
