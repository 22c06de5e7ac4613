//! Seeded property tests: each tuned op equals its portable form on awkward shapes.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use recipec_ops::{
    AdamState, AdamStep, AttentionShape, Dropout, Kernels, LossShape, Portable, Reach, Rotation,
    SequenceRows, TunedCpu,
};
use recipec_plan::random::Key;
use recipec_plan::schema::{Activation, Norm, NormKind};

/// One, primes, and both sides of the vector, tile and chunk sizes.
const SIZES: [usize; 14] = [1, 2, 3, 7, 15, 16, 17, 31, 63, 64, 65, 129, 257, 300];

struct Draw(StdRng);

impl Draw {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).unwrap()
    }

    fn size(&mut self) -> usize {
        self.pick(&SIZES)
    }

    /// Starts inside its storage, as a slice of a larger buffer does.
    fn tensor(&mut self, shape: &[usize]) -> Tensor {
        let count = shape.iter().product::<usize>();
        let values: Vec<f32> = (0..count + 3).map(|_| self.0.random_range(-1.0..1.0)).collect();
        Tensor::new(values, &Device::Cpu)
            .unwrap()
            .narrow(0, 3, count)
            .unwrap()
            .reshape(shape)
            .unwrap()
    }

    fn maybe(&mut self, shape: &[usize]) -> Option<Tensor> {
        self.0.random_bool(0.5).then(|| self.tensor(shape))
    }

    fn ids(&mut self, count: usize, below: usize) -> Vec<u32> {
        (0..count).map(|_| self.0.random_range(0..below as u32)).collect()
    }

    fn dropout(&mut self, probability: f64, rows: usize) -> Option<Dropout> {
        let keys: Arc<[Key]> = (0..rows).map(|_| Key::new(self.0.random())).collect();
        Dropout::new(probability, &keys, Key::new(1))
    }
}

