//! Seeded property tests: each tuned op equals its portable form on awkward shapes.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use recipec_ops::comparison::disagreement;
use recipec_ops::{Backend, Dropout, Need, Op, Reach};
use recipec_plan::random::Key;
use recipec_plan::schema::{Activation, Norm, NormKind};

use crate::support::Scratch;

/// One, primes, and both sides of the vector, tile and chunk sizes.
const SIZES: [usize; 14] = [1, 2, 3, 7, 15, 16, 17, 31, 63, 64, 65, 129, 257, 300];

struct Dice(Key);

impl Dice {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.0 = self.0.with(0);
        choices[self.0.bits() as usize % choices.len()]
    }

    fn size(&mut self) -> usize {
        self.pick(&SIZES)
    }

    /// One need for each op.
    fn needs(&mut self, head_dims: &[usize]) -> [Need; 12] {
        use Activation::{Gelu, GeluTanh, QuickGelu, Relu, Silu};
        let (kv_heads, window) =
            (self.pick(&[1, 2]), self.pick(&[None, Some(1), Some(40), Some(130)]));
        [
            Need::Linear { inputs: self.size(), outputs: self.size() },
            Need::Norm {
                width: self.size(),
                norm: Norm::new(self.pick(&[NormKind::Layer, NormKind::Rms]), 1e-2),
            },
            Need::Activation {
                width: self.size(),
                kind: self.pick(&[Gelu, GeluTanh, QuickGelu, Relu, Silu]),
                is_gated: self.pick(&[false, true]),
            },
            Need::Add { width: self.size() },
            Need::Scaling { width: self.size() },
            Need::Dropout { width: self.size() },
            Need::Embedding { entries: self.size(), width: self.size() },
            Need::Rotation { heads: self.pick(&[1, 3]), head_dim: self.pick(&[2, 10, 32, 66]) },
            Need::Attention {
                heads: kv_heads * self.pick(&[1, 2, 3]),
                kv_heads,
                head_dim: self.pick(head_dims),
                reach: self.pick(&[
                    Reach::Everything,
                    Reach::Causal { window },
                    Reach::Causal { window },
                ]),
                has_dropout: self.pick(&[false, true]),
                has_bias: self.pick(&[false, false, false, true]),
            },
            Need::HeadLoss {
                width: self.size(),
                vocab: self.size().max(2) * self.pick(&[1, 1, 9]),
            },
            Need::Optimizer { numbers: self.size() * self.size() },
            Need::Copy { width: self.size() },
        ]
    }
}

pub fn assert_ops_match(backend: &Backend, seeds: std::ops::Range<u64>, head_dims: &[usize]) {
    for seed in seeds {
        let mut dice = Dice(Key::new(seed));
        for need in dice.needs(head_dims) {
            let rows = dice.size();
            let case = format!("{:?}, seed {seed}, {rows} rows, {need:?}", backend.dtype());
            let share = disagreement(backend, &need, rows, seed)
                .unwrap_or_else(|error| panic!("{case}: {error}"));
            assert!(share <= 1.0, "{case}: {share} times what is allowed");
        }
    }
}

#[test]
fn tuned_cpu_ops_match_their_portable_forms() {
    assert_ops_match(&Backend::tuned_cpu(DType::F32), 0..60, &[1, 5, 16, 33]);
    assert_ops_match(&Backend::tuned_cpu(DType::BF16), 60..70, &[1, 5, 16, 33]);
}

/// All forms share the masks, so comparing them cannot show that the masks are random.
#[test]
fn dropout_is_unbiased_and_uncorrelated() {
    const SIDE: usize = 512;
    let keys: Arc<[Key]> = (0..SIDE as u64).map(Key::new).collect();
    let dropout = Dropout::new(0.2, &keys, Key::new(1)).unwrap();
    let ones = Tensor::ones((SIDE, SIDE), DType::F32, &Device::Cpu).unwrap();
    let dropped = Backend::tuned_cpu(DType::F32).kernels(Op::Dropout).dropout(&ones, &dropout);
    let factors: Vec<f32> = dropped.unwrap().flatten_all().unwrap().to_vec1().unwrap();
    assert!(factors.iter().all(|&factor| factor == 0.0 || factor == 1.25));
    for (distance, expected) in [(0, 0.2), (1, 0.04), (2, 0.04), (SIDE, 0.04)] {
        let both =
            factors.iter().zip(&factors[distance..]).filter(|(a, b)| **a == 0.0 && **b == 0.0);
        let share = both.count() as f64 / factors.len() as f64;
        assert!((share - expected).abs() < 0.003, "at distance {distance}: {share}");
    }
}

#[test]
fn the_start_up_check_has_the_whole_vocabulary_and_every_kind_of_attention() {
    let mut model = Scratch::new().prepare("translate --set style=t5 --set dropout=0.1").plan.model;
    model.decoder.vocab_size = 32_128;
    let needs = Need::of(&model);
    assert!(needs.iter().any(|need| matches!(need, Need::HeadLoss { vocab: 32_128, .. })));
    assert!(needs.iter().any(|need| matches!(need, Need::Embedding { entries: 32_128, .. })));

    let kinds = Vec::from_iter(needs.iter().filter_map(|need| match *need {
        Need::Attention { reach, has_bias, has_dropout, .. } => {
            Some((reach, has_bias, has_dropout))
        }
        _ => None,
    }));
    let (causal, full) = (Reach::Causal { window: None }, Reach::Everything);
    for (reach, has_bias) in [(causal, true), (full, true), (full, false)] {
        assert!([false, true].iter().all(|&drops| kinds.contains(&(reach, has_bias, drops))));
    }
}
