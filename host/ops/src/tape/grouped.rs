//! Ops on the slots of routed experts, each of which is one launch for all experts.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::{Layer, Parameter, Tape, Var};
use crate::{GroupedKernels, Routed, Stack};

struct Stacked {
    values: Stack,
    grads: Option<Stack>,
}

/// One projection of every expert.
pub(crate) struct GroupedLayer {
    weights: Stacked,
    biases: Option<Stacked>,
    /// The two halves, and their scale.
    adapter: Option<Box<([Self; 2], f32)>>,
}

/// `Some(None)` if no item has the part, and `None` if only some do or `join` fails.
fn all_or_none<'a, T, Part, Joined>(
    items: &[&'a T],
    part: impl Fn(&'a T) -> Option<Part>,
    join: impl FnOnce(&[Part]) -> Option<Joined>,
) -> Option<Option<Joined>> {
    let parts = Vec::from_iter(items.iter().copied().filter_map(part));
    if parts.is_empty() {
        Some(None)
    } else {
        (parts.len() == items.len()).then(|| join(&parts))?.map(Some)
    }
}

impl Stacked {
    fn of(parameters: &[&Parameter]) -> Option<Self> {
        let values = Stack::of(&Vec::from_iter(parameters.iter().map(|it| &it.value)))?;
        Some(Self { values, grads: all_or_none(parameters, |it| it.grad.as_ref(), Stack::of)? })
    }
}

impl GroupedLayer {
    /// `None` for four bits, for dropout, and for parameters that form no stacks.
    pub fn of(layers: &[&Layer]) -> Option<Self> {
        let is_plain = |layer: &&Layer| {
            layer.nf4.is_none() && layer.adapter.iter().all(|it| it.dropout == 0.0)
        };
        let weights = Vec::from_iter(layers.iter().map(|layer| &layer.weight));
        let adapter = all_or_none(
            layers,
            |layer| layer.adapter.as_deref(),
            |adapters| {
                let (down, up): (Vec<_>, Vec<_>) =
                    adapters.iter().map(|it| (&it.down, &it.up)).unzip();
                Some(Box::new(([Self::of(&down)?, Self::of(&up)?], adapters[0].scale)))
            },
        );
        Some(Self {
            weights: Stacked::of(&weights).filter(|_| layers.iter().all(is_plain))?,
            biases: all_or_none(layers, |layer| layer.bias.as_ref(), Stacked::of)?,
            adapter: adapter?,
        })
    }
}

/// A block's choices, with the kernels that follow them.
#[derive(Clone)]
pub(crate) struct Slots<'a> {
    pub kernels: &'a dyn GroupedKernels,
    pub routed: Arc<Routed>,
}

impl<'a> Tape<'a> {
    pub(crate) fn dispatch(&mut self, x: &Var, slots: &Slots<'a>) -> Result<Var> {
        let (Slots { kernels, routed }, input) = (slots.clone(), x.step);
        Ok(self.record(
            kernels.dispatch(&x.value, &routed)?,
            input.is_some(),
            move |dy, gradients| gradients.add(input, kernels.combine(&dy, &routed, false)?),
        ))
    }

    /// `logits_gradient` takes the gradient of the weights back to the `logits`.
    pub(crate) fn combine(
        &mut self,
        sorted: &Var,
        slots: &Slots<'a>,
        logits: &Var,
        logits_gradient: impl FnOnce(&Tensor) -> Result<Tensor> + 'a,
    ) -> Result<Var> {
        let (Slots { kernels, routed }, sorted, logits) =
            (slots.clone(), sorted.clone(), logits.step);
        let value = kernels.combine(&sorted.value, &routed, true)?;
        Ok(self.record(value, sorted.step.or(logits).is_some(), move |dy, gradients| {
            let [dsorted, dweights] = kernels.combine_backward(&dy, &sorted.value, &routed)?;
            gradients.add(sorted.step, dsorted)?;
            logits.map_or(Ok(()), |_| gradients.add(logits, logits_gradient(&dweights)?))
        }))
    }

    pub(crate) fn grouped_linear(
        &mut self,
        x: &Var,
        layer: &'a GroupedLayer,
        slots: &Slots<'a>,
    ) -> Result<Var> {
        let plain = self.grouped_product(x, layer, None, slots)?;
        let Some(([down, up], scale)) = layer.adapter.as_deref() else { return Ok(plain) };
        let narrow = self.grouped_product(x, down, None, slots)?;
        let narrow = self.scale(&narrow, *scale)?;
        let sum = self.grouped_product(&narrow, up, Some(&plain.value), slots)?;
        Ok(self.record_sum(sum.value.clone(), &plain, &sum))
    }

    /// No gradient goes to `onto`.
    fn grouped_product(
        &mut self,
        x: &Var,
        GroupedLayer { weights, biases, .. }: &'a GroupedLayer,
        onto: Option<&Tensor>,
        slots: &Slots<'a>,
    ) -> Result<Var> {
        let (Slots { kernels, routed }, input) = (slots.clone(), x.step);
        let value = kernels.grouped_linear(
            &x.value,
            &weights.values,
            biases.as_ref().map(|it| &it.values),
            onto,
            &routed,
        )?;
        let kept = weights.grads.as_ref().map(|grads| (x.value.clone(), grads));
        let bias_grads = biases.as_ref().and_then(|biases| biases.grads.as_ref());
        let needs_gradient = input.is_some() || kept.is_some() || bias_grads.is_some();
        Ok(self.record(value, needs_gradient, move |dy, gradients| {
            if let Some((x, grads)) = kept {
                kernels.grouped_weight_grad(&dy, &x, grads, &routed)?;
            }
            if let Some(grads) = bias_grads {
                kernels.grouped_bias_grad(&dy, grads, &routed)?;
            }
            input.map_or(Ok(()), |_| {
                gradients.add(input, kernels.grouped_input_grad(&dy, &weights.values, &routed)?)
            })
        }))
    }
}
