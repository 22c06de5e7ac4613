//! From a router's logits to each row's experts, and back to their gradient.

use recipec_plan::schema::{self, ExpertGroups, Scoring};

/// Keeps sigmoids that are all zero from dividing by zero, and is lost beside any other sum.
const LEAST_SUM: f32 = 1e-20;

/// One block's choices for a batch. Its lists have a number for each row and expert.
pub(super) struct Routing {
    spec: schema::Experts,
    scores: Vec<f32>,
    /// The scores as shares of their row, which the balancing loss goes by.
    pub probabilities: Vec<f32>,
    /// Empty without learned scales.
    scales: Vec<f32>,
    /// An expert and a row that goes to it, sorted.
    pub choices: Vec<(usize, u32)>,
    /// For each row, what the chosen scores are divided by.
    divisors: Vec<f32>,
}

fn normalise(numbers: &mut [f32]) {
    let sum = numbers.iter().sum::<f32>() + LEAST_SUM;
    numbers.iter_mut().for_each(|x| *x /= sum);
}

fn score(logits: &mut [f32], scoring: Scoring) {
    match scoring {
        Scoring::Softmax => {
            let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            logits.iter_mut().for_each(|x| *x = (*x - most).exp());
            normalise(logits);
        }
        Scoring::Sigmoid => logits.iter_mut().for_each(|x| *x = (1.0 + (-*x).exp()).recip()),
    }
}

/// The places of the highest numbers, from the highest. Of equal ones, the first wins.
fn best(numbers: &[f32], count: usize) -> Vec<usize> {
    let order = |a: &usize, b: &usize| numbers[*b].total_cmp(&numbers[*a]).then(a.cmp(b));
    let mut places = Vec::from_iter(0..numbers.len());
    places.select_nth_unstable_by(count - 1, order);
    places.truncate(count);
    places.sort_unstable_by(order);
    places
}

fn keep_best_groups(merits: &mut [f32], groups: ExpertGroups) {
    let size = merits.len() / groups.count;
    let of_group =
        |group: &[f32]| best(group, groups.best).into_iter().map(|place| group[place]).sum();
    let kept = best(&Vec::from_iter(merits.chunks(size).map(of_group)), groups.top_k);
    for (_, group) in merits.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(group))
    {
        group.fill(f32::NEG_INFINITY);
    }
}

impl Routing {
    /// Each row of `logits` goes on with the learned scales, if there are any. So does its gradient.
    pub fn new(logits: &[f32], spec: schema::Experts, choice_bias: &[f32]) -> Self {
        let (mut scores, mut probabilities, mut scales) = (Vec::new(), Vec::new(), Vec::new());
        let (mut choices, mut divisors) = (Vec::new(), Vec::new());
        let width = spec.count * (1 + usize::from(spec.learned_scales));
        for (row, numbers) in (0..).zip(logits.chunks(width)) {
            let mut own = numbers[..spec.count].to_vec();
            score(&mut own, spec.scoring);
            let mut merits = own.clone();
            merits.iter_mut().zip(choice_bias).for_each(|(merit, bias)| *merit += bias);
            if let Some(groups) = spec.groups {
                keep_best_groups(&mut merits, groups);
            }
            let chosen = best(&merits, spec.top_k);
            choices.extend(chosen.iter().map(|&expert| (expert, row)));
            let sum: f32 = chosen.iter().map(|&expert| own[expert]).sum();
            divisors.push(if spec.renormalize { sum + LEAST_SUM } else { 1.0 });
            scores.extend(&own);
            if spec.scoring == Scoring::Sigmoid {
                normalise(&mut own);
            }
            probabilities.extend(own);
            scales.extend(&numbers[spec.count..]);
        }
        choices.sort_unstable();
        Self { spec, scores, probabilities, scales, choices, divisors }
    }

    /// For each choice: its place in the lists, its share of the row, and what multiplies that.
    fn shares(&self) -> impl Iterator<Item = (usize, f32, f32)> {
        self.choices.iter().map(|&(expert, row)| {
            let place = row as usize * self.spec.count + expert;
            let factor = self.scale() * self.scales.get(place).unwrap_or(&1.0);
            (place, self.scores[place] / self.divisors[row as usize], factor)
        })
    }

    fn scale(&self) -> f32 {
        self.spec.scale.unwrap_or(1.0) as f32
    }

    /// For each choice.
    pub fn weights(&self) -> Vec<f32> {
        self.shares().map(|(_, share, factor)| share * factor).collect()
    }

    /// `dprobabilities` come from the balancing loss.
    pub fn logits_gradient(&self, dweights: &[f32], dprobabilities: Option<Vec<f32>>) -> Vec<f32> {
        let count = self.spec.count;
        let mut grads = self.scores_gradient(dweights);
        let dprobabilities = dprobabilities.unwrap_or_else(|| vec![0.0; grads.len()]);
        for (row, grads) in grads.chunks_mut(count).enumerate() {
            let [scores, probabilities, dprobabilities] =
                [&self.scores, &self.probabilities, &dprobabilities]
                    .map(|list| &list[row * count..][..count]);
            let mean = |grads: &[f32]| {
                grads.iter().zip(probabilities).map(|(grad, share)| grad * share).sum::<f32>()
            };
            if self.spec.scoring == Scoring::Softmax {
                grads.iter_mut().zip(dprobabilities).for_each(|(grad, other)| *grad += other);
                let mean = mean(grads);
                grads
                    .iter_mut()
                    .zip(scores)
                    .for_each(|(grad, score)| *grad = score * (*grad - mean));
                continue;
            }
            let mean = mean(dprobabilities);
            for (expert, grad) in grads.iter_mut().enumerate() {
                let through_balance = probabilities[expert] * (dprobabilities[expert] - mean);
                *grad = (*grad * scores[expert] + through_balance) * (1.0 - scores[expert]);
            }
        }
        if !self.spec.learned_scales {
            return grads;
        }
        let mut dscales = vec![0.0; grads.len()];
        for ((place, share, _), dweight) in self.shares().zip(dweights) {
            dscales[place] = dweight * share * self.scale();
        }
        grads.chunks(count).zip(dscales.chunks(count)).flat_map(|(a, b)| [a, b].concat()).collect()
    }

    fn scores_gradient(&self, dweights: &[f32]) -> Vec<f32> {
        let count = self.spec.count;
        let mut along = vec![0.0; self.divisors.len()];
        if self.spec.renormalize {
            for ((place, share, factor), dweight) in self.shares().zip(dweights) {
                along[place / count] += dweight * factor * share;
            }
        }
        let mut grads = vec![0.0; self.scores.len()];
        for ((place, _, factor), dweight) in self.shares().zip(dweights) {
            grads[place] = (dweight * factor - along[place / count]) / self.divisors[place / count];
        }
        grads
    }
}
