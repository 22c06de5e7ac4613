//! Ops that run a tape of their own.

use candle_core::{Result, Tensor};

use super::{Tape, Var};
use crate::Op;

impl<'a> Tape<'a> {
    /// Starts an empty tape with an input whose gradient it keeps.
    fn leaf(&mut self, x: &Var, value: Tensor) -> Var {
        self.record(value, x.needs_gradient(), |_, _| Ok(()))
    }

    /// Runs `block` keeping only its inputs, and again during the backward pass.
    pub fn recomputed(
        &mut self,
        inputs: Vec<Var>,
        block: impl Fn(&mut Tape<'a>, &[Var]) -> Result<Var> + 'a,
    ) -> Result<Var> {
        let backend = self.backend;
        let value = block(&mut Self::inference(backend), &inputs)?.value;
        Ok(self.record(value, true, move |dy, gradients| {
            let mut inner = Self::training(backend);
            let leaves: Vec<_> = inputs.iter().map(|x| inner.leaf(x, x.value.clone())).collect();
            let output = block(&mut inner, &leaves)?;
            let mut found = inner.backward(
                output.step,
                dy,
                leaves.iter().flat_map(|leaf| leaf.step).count(),
            )?;
            inputs.iter().zip(leaves).try_for_each(|(x, leaf)| {
                leaf.step
                    .and_then(|step| found.take(step))
                    .map_or(Ok(()), |dx| gradients.add(x.step, dx))
            })
        }))
    }

    /// Cuts `x` into runs of rows, has `work` turn each that is not empty into as many rows, and
    /// joins them again. `work` is told the run's number.
    pub fn for_each_run(
        &mut self,
        x: &Var,
        lengths: &[usize],
        work: impl Fn(&mut Tape<'a>, usize, &Var) -> Result<Var>,
    ) -> Result<Var> {
        let mut runs = Vec::new();
        let mut outputs = Vec::new();
        let mut start = 0;
        for (number, &len) in lengths.iter().enumerate().filter(|(_, len)| **len > 0) {
            let mut inner =
                Self { backend: self.backend, steps: self.steps.as_ref().map(|_| Vec::new()) };
            let input = inner.leaf(x, x.value.narrow(0, start, len)?);
            let output = work(&mut inner, number, &input)?;
            runs.push((inner, input.step, output.step, start, len));
            outputs.push(output.value);
            start += len;
        }
        let input = x.step;
        let needs_gradient = runs.iter().any(|run| run.2.is_some());
        let kernels = self.backend.kernels(Op::Copy);
        Ok(self.record(kernels.join_rows(&outputs)?, needs_gradient, move |dy, gradients| {
            let mut parts = Vec::new();
            for (inner, leaf, output, start, len) in runs {
                let mut found =
                    inner.backward(output, dy.narrow(0, start, len)?, leaf.iter().len())?;
                parts.extend(leaf.and_then(|step| found.take(step)));
            }
            input.map_or(Ok(()), |_| gradients.add(input, kernels.join_rows(&parts)?))
        }))
    }
}
