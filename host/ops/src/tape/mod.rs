//! Records ops, and runs their backward passes in reverse.
//!
//! A step keeps only the tensors that its backward pass needs, and is dropped once it has run.
//! Nothing is recorded for values that no trained parameter feeds.

mod columns;
mod grouped;
mod kept;
mod linear;
mod nested;
mod ops;
mod sequences;

use std::sync::Arc;

use candle_core::{Result, Tensor};
use recipec_graph::nf4;
use recipec_plan::random::Key;

pub(crate) use self::grouped::{GroupedLayer, Slots};
use self::kept::Remade;
use crate::{Backend, Op};

/// A weight, and the buffer that its gradient accumulates in if it is trained. Clones share both.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub value: Tensor,
    pub grad: Option<Tensor>,
}

impl Parameter {
    /// The same numbers and gradient, seen as a matrix with `rows` rows.
    pub fn as_matrix(&self, rows: usize) -> Result<Self> {
        let view = |tensor: &Tensor| tensor.reshape((rows, ()));
        Ok(Self { value: view(&self.value)?, grad: self.grad.as_ref().map(view).transpose()? })
    }
}

/// The parameters of a projection or a norm.
#[derive(Clone, Debug)]
pub struct Layer {
    pub weight: Parameter,
    /// Present if the weight's value is the words of a 4-bit matrix.
    pub nf4: Option<nf4::Layout>,
    pub bias: Option<Parameter>,
    pub adapter: Option<Box<Adapter>>,
}

/// Adds `up(scale × down(x))` to a projection.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub down: Layer,
    pub up: Layer,
    pub scale: f32,
    /// The probability of dropout on its input, and where the masks are drawn.
    pub dropout: f64,
    pub site: Key,
}

impl From<Parameter> for Layer {
    fn from(weight: Parameter) -> Self {
        Self { weight, nf4: None, bias: None, adapter: None }
    }
}

impl Layer {
    /// A 4-bit weight is decoded anew for each use.
    fn matrix(&self, backend: &Backend) -> Result<Tensor> {
        match self.nf4 {
            Some(layout) => backend.kernels(Op::Dequantize).dequantize(&self.weight.value, layout),
            None => Ok(self.weight.value.clone()),
        }
    }

    fn bias_value(&self) -> Option<&Tensor> {
        self.bias.as_ref().map(|bias| &bias.value)
    }

    fn bias_grad(&self) -> Option<&Tensor> {
        self.bias.as_ref()?.grad.as_ref()
    }

    /// Apart from its adapter.
    fn is_trained(&self) -> bool {
        self.weight.grad.is_some() || self.bias_grad().is_some()
    }
}

/// An activation, and the step that made it if its gradient is needed.
#[derive(Clone, Debug)]
pub struct Var {
    value: Tensor,
    step: Option<usize>,
    remade: Option<Arc<Remade>>,
}

impl Var {
    pub fn constant(value: Tensor) -> Self {
        Self { value, step: None, remade: None }
    }

    pub fn needs_gradient(&self) -> bool {
        self.step.is_some()
    }

    /// Has projections keep it, instead of making it again for their backward pass.
    pub fn keep_whole(&mut self) {
        self.remade = None;
    }

    pub fn value(&self) -> &Tensor {
        &self.value
    }
}

/// Takes the gradient of a step's output, and passes gradients on to its inputs.
type Backward<'a> = Box<dyn FnOnce(Tensor, &mut Gradients) -> Result<()> + 'a>;

enum Step<'a> {
    Op(Backward<'a>),
    Marker(Box<dyn FnOnce() -> Result<()> + 'a>),
}

pub struct Tape<'a> {
    backend: &'a Backend,
    /// Absent when no gradients are wanted.
    steps: Option<Vec<Step<'a>>>,
}

impl<'a> Tape<'a> {
    pub fn training(backend: &'a Backend) -> Self {
        Self { backend, steps: Some(Vec::new()) }
    }

    pub fn inference(backend: &'a Backend) -> Self {
        Self { backend, steps: None }
    }

    pub fn backend(&self) -> &'a Backend {
        self.backend
    }

    fn record(
        &mut self,
        value: Tensor,
        needs_gradient: bool,
        backward: impl FnOnce(Tensor, &mut Gradients) -> Result<()> + 'a,
    ) -> Var {
        let step = self.steps.as_mut().filter(|_| needs_gradient).map(|steps| {
            steps.push(Step::Op(Box::new(backward)));
            steps.len() - 1
        });
        Var { value, step, remade: None }
    }

    /// Calls `reached` in the backward pass, once all that is recorded after now has run.
    pub fn mark(&mut self, reached: impl FnOnce() -> Result<()> + 'a) {
        if let Some(steps) = &mut self.steps {
            steps.push(Step::Marker(Box::new(reached)));
        }
    }

    /// Ends the tape, and returns the gradients of the `leaves` that it began with.
    pub(crate) fn differentiate(
        self,
        output: &Var,
        dy: Tensor,
        leaves: &[&Var],
    ) -> Result<Vec<Tensor>> {
        let mut gradients = self.backward(output.step, dy, leaves.len())?;
        Ok(leaves.iter().filter_map(|leaf| gradients.take(leaf.step?)).collect())
    }

    pub(crate) fn variable(&mut self, value: Tensor) -> Var {
        self.record(value, true, |_, _| Ok(()))
    }

    /// Runs every step from the last down to number `until`.
    fn backward(self, output: Option<usize>, dy: Tensor, until: usize) -> Result<Gradients<'a>> {
        let mut steps = self.steps.unwrap_or_default();
        let mut gradients = Gradients { backend: self.backend, slots: vec![None; steps.len()] };
        gradients.add(output, dy)?;
        while steps.len() > until
            && let Some(step) = steps.pop()
        {
            match (step, gradients.take(steps.len())) {
                (Step::Op(step), Some(dy)) => step(dy, &mut gradients)?,
                (Step::Op(_), None) => {}
                (Step::Marker(reached), _) => reached()?,
            }
        }
        Ok(gradients)
    }
}

/// The gradient so far of each step's output.
struct Gradients<'a> {
    backend: &'a Backend,
    slots: Vec<Option<Slot>>,
}

#[derive(Clone)]
struct Slot {
    gradient: Tensor,
    /// Whether nothing else holds the tensor, so that it may be overwritten.
    is_exclusive: bool,
}

impl Gradients<'_> {
    fn take(&mut self, step: usize) -> Option<Tensor> {
        self.slots[step].take().map(|slot| slot.gradient)
    }

    fn add(&mut self, step: Option<usize>, gradient: Tensor) -> Result<()> {
        let Some(step) = step else { return Ok(()) };
        self.slots[step] = Some(match self.take(step) {
            Some(earlier) => Slot {
                gradient: self.backend.kernels(Op::Add).add(&earlier, &gradient)?,
                is_exclusive: true,
            },
            None => Slot { gradient, is_exclusive: false },
        });
        Ok(())
    }

    /// Like `add`, for a kernel that can add onto an earlier gradient in place.
    fn add_in_place(
        &mut self,
        step: usize,
        add: impl FnOnce(Option<Tensor>) -> Result<Tensor>,
    ) -> Result<()> {
        let gradient =
            add(self.slots[step].take_if(|slot| slot.is_exclusive).map(|slot| slot.gradient))?;
        if self.slots[step].is_some() {
            return self.add(Some(step), gradient);
        }
        self.slots[step] = Some(Slot { gradient, is_exclusive: true });
        Ok(())
    }
}
