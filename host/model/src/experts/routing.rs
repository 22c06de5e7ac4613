//! From a router's logits to each row's experts, and back to their gradient.

use recipec_plan::schema;

use super::balance::RouterCounts;

/// One block's choices for a batch.
pub(super) struct Routing {
    /// For each row, of each expert.
    pub probabilities: Vec<f32>,
    /// An expert and a row that goes to it, sorted.
    pub choices: Vec<(usize, u32)>,
    /// For each row, what the chosen probabilities are divided by.
    divisors: Vec<f32>,
}

impl Routing {
    pub fn new(mut logits: Vec<f32>, spec: schema::Experts) -> Self {
        let mut choices = Vec::new();
        let mut divisors = Vec::new();
        let mut ranked = Vec::new();
        for (row, numbers) in (0..).zip(logits.chunks_mut(spec.count)) {
            let most = numbers.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            numbers.iter_mut().for_each(|x| *x = (*x - most).exp());
            let sum: f32 = numbers.iter().sum();
            numbers.iter_mut().for_each(|x| *x /= sum);
            ranked.splice(.., 0..spec.count);
            ranked.sort_by(|&a, &b| numbers[b].total_cmp(&numbers[a]));
            let chosen = &ranked[..spec.top_k];
            choices.extend(chosen.iter().map(|&expert| (expert, row)));
            divisors.push(if spec.renormalize {
                chosen.iter().map(|&expert| numbers[expert]).sum()
            } else {
                1.0
            });
        }
        choices.sort_unstable();
        Self { probabilities: logits, choices, divisors }
    }

    /// For each choice.
    pub fn weights(&self, count: usize) -> Vec<f32> {
        let weight = |&(expert, row): &(usize, u32)| {
            self.probabilities[row as usize * count + expert] / self.divisors[row as usize]
        };
        self.choices.iter().map(weight).collect()
    }

    pub fn logits_gradient(
        &self,
        dweights: &[f32],
        spec: schema::Experts,
        counts: Option<&RouterCounts>,
    ) -> Vec<f32> {
        let count = spec.count;
        let mut along = vec![0.0; self.divisors.len()];
        if spec.renormalize {
            for ((&(_, row), dweight), weight) in
                self.choices.iter().zip(dweights).zip(self.weights(count))
            {
                along[row as usize] += dweight * weight;
            }
        }
        let mut grads = vec![0.0; self.probabilities.len()];
        for (&(expert, row), dweight) in self.choices.iter().zip(dweights) {
            grads[row as usize * count + expert] =
                (dweight - along[row as usize]) / self.divisors[row as usize];
        }
        if let Some(counts) = counts {
            let slopes = counts.slopes();
            let weight = spec.balance * f64::from(counts.token_weight);
            for (place, grad) in grads.iter_mut().enumerate() {
                *grad += (weight
                    * slopes[counts.sequence_of[place / count] * count + place % count][1])
                    as f32;
            }
        }
        for (grads, probabilities) in grads.chunks_mut(count).zip(self.probabilities.chunks(count))
        {
            let mean: f32 =
                grads.iter().zip(probabilities).map(|(grad, probability)| grad * probability).sum();
            grads
                .iter_mut()
                .zip(probabilities)
                .for_each(|(grad, probability)| *grad = probability * (*grad - mean));
        }
        grads
    }
}
