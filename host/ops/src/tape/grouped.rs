//! Ops on the slots of routed experts, each of which is one launch for all experts.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use recipec_graph::nf4;
use recipec_plan::random::Key;

use super::{Layer, Parameter, Tape, Var};
use crate::stack::ALIGNMENT;
use crate::{Dropout, GroupedKernels, Routed, Stack};

struct Stacked {
    values: Stack,
    grads: Option<Stack>,
}

/// One projection of every expert.
pub(crate) struct GroupedLayer {
    weights: Stacked,
    /// Present if the weights are the words of 4-bit matrices.
    nf4: Option<nf4::Layout>,
    biases: Option<Stacked>,
    adapter: Option<Box<GroupedAdapter>>,
}

struct GroupedAdapter {
    down: GroupedLayer,
    up: GroupedLayer,
    scale: f32,
    dropout: f64,
    /// Of each expert.
    sites: Arc<[Key]>,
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

    fn of_words(parameters: &[&Parameter], layout: nf4::Layout) -> Option<Self> {
        let values = Stack::unaligned(&Vec::from_iter(parameters.iter().map(|it| &it.value)))?;
        let is_aligned = layout.shape.iter().all(|size| size.is_multiple_of(ALIGNMENT));
        is_aligned.then_some(Self { values, grads: None })
    }
}

impl GroupedLayer {
    /// `None` if their parameters form no stacks.
    pub fn of(layers: &[&Layer]) -> Option<Self> {
        let nf4 = layers.first()?.nf4;
        let weights = Vec::from_iter(layers.iter().map(|layer| &layer.weight));
        let weights = match nf4 {
            _ if layers.iter().any(|layer| layer.nf4 != nf4) => return None,
            Some(layout) => Stacked::of_words(&weights, layout)?,
            None => Stacked::of(&weights)?,
        };
        let adapter = all_or_none(
            layers,
            |layer| layer.adapter.as_deref(),
            |adapters| {
                let (down, up): (Vec<_>, Vec<_>) =
                    adapters.iter().map(|it| (&it.down, &it.up)).unzip();
                Some(Box::new(GroupedAdapter {
                    down: Self::of(&down)?,
                    up: Self::of(&up)?,
                    scale: adapters[0].scale,
                    dropout: adapters[0].dropout,
                    sites: adapters.iter().map(|it| it.site).collect(),
                }))
            },
        );
        Some(Self {
            weights,
            nf4,
            biases: all_or_none(layers, |layer| layer.bias.as_ref(), Stacked::of)?,
            adapter: adapter?,
        })
    }

    /// 4-bit weights are decoded anew for each use.
    fn matrices(&self, kernels: &dyn GroupedKernels) -> Result<Stack> {
        match self.nf4 {
            Some(layout) => kernels.grouped_dequantize(&self.weights.values, layout),
            None => Ok(self.weights.values.clone()),
        }
    }
}

/// A block's choices, with the kernels that follow them.
#[derive(Clone)]
pub(crate) struct Slots<'a> {
    pub kernels: &'a dyn GroupedKernels,
    pub routed: Arc<Routed>,
    /// Of the rows, when training.
    pub keys: Option<Arc<[Key]>>,
}

impl<'a> Tape<'a> {
    pub(crate) fn dispatch(&mut self, x: &Var, slots: &Slots<'a>) -> Result<Var> {
        let (Slots { kernels, routed, .. }, input) = (slots.clone(), x.step);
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
        let (Slots { kernels, routed, .. }, sorted, logits) =
            (slots.clone(), sorted.clone(), logits.step);
        let value = kernels.combine(&sorted.value, &routed, true)?;
        Ok(self.record(value, sorted.step.or(logits).is_some(), move |dy, gradients| {
            let [dsorted, dweights] = kernels.combine_backward(&dy, &sorted.value, &routed)?;
            gradients.add(sorted.step, dsorted)?;
            logits.map_or(Ok(()), |_| gradients.add(logits, logits_gradient(&dweights)?))
        }))
    }

    /// With the masks that each expert would draw by itself, at its own one of the `sites`.
    pub(crate) fn grouped_dropout(
        &mut self,
        x: Var,
        (probability, sites): (f64, Arc<[Key]>),
        slots: &Slots<'a>,
    ) -> Result<Var> {
        let (Slots { kernels, routed, keys }, input) = (slots.clone(), x.step);
        let Some(dropout) = keys.and_then(|keys| Dropout::new(probability, &keys, sites[0])) else {
            return Ok(x);
        };
        let masked = move |x: &Tensor| kernels.grouped_dropout(x, &dropout, &sites, &routed);
        Ok(self.record(masked(&x.value)?, input.is_some(), move |dy, gradients| {
            gradients.add(input, masked(&dy)?)
        }))
    }

    pub(crate) fn grouped_linear(
        &mut self,
        x: &Var,
        layer: &'a GroupedLayer,
        slots: &Slots<'a>,
    ) -> Result<Var> {
        let plain = self.grouped_product(x, layer, None, slots)?;
        let Some(adapter) = &layer.adapter else { return Ok(plain) };
        let x = self.grouped_dropout(x.clone(), (adapter.dropout, adapter.sites.clone()), slots)?;
        let narrow = self.grouped_product(&x, &adapter.down, None, slots)?;
        let narrow = self.scale(&narrow, adapter.scale)?;
        let sum = self.grouped_product(&narrow, &adapter.up, Some(&plain.value), slots)?;
        Ok(self.record_sum(sum.value.clone(), &plain, &sum))
    }

    /// No gradient goes to `onto`.
    fn grouped_product(
        &mut self,
        x: &Var,
        layer @ GroupedLayer { weights, biases, .. }: &'a GroupedLayer,
        onto: Option<&Tensor>,
        slots: &Slots<'a>,
    ) -> Result<Var> {
        let (Slots { kernels, routed, .. }, input) = (slots.clone(), x.step);
        let value = kernels.grouped_linear(
            &x.value,
            &layer.matrices(kernels)?,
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
                let dx = kernels.grouped_input_grad(&dy, &layer.matrices(kernels)?, &routed)?;
                gradients.add(input, dx)
            })
        }))
    }
}
