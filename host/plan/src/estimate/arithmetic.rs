//! The floating-point operations of a plan, with those that its objective adds.

use recipec_graph::{Flops, Load};

use crate::schema::Model;
use crate::{Plan, lower};

pub struct Arithmetic {
    training: Flops,
    teacher: Option<Flops>,
    /// The model's forward pass alone.
    forward: Flops,
    is_paired: bool,
    has_reference: bool,
}

fn frozen(model: &Model) -> Model {
    let mut model = model.clone();
    model.lora = None;
    model.frozen = vec!["*".to_owned()];
    model
}

impl Arithmetic {
    pub fn of(plan: &Plan) -> Self {
        let loss = plan.preference().map(|settings| settings.loss);
        Self {
            training: Flops::of(&lower(&plan.model)),
            teacher: plan.teacher().map(|teacher| Flops::of(&lower(teacher))),
            forward: Flops::of(&lower(&frozen(&plan.model))),
            is_paired: loss.is_some_and(|loss| loss.is_paired()),
            has_reference: loss.is_some_and(|loss| loss.has_reference()),
        }
    }

    /// To train on one sequence.
    pub fn for_sequence(&self, load: Load) -> f64 {
        self.training.for_sample(load) + self.teacher.as_ref().map_or(0.0, |it| it.for_sample(load))
    }

    /// For a record that a run of so many `epochs` goes through, which may be a pair of sequences.
    pub fn for_record(&self, load: Load, epochs: f64) -> f64 {
        let sides = 1 + u64::from(self.is_paired);
        let load = load.zip(load, |count, _| count / sides);
        // KTO's mismatched answers are new in each epoch, to the model and to the reference.
        let passes = f64::from(self.has_reference)
            * (epochs.min(1.0) + if self.is_paired { 0.0 } else { 2.0 * epochs });
        sides as f64 * (epochs * self.for_sequence(load) + passes * self.forward.for_sample(load))
    }
}
