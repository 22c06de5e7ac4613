//! Launches the kernels of `kernels/routing.cu`, `kernels/grouped.cu` and `kernels/nf4.cu`.

use candle_core::{DType, Result, Tensor};
use recipec_graph::nf4;
use recipec_plan::random::Key;
use recipec_plan::schema::{Experts, Scoring};

use super::Argument::{Float, In, Int};
use super::launching::{PACK, THREADS, WARP, count, input, int, output, signed};
use super::{Argument, Driver, TunedGpu};
use crate::{BalanceSlopes, Dropout, GroupedKernels, Routed, Stack};

/// A block's part of a result.
const TILE: [usize; 2] = [64, 128];
/// Of `Stages`.
const SHARED_BYTES: usize = 2 * 3 * TILE[0] * (TILE[0] + PACK) * size_of::<u16>();

/// `ROUTING_PARAMETERS`.
fn settings(routed: &Routed) -> Result<[Argument<'_>; 8]> {
    let spec = routed.spec;
    Ok([
        input(&routed.logits),
        count(routed.logits.dim(0)?),
        int(spec.count)?,
        int(spec.top_k)?,
        Int((spec.scoring == Scoring::Sigmoid).into()),
        Int(spec.renormalize.into()),
        Int(spec.learned_scales.into()),
        Float(spec.scale.unwrap_or(1.0) as f32),
    ])
}

impl<D: Driver> TunedGpu<D> {
    /// `own` are the arguments that come before `GROUPED_PARAMETERS`.
    fn launch_grouped(
        &self,
        kernel: &str,
        blocks: [usize; 2],
        own: &[Argument],
        stack: &Stack,
        routed: &Routed,
    ) -> Result<()> {
        let (outputs, inputs) = stack.first.dims2()?;
        let shared = [
            input(&routed.starts),
            count(stack.stride),
            int(stack.count)?,
            int(outputs)?,
            int(inputs)?,
        ];
        self.launch(kernel, blocks, 4 * WARP, SHARED_BYTES, &[own, &shared].concat())
    }
}

/// The most that the slots can need, however they are dealt.
fn blocks_by_slots(out: &Tensor, experts: usize) -> Result<[usize; 2]> {
    Ok([out.dim(0)? / TILE[0] + experts, out.dim(1)?.div_ceil(TILE[1])])
}

impl<D: Driver> GroupedKernels for TunedGpu<D> {
    fn route(&self, logits: &Tensor, spec: Experts, choice_bias: &[f32]) -> Result<Routed> {
        let rows = logits.dim(0)?;
        let (choices, words) =
            (rows * spec.top_k, |len: usize| self.driver.empty(len.into(), DType::U32));
        let routed = Routed {
            spec,
            logits: logits.clone(),
            scores: self.empty_f32(rows * spec.count)?,
            probabilities: self.empty_f32(rows * spec.count)?,
            experts: words(choices)?,
            weights: self.empty_f32(choices)?,
            slots: words(choices)?,
            rows: words(choices)?,
            starts: words(spec.count + 1)?,
        };
        let bias =
            (!choice_bias.is_empty()).then(|| self.driver.upload(choice_bias)).transpose()?;
        let groups = spec.groups.map_or([0; 3], |groups| [groups.count, groups.top_k, groups.best]);
        let own =
            [&routed.scores, &routed.probabilities, &routed.experts, &routed.weights].map(output);
        let options = [In(bias.as_ref()), int(groups[0])?, int(groups[1])?, int(groups[2])?];
        self.launch_threads(
            "route",
            rows * WARP,
            &[&own[..], &options, &settings(&routed)?].concat(),
        )?;
        let own = [&routed.slots, &routed.rows, &routed.starts].map(output);
        let arguments =
            [&own[..], &[input(&routed.experts), int(choices)?, int(spec.top_k)?]].concat();
        self.launch(
            "sort_choices",
            [spec.count, 1],
            THREADS,
            2 * THREADS * size_of::<u32>(),
            &arguments,
        )?;
        Ok(routed)
    }

    fn route_backward(
        &self,
        routed: &Routed,
        dweights: &Tensor,
        balance: Option<BalanceSlopes>,
    ) -> Result<Tensor> {
        let dlogits = self.empty(routed.logits.shape())?;
        let factors =
            balance.map(|it| self.frequencies.on_device(&self.driver, it.factors)).transpose()?;
        let sequences = balance.map(|it| self.table(it.sequences)).transpose()?;
        let arguments = [
            &[output(&dlogits)][..],
            &[dweights, &routed.scores, &routed.probabilities, &routed.experts].map(input),
            &[In(balance.map(|it| it.tallies)), In(factors.as_ref()), In(sequences.as_ref())],
            &settings(routed)?,
        ];
        self.launch_threads("route_backward", dlogits.dim(0)? * WARP, &arguments.concat())?;
        Ok(dlogits)
    }

    fn tally(&self, routed: &Routed, starts: &[u32]) -> Result<Tensor> {
        let Experts { count: experts, top_k, .. } = routed.spec;
        let (places, starts) = ((starts.len() - 1) * experts, self.table(starts)?);
        let sums = self.empty_f32(2 * places)?.reshape((1, ()))?;
        let pointers =
            [output(&sums), input(&routed.probabilities), input(&routed.experts), input(&starts)];
        let sizes = [count(places), int(experts)?, int(top_k)?];
        self.launch_threads("tally", places * WARP, &[&pointers[..], &sizes].concat())?;
        Ok(sums)
    }

