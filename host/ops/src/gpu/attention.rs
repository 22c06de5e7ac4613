//! Launches the flash attention of `kernels/attention.cu` and `kernels/wide_attention.cu`.

use std::cmp::Reverse;

use candle_core::{DType, Result, Tensor};

use super::launching::{PACK, WARP, count, input, int, narrowed, output};
use super::{Argument, Driver, TunedGpu};
use crate::{Attended, AttentionGradients, AttentionShape, Kernels, Mask};

const TILE: usize = 64;
const WIDTHS: [usize; 4] = [32, 64, 96, 128];
/// After each row of a `Tile`.
const SPARE_BYTES: usize = 16;
/// Of `QueryFacts`.
const FACTS_BYTES: usize = 16;
/// As in `kernels/wide_attention.cu`.
const PART: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Flash {
    /// The kernels that hold heads of up to this width.
    Whole(usize),
    Wide,
    Biased,
}

impl Flash {
    /// The kernels that take such heads of keys and values, or why there are none.
    pub fn choose(
        dims: [usize; 2],
        has_bias: bool,
        has_softcap: bool,
        dtype: DType,
    ) -> std::result::Result<Self, String> {
        if has_bias && has_softcap {
            return Err("flash attention takes no position bias beside a soft-cap".to_owned());
        }
        if !dims.iter().all(|dim| dim.is_multiple_of(PACK)) {
            return Err(format!("flash attention needs heads in multiples of {PACK}"));
        }
        if has_bias {
            return Ok(Self::Biased);
        }
        let width = WIDTHS.into_iter().find(|&width| width >= dims[0]);
        let is_usual = dtype == DType::BF16 && dims[0] == dims[1] && !has_softcap;
        Ok(width.filter(|_| is_usual).map_or(Self::Wide, Self::Whole))
    }

    pub fn of(shape: &AttentionShape, dtype: DType) -> std::result::Result<Self, String> {
        Self::choose(
            [shape.head_dim, shape.value_dim],
            shape.bias.is_some(),
            shape.softcap.is_some(),
            dtype,
        )
    }

