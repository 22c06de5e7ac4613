//! Predicting each supervised token, and a frozen teacher's whole distribution over it. Held-out
//! data is measured by the cross-entropy alone, which compares with other runs'.

use recipec_data::{Prepared, Sample};
use recipec_model::Logits;
use recipec_ops::{Factors, Teacher};
use recipec_plan::{Result, schema};
use recipec_store::Environment;

use super::{LOSS, Loss, Metrics, Objective, Term};
use crate::engine::Engine;
use crate::replica::Replica;
use crate::starting_weights::StartingWeights;
use crate::state::Pass;

const CROSS_ENTROPY: &str = "cross_entropy";
const DIVERGENCE: &str = "divergence";

pub(super) struct Distillation {
    /// It is sharded as the model's frozen weights are.
    teacher: Replica,
    weight: f64,
    temperature: f32,
    smoothing: f32,
    /// The model's. A teacher may pad its vocabulary further.
    head_rows: usize,
}

impl Distillation {
    pub fn open(
        settings: &schema::Distillation,
        Prepared { plan, inputs, .. }: &Prepared,
        engine: &Engine,
        environment: Environment,
    ) -> Result<Self> {
        let weights =
            StartingWeights::open(&settings.teacher, plan.train.seed, inputs, None, environment)?;
        Ok(Self {
            teacher: Replica::starting(
                &settings.teacher,
                &plan.optimizer,
                engine.clone(),
                |spec| weights.load(spec),
            )?,
            weight: settings.weight,
            temperature: settings.temperature as f32,
            smoothing: plan.train.label_smoothing as f32,
            head_rows: plan.model.decoder.vocab_size,
        })
    }

    fn with<'a>(&'a self, logits: Option<Logits>, token_weight: f32) -> Loss<'a> {
        Box::new(move |head| {
            let Some(Logits { x, weight, softcap }) = logits else {
                candle_core::bail!("the teacher had no tokens")
            };
            let weight = weight.narrow(0, 0, weight.dim(0)?.min(self.head_rows))?;
            let teacher = Teacher {
                x: &x,
                weight: &weight,
                softcap,
                temperature: self.temperature,
                share: self.weight as f32,
            };
            let losses =
                head.backward(Factors::Same(token_weight), self.smoothing, Some(teacher))?;
            let divergence = losses.divergence.map(|each| (DIVERGENCE, Term::Each(each)));
            Ok([(CROSS_ENTROPY, Term::Each(losses.cross_entropy))]
                .into_iter()
                .chain(divergence)
                .collect())
        })
    }
}

impl Objective for Distillation {
    fn terms(&self) -> &'static [&'static str] {
        &[CROSS_ENTROPY, DIVERGENCE]
    }

    fn complete(&self, means: &mut Metrics) {
        if let Some((plain, taught)) = means.get(CROSS_ENTROPY).zip(means.get(DIVERGENCE)) {
            means.insert(LOSS.to_owned(), (1.0 - self.weight) * plain + self.weight * taught);
        }
    }

    fn loss<'a>(&'a self, samples: &'a [Sample], token_weight: f32) -> Result<Result<Loss<'a>>> {
        let passed = self.teacher.pass(Pass::Measuring, samples, None, |head| Ok(head.logits()))?;
        Ok(passed.map(|passed| self.with(passed.map(|(logits, _)| logits), token_weight)))
    }
}