    fn dispatch(&self, x: &Tensor, routed: &Routed) -> Result<Tensor> {
        self.copy_rows(x, Some(&routed.rows), (routed.rows.elem_count(), x.dim(1)?))
    }

    fn combine(&self, sorted: &Tensor, routed: &Routed, is_weighted: bool) -> Result<Tensor> {
        let dims = (routed.logits.dim(0)?, sorted.dim(1)?);
        let out = self.empty(dims)?;
        let pointers = [
            output(&out),
            input(sorted),
            input(&routed.slots),
            In(is_weighted.then_some(&routed.weights)),
        ];
        let sizes = [count(dims.0), int(dims.1)?, int(routed.spec.top_k)?];
        self.launch_packs("combine", dims, &[&pointers[..], &sizes].concat())?;
        Ok(out)
    }

    fn combine_backward(
        &self,
        dy: &Tensor,
        sorted: &Tensor,
        routed: &Routed,
    ) -> Result<[Tensor; 2]> {
        let (choices, width) = sorted.dims2()?;
        let results = [self.empty(sorted.shape())?, self.empty_f32(choices)?];
        let arguments = [
            &results.each_ref().map(output)[..],
            &[dy, sorted, &routed.slots, &routed.weights].map(input),
            &[count(choices), int(width)?, int(routed.spec.top_k)?],
        ];
        self.launch_threads("combine_backward", choices * WARP, &arguments.concat())?;
        Ok(results)
    }

    fn grouped_dropout(
        &self,
        x: &Tensor,
        dropout: &Dropout,
        sites: &[Key],
        routed: &Routed,
    ) -> Result<Tensor> {
        let (dims, dropout) = (x.dims2()?, self.device_dropout(Some(dropout))?);
        let (out, sites) = (self.empty(dims)?, self.driver.upload(&signed(sites))?);
        let arguments = [
            &[output(&out)][..],
            &[x, &routed.slots, &routed.experts, &sites].map(input),
            &[count(dims.0), int(dims.1)?, int(routed.spec.top_k)?],
            &dropout.arguments(),
        ];
        self.launch_packs("drop_out_slots", dims, &arguments.concat())?;
        Ok(out)
    }

    fn grouped_dequantize(&self, words: &Stack, layout: nf4::Layout) -> Result<Stack> {
        let ([outputs, inputs], numbers) = (layout.shape, layout.numbers());
        let out = self.empty((words.count * outputs, inputs))?;
        let nested = if layout.scales == nf4::Scales::Nested { layout.nested().start } else { 0 };
        let sizes =
            [words.stride, numbers, layout.codes().start, layout.scale_words().start, nested];
        let arguments = [&[output(&out), input(&words.first)][..], &sizes.map(count)].concat();
        let blocks = [numbers.div_ceil(PACK * THREADS), words.count];
        self.launch("dequantize", blocks, THREADS, 0, &arguments)?;
        Ok(Stack { first: out.narrow(0, 0, outputs)?, stride: numbers, count: words.count })
    }

    fn grouped_linear(
        &self,
        x: &Tensor,
        weights: &Stack,
        biases: Option<&Stack>,
        onto: Option<&Tensor>,
        routed: &Routed,
    ) -> Result<Tensor> {
        let out = self.empty((x.dim(0)?, weights.first.dim(0)?))?;
        let (bias, bias_stride) = (biases.map(|it| &it.first), biases.map_or(0, |it| it.stride));
        let own =
            [output(&out), In(onto), input(x), input(&weights.first), In(bias), count(bias_stride)];
        self.launch_grouped(
            "grouped_linear",
            blocks_by_slots(&out, weights.count)?,
            &own,
            weights,
            routed,
        )?;
        Ok(out)
    }

    fn grouped_input_grad(&self, dy: &Tensor, weights: &Stack, routed: &Routed) -> Result<Tensor> {
        let dx = self.empty((dy.dim(0)?, weights.first.dim(1)?))?;
        let own = [output(&dx), input(dy), input(&weights.first)];
        self.launch_grouped(
            "grouped_input_grad",
            blocks_by_slots(&dx, weights.count)?,
            &own,
            weights,
            routed,
        )?;
        Ok(dx)
    }

    fn grouped_weight_grad(
        &self,
        dy: &Tensor,
        x: &Tensor,
        grads: &Stack,
        routed: &Routed,
    ) -> Result<()> {
        let (outputs, inputs) = grads.first.dims2()?;
        let blocks = [outputs.div_ceil(TILE[0]) * inputs.div_ceil(TILE[1]), grads.count];
        self.launch_grouped(
            "grouped_weight_grad",
            blocks,
            &[output(&grads.first), input(dy), input(x)],
            grads,
            routed,
        )
    }

    fn grouped_bias_grad(&self, dy: &Tensor, grads: &Stack, routed: &Routed) -> Result<()> {
        let dims = (grads.count, dy.dim(1)?);
        let pointers = [output(&grads.first), input(dy), input(&routed.starts)];
        let sizes = [count(grads.stride), int(dims.0)?, int(dims.1)?];
        self.launch_packs("grouped_bias_grad", dims, &[pointers, sizes].concat())
    }
}