    /// The kernel's name, its blocks for each tile, and its shared memory.
    fn kernel(self, pass: Pass, shape: &AttentionShape, dtype: DType) -> (String, usize, usize) {
        let tile_bytes = |width| TILE * (width * dtype.size_in_bytes() + SPARE_BYTES);
        let (form, columns) = match (self, dtype) {
            (Self::Biased, _) => ("biased", 64),
            (_, DType::BF16) => ("wide", 128),
            _ => ("wide", 64),
        };
        let [of_keys, of_values] =
            [shape.head_dim, shape.value_dim].map(|dim| dim.div_ceil(columns));
        let (name, tiles, facts_bytes, wide_blocks) = match pass {
            Pass::Forward => ("attend", 3, 0, of_values),
            Pass::Queries => ("differentiate_queries", 4, 0, of_keys),
            Pass::Keys => ("differentiate_keys", 5, TILE * FACTS_BYTES, of_keys + of_values),
        };
        match self {
            Self::Whole(width) => {
                (format!("{name}_{width}"), 1, tiles * tile_bytes(width) + facts_bytes)
            }
            Self::Wide | Self::Biased => (
                format!("{name}_{form}"),
                wide_blocks,
                2 * tile_bytes(PART) + tile_bytes(columns) + facts_bytes,
            ),
        }
    }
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

/// For each of the queries' `rows`, how many before it and after it are in its block.
fn reach(shape: &AttentionShape, rows: usize) -> Vec<u32> {
    let mut reach = vec![[0; 2]; rows];
    for block in &shape.blocks {
        for row in block.clone() {
            reach[row] = [row - block.start, block.end - row - 1].map(|count| count as u32);
        }
    }
    reach.into_flattened()
}

impl<D: Driver> TunedGpu<D> {
    pub(super) fn flash_forward(
        &self,
        qkv: [&Tensor; 3],
        shape: &AttentionShape,
        form: Flash,
    ) -> Result<Attended> {
        let out = self.empty((qkv[0].dim(0)?, shape.heads * shape.value_dim))?;
        let remainder = self.empty(out.shape())?;
        let log_sums = self.empty_f32(out.dim(0)? * shape.heads)?;
        self.launch_tiles(
            Pass::Forward,
            form,
            (&[output(&out), output(&remainder), output(&log_sums)], shape.heads, None),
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
        form: Flash,
    ) -> Result<AttentionGradients> {
        let [out, remainder, log_sums] = saved else {
            candle_core::bail!("attention saved nothing")
        };
        let dq = self.empty(qkv[0].shape())?;
        let means = self.empty_f32(log_sums.elem_count())?;
        let sinks =
            shape.sinks.as_ref().map(|_| self.empty((dq.dim(0)?, shape.heads))).transpose()?;
        let own = [
            output(&dq),
            output(&means),
            Argument::Out(sinks.as_ref()),
            input(dy),
            input(out),
            input(remainder),
            input(log_sums),
        ];
        let tiles = work(shape, Pass::Queries)?.len() / 5;
        let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, self.driver.device());
        let partial_sums =
            shape.bias.as_ref().map(|bias| zeros(&[tiles, bias.elem_count()])).transpose()?;
        self.launch_tiles(
            Pass::Queries,
            form,
            (&own, shape.heads, partial_sums.as_ref()),
            qkv,
            shape,
        )?;
        let total = |(bias, sums): (&Tensor, Tensor)| {
            let (total, len) = (zeros(bias.dims())?, bias.elem_count());
            self.launch_threads(
                "add_partial_sums",
                len,
                &[output(&total), input(&sums), int(tiles)?, int(len)?],
            )?;
            self.cast(&total, self.dtype)
        };
        let bias = shape.bias.as_ref().zip(partial_sums).map(total).transpose()?;

        // With few key heads, each query head gets blocks of its own.
        let blocks = work(shape, Pass::Keys)?.len() / 5 * shape.kv_heads;
        let parts = if blocks < D::ENOUGH_BLOCKS { shape.heads } else { shape.kv_heads };
        let (keys, size) = (qkv[1].dim(0)?, parts / shape.kv_heads);
        let (dk, dv) = (
            self.empty((keys, parts * shape.head_dim))?,
            self.empty((keys, parts * shape.value_dim))?,
        );
        let own =
            [output(&dk), output(&dv), input(dy), input(log_sums), input(&means), int(parts)?];
        self.launch_tiles(Pass::Keys, form, (&own, parts, None), qkv, shape)?;
        let summed = |each: Tensor, width: usize| {
            if size == 1 {
                return Ok(each);
            }
            let (sum, groups) =
                (self.empty((keys, shape.kv_heads * width))?, keys * shape.kv_heads);
            let arguments = [output(&sum), input(&each), count(groups), int(width)?, int(size)?];
            self.launch_packs("sum_parts", (groups, width), &arguments).map(|()| sum.clone())
        };
        Ok(AttentionGradients {
            qkv: [dq, summed(dk, shape.head_dim)?, summed(dv, shape.value_dim)?],
            bias,
            sinks,
        })
    }

    /// `own` are the arguments that come before any `BIAS_PARAMETERS`. Each of so many `heads` gets blocks.
    fn launch_tiles(
        &self,
        pass: Pass,
        form: Flash,
        (own, heads, partial_sums): (&[Argument], usize, Option<&Tensor>),
        qkv: [&Tensor; 3],
        shape: &AttentionShape,
    ) -> Result<()> {
        let (kernel, parts, shared_bytes) = form.kernel(pass, shape, self.dtype);
        let bias = match &shape.bias {
            Some(bias) => vec![input(bias), Argument::Out(partial_sums), int(bias.dim(0)?)?],
            None => Vec::new(),
        };
        let all_keys = qkv[1].dim(0)?;
        let window = match shape.mask {
            Mask::Full => 0,
            Mask::Causal { window } => window.unwrap_or(all_keys).min(all_keys),
        };
        let work = self.table(&work(shape, pass)?)?;
        let dropout = self.device_dropout(shape.dropout.as_ref())?;
        let queries = qkv[0].dim(0)?;
        let reach =
            (!shape.blocks.is_empty()).then(|| self.table(&reach(shape, queries))).transpose()?;
        let tables =
            [Argument::In(shape.sinks.as_ref()), input(&work), Argument::In(reach.as_ref())];
        let sizes = [shape.heads, shape.kv_heads, shape.head_dim, shape.value_dim, window];
        let sizes = sizes.into_iter().map(int).collect::<Result<Vec<_>>>()?;
        let factors = [shape.scale, shape.softcap.unwrap_or(0.0)].map(Argument::Float);
        let arguments =
            [own, &bias, &qkv.map(input), &tables, &sizes, &factors, &dropout.arguments()].concat();
        let blocks = [work.elem_count() / 5 * heads, parts];
        self.launch(&kernel, blocks, 4 * WARP, shared_bytes, &arguments)
    }
}