fn numbers(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn length(numbers: impl Iterator<Item = f32>) -> f64 {
    numbers.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt()
}

/// Runs `op` on both forms with the same draws, and compares all that it returns.
fn compare(op: impl Fn(&dyn Kernels, &mut Draw) -> Result<Vec<Tensor>>) {
    for seed in 0..60 {
        let run = |kernels| op(kernels, &mut Draw(StdRng::seed_from_u64(seed))).unwrap();
        let (tuned, portable) = (run(&TunedCpu), run(&Portable));
        assert_eq!(tuned.len(), portable.len());
        let overall = length(portable.iter().flat_map(numbers));
        for (index, (tuned, portable)) in tuned.iter().zip(&portable).enumerate() {
            assert_eq!(tuned.dims(), portable.dims(), "seed {seed}, output {index}");
            let error =
                length(numbers(tuned).into_iter().zip(numbers(portable)).map(|(a, b)| a - b));
            let allowed = 2e-5 * length(numbers(portable).into_iter()) + 1e-6 * overall;
            assert!(
                error <= allowed,
                "seed {seed}, output {index} {:?}: {error} > {allowed}",
                tuned.dims()
            );
        }
    }
}

#[test]
fn linear() {
    compare(|kernels, draw| {
        let (rows, inputs, outputs) = (draw.size(), draw.size(), draw.size());
        let (x, dy) = (draw.tensor(&[rows, inputs]), draw.tensor(&[rows, outputs]));
        let (weight, bias) = (draw.tensor(&[outputs, inputs]), draw.maybe(&[outputs]));
        let (dweight, dbias) = (draw.tensor(&[outputs, inputs]), draw.tensor(&[outputs]));
        kernels.linear_weight_grad(&dy, &x, &dweight)?;
        kernels.bias_grad(&dy, &dbias)?;
        let dx = kernels.linear_input_grad(&dy, &weight, draw.maybe(&[rows, inputs]))?;
        Ok(vec![kernels.linear(&x, &weight, bias.as_ref())?, dx, dweight, dbias])
    });
}

#[test]
fn norm() {
    compare(|kernels, draw| {
        let shape = [draw.size(), draw.size()];
        let norm = Norm::new(draw.pick(&[NormKind::Layer, NormKind::Rms]), 1e-2);
        let (x, dy, residual) =
            ((draw.tensor(&shape) + 0.5)?, draw.tensor(&shape), draw.maybe(&shape));
        let (scale, bias, dscale) =
            (draw.tensor(&shape[1..]), draw.maybe(&shape[1..]), draw.maybe(&shape[1..]));
        let dx =
            kernels.norm_backward(&dy, &x, &scale, norm, residual.as_ref(), dscale.as_ref())?;
        Ok([kernels.norm(&x, &scale, bias.as_ref(), norm)?, dx].into_iter().chain(dscale).collect())
    });
}

#[test]
fn activation() {
    compare(|kernels, draw| {
        let shape = [draw.size(), draw.size()];
        let kind = draw.pick(&[
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::QuickGelu,
            Activation::Relu,
            Activation::Silu,
        ]);
        let x = (draw.tensor(&shape) * draw.pick(&[1.0, 4.0, 200.0]))?;
        let (dy, factor) = (draw.tensor(&shape), draw.maybe(&shape));
        let (dx, dfactor) = kernels.activation_backward(&dy, &x, factor.as_ref(), kind)?;
        Ok([kernels.activation(&x, factor.as_ref(), kind)?, dx]
            .into_iter()
            .chain(dfactor)
            .collect())
    });
}

#[test]
fn add_and_dropout() {
    compare(|kernels, draw| {
        let shape = [draw.size(), draw.size()];
        let (a, b, dropout) =
            (draw.tensor(&shape), draw.tensor(&shape), draw.dropout(0.3, shape[0]));
        Ok(vec![kernels.add(&a, &b)?, kernels.dropout(&a, &dropout.unwrap())?])
    });
}

#[test]
fn gather_rows() {
    compare(|kernels, draw| {
        let (rows, shape) = (draw.size(), [draw.size(), draw.size()]);
        let (ids, table, grad) =
            (draw.ids(rows, shape[0]), draw.tensor(&shape), draw.tensor(&shape));
        kernels.gather_rows_grad(&draw.tensor(&[rows, shape[1]]), &ids, &grad)?;
        Ok(vec![kernels.gather_rows(&table, &ids)?, grad])
    });
}

#[test]
fn rotate() {
    compare(|kernels, draw| {
        let (rows, heads, half) = (draw.size(), draw.pick(&[1, 3]), draw.pick(&[1, 5, 16, 33]));
        let rotation =
            Rotation::new(&draw.ids(rows, 5000), &numbers(&draw.tensor(&[half])), &Device::Cpu)?;
        let x = draw.tensor(&[rows, heads * 2 * half]);
        Ok(vec![kernels.rotate(&x, &rotation, false)?, kernels.rotate(&x, &rotation, true)?])
    });
}

#[test]
fn attention() {
    compare(|kernels, draw| {
        let (kv_heads, head_dim) = (draw.pick(&[1, 2, 3]), draw.pick(&[1, 5, 16, 33]));
        let heads = kv_heads * draw.pick(&[1, 2, 3]);
        let (mut queries, mut keys, mut sequences) = (0, 0, Vec::new());
        for _ in 0..draw.pick(&[1, 2, 3]) {
            let (length, cached) = (draw.size(), draw.pick(&[0, 0, 1, 70]));
            sequences.push(SequenceRows {
                queries: queries..queries + length,
                keys: keys..keys + cached + length,
            });
            (queries, keys) = (queries + length, keys + cached + length);
        }
        let probability = draw.pick(&[0.0, 0.25]);
        let dropout = draw.dropout(probability, queries);
        let window = draw.pick(&[None, Some(1), Some(40)]);
        let reach =
            draw.pick(&[Reach::Everything, Reach::Causal { window }, Reach::Causal { window }]);
        let shape = AttentionShape { heads, kv_heads, head_dim, reach, sequences, dropout };
        let (wide, narrow) = ([queries, heads * head_dim], [keys, kv_heads * head_dim]);
        let q = (draw.tensor(&wide) * draw.pick(&[1.0, 10.0]))?;
        let qkv = [&q, &draw.tensor(&narrow), &draw.tensor(&narrow)];
        let grads = kernels.attention_backward(&draw.tensor(&wide), qkv, &shape)?;
        Ok(grads.into_iter().chain([kernels.attention(qkv, &shape)?]).collect())
    });
}

#[test]
fn head_loss() {
    compare(|kernels, draw| {
        let (rows, width, vocab) = (draw.size(), draw.size(), draw.size().max(2));
        let (x, weight) = (draw.tensor(&[rows, width]), draw.tensor(&[vocab, width]));
        let (labels, grad) = (&draw.ids(rows, vocab), draw.maybe(&[vocab, width]));
        let gradient_scale = draw.pick(&[None, Some(0.7), Some(1.0)]);
        let shape = LossShape { labels, smoothing: draw.pick(&[0.0, 0.1]), gradient_scale };
        let (losses, dx) = kernels.head_loss(&x, &weight, &shape, grad.as_ref())?;
        Ok([losses].into_iter().chain(dx).chain(grad).collect())
    });
}

#[test]
fn adamw() {
    compare(|kernels, draw| {
        let shape = [draw.size(), draw.size()];
        let [weight, grad, first, second] = [(); 4].map(|()| draw.tensor(&shape));
        let second = second.sqr()?;
        let norm = Tensor::new(&[kernels.squared_norm(&grad)?.sqrt() as f32], &Device::Cpu)?;
        let step = draw.pick(&[1, 2, 1000]);
        kernels.adamw(
            AdamState {
                weight: &weight,
                grad: &grad,
                first_moment: &first,
                second_moment: &second,
            },
            &AdamStep {
                step,
                lr: 0.1,
                betas: [0.9, 0.95],
                eps: 1e-3,
                weight_decay: 0.2,
                gradient_scale: 0.5,
            },
        )?;
        Ok(vec![weight, grad, first, second, norm])
    });
}

/// Both forms share the masks, so comparing them cannot show that the masks are random.
#[test]
fn dropout_is_unbiased_and_uncorrelated() {
    const SIDE: usize = 512;
    let dropout = Draw(StdRng::seed_from_u64(0)).dropout(0.2, SIDE).unwrap();
    let ones = Tensor::new(vec![vec![1_f32; SIDE]; SIDE], &Device::Cpu).unwrap();
    let factors = numbers(&TunedCpu.dropout(&ones, &dropout).unwrap());
    assert!(factors.iter().all(|&factor| factor == 0.0 || factor == 1.25));
    for (distance, expected) in [(0, 0.2), (1, 0.04), (2, 0.04), (SIDE, 0.04)] {
        let both =
            factors.iter().zip(&factors[distance..]).filter(|(a, b)| **a == 0.0 && **b == 0.0);
        let share = both.count() as f64 / factors.len() as f64;
        assert!((share - expected).abs() < 0.003, "at distance {distance}: {share}");
    }
}
