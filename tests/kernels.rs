//! Seeded property tests: each tuned op equals its portable form on awkward shapes.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use proptest::prelude::*;
use proptest::sample::select;
use recipec_graph::{ActivationSettings, NormSettings, RecurrenceSettings, nf4};
use recipec_ops::comparison::disagreement;
use recipec_ops::{Backend, Dropout, Mask, Need, Op};
use recipec_plan::random::Key;
use recipec_plan::schema::{Activation, NormKind};

use crate::support::{Scratch, for_all};

/// One, primes, and both sides of the vector, tile and chunk sizes.
const SIZES: [usize; 14] = [1, 2, 3, 7, 15, 16, 17, 31, 63, 64, 65, 129, 257, 300];

fn size() -> impl Strategy<Value = usize> {
    select(&SIZES[..])
}

fn attention(head_dims: &[usize]) -> impl Strategy<Value = Need> + use<> {
    let causal =
        select(vec![None, Some(1), Some(40), Some(130)]).prop_map(|window| Mask::Causal { window });
    let masks = prop_oneof![1 => Just(Mask::Full), 2 => causal];
    let sometimes = || prop::bool::weighted(0.25);
    let options = (masks, any::<[bool; 2]>(), sometimes(), sometimes(), sometimes());
    let dims =
        (select(head_dims.to_vec()), prop::option::weighted(0.25, select(head_dims.to_vec())));
    (1..=2_usize, 1..=3_usize, dims, options).prop_map(
        |(
            kv_heads,
            sharing,
            (head_dim, value_dim),
            (mask, [has_blocks, has_dropout], has_bias, has_softcap, has_sinks),
        )| Need::Attention {
            heads: kv_heads * sharing,
            kv_heads,
            head_dim,
            value_dim: value_dim.unwrap_or(head_dim),
            has_softcap,
            has_sinks,
            mask,
            has_blocks,
            has_dropout,
            has_bias,
        },
    )
}

fn recurrence() -> impl Strategy<Value = Need> {
    let dims = (select(vec![1, 5, 16, 72, 130]), select(vec![1, 7, 16, 40]));
    (1..=2_usize, 1..=2_usize, dims, any::<bool>()).prop_map(
        |(key_heads, sharing, (key_dim, value_dim), is_delta_rule)| {
            Need::Recurrence(RecurrenceSettings {
                heads: key_heads * sharing,
                key_heads,
                key_dim,
                value_dim,
                is_delta_rule,
            })
        },
    )
}

fn experts() -> impl Strategy<Value = Need> {
    let sizes =
        (select(vec![(2, 1), (4, 2), (36, 3)]), select(vec![8, 24, 136, 7]), select(vec![8, 72]));
    (sizes, any::<[bool; 7]>()).prop_map(|(((count, top_k), width, ffn), flags)| {
        let [has_bias, renormalize, is_sigmoid, choice_bias, has_groups, has_scale, learned_scales] = flags;
        let routing = serde_json::json!({
            "count": count, "top_k": top_k, "balance": 0.02, "renormalize": renormalize,
            "scoring": if is_sigmoid { "sigmoid" } else { "softmax" },
            "choice_bias": choice_bias, "learned_scales": learned_scales, "scale": has_scale.then_some(2.5),
            "groups": (has_groups && count == 36).then(|| serde_json::json!({ "count": 4, "top_k": 2, "best": 2 })),
        });
        Need::Experts { routing: serde_json::from_value(routing).unwrap(), width, ffn, has_bias }
    })
}

