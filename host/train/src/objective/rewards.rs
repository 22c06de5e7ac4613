//! The preference losses of one record, as TRL defines them.

use recipec_plan::schema::{Preference, PreferenceLoss};

use crate::scoring::Likelihood;

/// One answer, as the model and the reference find it.
#[derive(Clone, Copy)]
pub(super) struct Scored {
    pub own: Likelihood,
    /// Its log-probability at the start, or 0 for a loss without a reference.
    pub reference: f64,
}

pub(super) struct Outcome {
    pub loss: f64,
    /// For each answer: the loss's derivative by its log-probability, and its reward.
    pub answers: Vec<(f64, f64)>,
    pub is_right: bool,
}

fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

/// `−log sigmoid(x)`, and its derivative.
fn logistic_loss(x: f64) -> (f64, f64) {
    ((-x).max(0.0) + (-x.abs()).exp().ln_1p(), -sigmoid(-x))
}

impl Scored {
    pub fn log_ratio(self) -> f64 {
        self.own.answer - self.reference
    }

    /// What the loss compares the two sides by, its derivative, and the reward over `beta`.
    fn score(self, loss: PreferenceLoss) -> [f64; 3] {
        let (ratio, per_token) = (self.log_ratio(), self.own.answer_tokens.recip());
        match loss {
            PreferenceLoss::Dpo | PreferenceLoss::Kto => [ratio, 1.0, ratio],
            PreferenceLoss::Ipo => [ratio * per_token, per_token, ratio],
            PreferenceLoss::Simpo => [ratio * per_token, per_token, ratio * per_token],
            PreferenceLoss::Orpo => {
                // In f32 a well learned answer is certain, and its odds would be infinite.
                let rest = (-(ratio * per_token).exp_m1()).max(f32::EPSILON.into());
                [ratio * per_token - rest.ln(), per_token / rest, ratio * per_token]
            }
        }
    }
}

/// ORPO's loss also has the chosen side's cross-entropy, which is not among this.
pub(super) fn of_pair(settings: Preference, sides: [Scored; 2]) -> Outcome {
    let beta = settings.beta;
    let [chosen, rejected] = sides.map(|side| side.score(settings.loss));
    let gap = chosen[0] - rejected[0];
    let (loss, slope) = match settings.loss {
        PreferenceLoss::Ipo => ((gap - 0.5 / beta).powi(2), 2.0 * (gap - 0.5 / beta)),
        PreferenceLoss::Orpo => {
            let (loss, slope) = logistic_loss(gap);
            (beta * loss, beta * slope)
        }
        PreferenceLoss::Dpo | PreferenceLoss::Simpo | PreferenceLoss::Kto => {
            let margin = if settings.loss == PreferenceLoss::Simpo { settings.gamma } else { 0.0 };
            let (loss, slope) = logistic_loss(beta * gap - margin);
            (loss, beta * slope)
        }
    };
    let answers =
        vec![(slope * chosen[1], beta * chosen[2]), (-slope * rejected[1], beta * rejected[2])];
    Outcome { loss, answers, is_right: chosen[2] > rejected[2] }
}

/// KTO's. A good answer is to gain more on the reference than mismatched ones do, which is `kl`.
pub(super) fn of_answer(settings: Preference, answer: Scored, kl: f64) -> Outcome {
    let (sign, weight) = match answer.own.is_desirable {
        true => (1.0, settings.desirable_weight),
        false => (-1.0, settings.undesirable_weight),
    };
    let gain = sign * settings.beta * (answer.log_ratio() - kl);
    let slope = -weight * sigmoid(gain) * sigmoid(-gain) * sign * settings.beta;
    Outcome {
        loss: weight * sigmoid(-gain),
        answers: vec![(slope, settings.beta * answer.log_ratio())],
        is_right: gain > 0.0,
    }
}
