//! Projections, and their adapters.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use recipec_graph::ActivationSettings;
use recipec_plan::random::Key;

use super::kept::Kept;
use super::{Layer, Tape, Var};
use crate::{Dropout, Op};

impl<'a> Tape<'a> {
    pub fn linear(&mut self, x: &Var, layer: &'a Layer) -> Result<Var> {
        self.linear_with_dropout(x, layer, || None)
    }

    /// `keys` gives those of the rows, when training. They are for its adapter's dropout.
    pub fn linear_with_dropout(
        &mut self,
        x: &Var,
        layer: &'a Layer,
        keys: impl FnOnce() -> Option<Arc<[Key]>>,
    ) -> Result<Var> {
        let plain = self.project(x, layer)?;
        self.adapted(plain, x, layer, keys)
    }

    /// Of layers with one shape.
    pub fn linears(
        &mut self,
        x: &Var,
        layers: &[&'a Layer],
        keys: &dyn Fn() -> Option<Arc<[Key]>>,
    ) -> Result<Vec<Var>> {
        // Only one 4-bit matrix is decoded at a time.
        if layers.iter().any(|layer| layer.nf4.is_some()) {
            return layers.iter().map(|layer| self.linear_with_dropout(x, layer, keys)).collect();
        }
        let parts =
            Vec::from_iter(layers.iter().map(|layer| (&layer.weight.value, layer.bias_value())));
        let values = self.backend.kernels(Op::Linear).linears(&x.value, &parts)?;
        let record = |(value, &layer): (Tensor, &&'a Layer)| {
            let plain = self.record_projection(value, x, layer);
            self.adapted(plain, x, layer, keys)
        };
        values.into_iter().zip(layers).map(record).collect()
    }

    /// A projection without an adapter, and its activation.
    pub fn linear_activated(
        &mut self,
        x: &Var,
        layer: &'a Layer,
        kind: ActivationSettings,
    ) -> Result<[Var; 2]> {
        if !self.backend.is_tuned(Op::Activation) {
            let inner = self.project(x, layer)?;
            return Ok([inner.clone(), self.activation(&inner, None, kind)?]);
        }
        let (kernels, weight) = (self.backend.kernels(Op::Linear), layer.matrix(self.backend)?);
        let [inner, activated] =
            kernels.linear_activated(&x.value, &weight, layer.bias_value(), kind)?;
        let inner = self.record_projection(inner, x, layer);
        Ok([inner.clone(), self.record_activation(activated, &inner, None, kind)])
    }

    fn adapted(
        &mut self,
        plain: Var,
        x: &Var,
        layer: &'a Layer,
        keys: impl FnOnce() -> Option<Arc<[Key]>>,
    ) -> Result<Var> {
        let Some(adapter) = &layer.adapter else { return Ok(plain) };
        let keys = (adapter.dropout > 0.0).then(keys).flatten();
        let x = &self.dropout(
            x.clone(),
            keys.and_then(|keys| Dropout::new(adapter.dropout, &keys, adapter.site)),
        )?;
        let narrow = self.project(x, &adapter.down)?;
        let narrow = self.scale(&narrow, adapter.scale)?;
        let kernels = self.backend.kernels(Op::Linear);
        // Nothing else holds the plain result, so the sum takes its place.
        let sum =
            kernels.linear_onto(&narrow.value, &adapter.up.weight.value, plain.value.clone())?;
        let change = self.record_projection(sum.clone(), &narrow, &adapter.up);
        Ok(self.record_sum(sum, &plain, &change))
    }

    fn project(&mut self, x: &Var, layer: &'a Layer) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Linear);
        let value = kernels.linear(&x.value, &layer.matrix(self.backend)?, layer.bias_value())?;
        Ok(self.record_projection(value, x, layer))
    }

    fn record_projection(&mut self, value: Tensor, x: &Var, layer: &'a Layer) -> Var {
        let kernels = self.backend.kernels(Op::Linear);
        let input = x.step;
        // Only the weight's gradient needs the input.
        let kept = layer.weight.grad.as_ref().map(|grad| (Kept::of(x), grad));
        self.record(value, input.is_some() || layer.is_trained(), move |dy, gradients| {
            if let Some((x, grad)) = kept {
                kernels.linear_weight_grad(&dy, &x.into_value(gradients.backend)?, grad)?;
            }
            if let Some(grad) = layer.bias_grad() {
                kernels.bias_grad(&dy, grad)?;
            }
            let Some(input) = input else { return Ok(()) };
            let weight = layer.matrix(gradients.backend)?;
            gradients.add_in_place(input, |onto| kernels.linear_input_grad(&dy, &weight, onto))
        })
    }
}