/// One for each op.
fn needs(head_dims: &[usize]) -> Vec<BoxedStrategy<Need>> {
    use Activation::{Gelu, GeluTanh, Identity, QuickGelu, Relu, Relu2, Sigmoid, Silu, Tanh};
    let functions =
        select(vec![Gelu, GeluTanh, Identity, QuickGelu, Relu, Relu2, Sigmoid, Silu, Tanh]);
    let norms = (select(vec![NormKind::Layer, NormKind::Rms]), select(vec![0.0, 1.0]))
        .prop_map(|(kind, offset)| NormSettings { kind, eps: 1e-2, offset });
    let rotations = (
        select(vec![1, 3]),
        select(vec![2, 10, 32, 66]),
        select(vec![0, 0, 0, 1, 6]),
        prop::bool::weighted(0.3),
        prop::bool::weighted(0.3),
        any::<bool>(),
    );
    vec![
        (size(), size()).prop_map(|(inputs, outputs)| Need::Linear { inputs, outputs }).boxed(),
        [select(vec![8, 72]), select(vec![16, 136])]
            .prop_map(|[inputs, outputs]| Need::Linear { inputs, outputs })
            .boxed(),
        (size(), norms).prop_map(|(width, settings)| Need::Norm { width, settings }).boxed(),
        (size(), functions, select(vec![(false, None), (true, None), (true, Some(0.7))]))
            .prop_map(|(width, function, (is_gated, limit))| Need::Activation {
                width,
                kind: ActivationSettings { function, limit },
                is_gated,
            })
            .boxed(),
        Just(Need::Clamp).boxed(),
        size().prop_map(|width| Need::Add { width }).boxed(),
        size().prop_map(|width| Need::Scaling { width }).boxed(),
        size().prop_map(|width| Need::Dropout { width }).boxed(),
        size().prop_map(|width| Need::Copy { width }).boxed(),
        (size(), size()).prop_map(|(entries, width)| Need::Embedding { entries, width }).boxed(),
        rotations
            .prop_map(|(heads, rotary_dim, rest, is_interleaved, has_factors, has_axes)| {
                Need::Rotation {
                    heads,
                    head_dim: rotary_dim + rest,
                    rotary_dim,
                    is_interleaved,
                    has_factors,
                    has_axes,
                }
            })
            .boxed(),
        attention(head_dims).boxed(),
        (size(), 1..=5_usize).prop_map(|(width, taps)| Need::Convolution { width, taps }).boxed(),
        recurrence().boxed(),
        experts().boxed(),
        (size(), size(), select(vec![1, 1, 9]), any::<bool>())
            .prop_map(|(width, vocab, times, has_softcap)| Need::HeadLoss {
                width,
                vocab: vocab.max(2) * times,
                has_softcap,
            })
            .boxed(),
        (size(), size()).prop_map(|(a, b)| Need::Optimizer { numbers: a * b }).boxed(),
        (size(), size()).prop_map(|(a, b)| Need::Adam8bit { numbers: a * b }).boxed(),
        [size(), size()].prop_map(|shape| Need::Muon { shape }).boxed(),
        ([size(), size()], select(vec![nf4::Scales::Plain, nf4::Scales::Nested]))
            .prop_map(|(shape, scales)| Need::Nf4(nf4::Layout { shape, scales }))
            .boxed(),
        (size(), size(), select(vec![1, 1, 9]), any::<bool>())
            .prop_map(|(width, vocab, times, has_softcap)| Need::Divergence {
                width,
                vocab: vocab.max(2) * times,
                has_softcap,
            })
            .boxed(),
    ]
}

/// On so many `cases` of each op.
pub fn assert_ops_match(backend: &Backend, cases: u32, head_dims: &[usize]) {
    for need in needs(head_dims) {
        for_all(cases, (need, size(), any::<u64>()), |(need, rows, seed)| {
            let share = disagreement(backend, &need, rows, seed).unwrap();
            assert!(share <= 1.0, "{:?}: {share} times what is allowed", backend.dtype());
        });
    }
}

#[test]
fn tuned_cpu_ops_match_their_portable_forms() {
    assert_ops_match(&Backend::tuned_cpu(DType::F32), 90, &[1, 5, 16, 33]);
    assert_ops_match(&Backend::tuned_cpu(DType::BF16), 20, &[1, 5, 16, 33]);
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
    let needs = recipec_plan::lower(&model).needs;
    assert!(needs.iter().any(|need| matches!(need, Need::HeadLoss { vocab: 32_128, .. })));
    assert!(needs.iter().any(|need| matches!(need, Need::Embedding { entries: 32_128, .. })));

    let kinds = Vec::from_iter(needs.iter().filter_map(|need| match *need {
        Need::Attention { mask, has_bias, has_dropout, .. } => Some((mask, has_bias, has_dropout)),
        _ => None,
    }));
    let (causal, full) = (Mask::Causal { window: None }, Mask::Full);
    for (mask, has_bias) in [(causal, true), (full, true), (full, false)] {
        assert!([false, true].iter().all(|&drops| kinds.contains(&(mask, has_bias, drops))));
    }
}
