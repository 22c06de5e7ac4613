//! Where the optimizer's state lies.

use candle_core::{Device, Result, Tensor};

use super::saved::Saved;

/// On the CPU, all buckets share one buffer for each tensor of the state. A buffer for each bucket
/// would leave gaps that activations take, and that gradients are too large to take over.
pub(super) struct StateRoom<'a> {
    device: &'a Device,
    /// What is not given out yet.
    left: Vec<(Saved, Tensor)>,
}

impl<'a> StateRoom<'a> {
    /// `needs` are the lengths that will be taken.
    pub fn new(device: &'a Device, needs: &[(Saved, usize)]) -> Result<Self> {
        let mut left: Vec<(Saved, Tensor)> = Vec::new();
        // From a GPU, Candle would copy a whole buffer to save a part of it.
        for &(saved, _) in needs.iter().filter(|_| device.is_cpu()) {
            if left.iter().all(|(kind, _)| *kind != saved) {
                let lengths = needs.iter().filter(|(kind, _)| *kind == saved).map(|(_, len)| len);
                left.push((saved, Tensor::zeros(lengths.sum::<usize>(), saved.dtype(), device)?));
            }
        }
        Ok(Self { device, left })
    }

    /// All zeros.
    pub fn take(&mut self, saved: Saved, len: usize) -> Result<Tensor> {
        let Some((_, left)) = self.left.iter_mut().find(|(kind, _)| *kind == saved) else {
            return Tensor::zeros(len, saved.dtype(), self.device);
        };
        let taken = left.narrow(0, 0, len)?;
        *left = left.narrow(0, len, left.elem_count() - len)?;
        Ok(taken)
    }
}
