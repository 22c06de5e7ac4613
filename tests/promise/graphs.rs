//! Draws decoders as graphs, of which some are damaged.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use recipec_data::{Prepared, Sample};
use recipec_model::{KvCache, Network, Resident, Weights, initial_value};
use recipec_ops::Parameter;
use recipec_plan::schema::{
    Activation, Experts, Graph, Heads, Linear, Mlp, MlpKind, Node, NormScale, Normalization, Rope,
    RopeFactors, Scoring, Tensor, nodes,
};
use recipec_train::Trainer;
use serde_json::{Value, json};

use super::try_out;
use crate::hostile::guest;
use crate::parity::{assert_tensors_match, backward, cpu_backends};
use crate::support::{Scratch, assert_close, for_all};

const WIDTH: usize = 12;
/// Every width is a multiple of it.
const HEAD_DIM: usize = 6;

/// Each works on the latest value. An `Index` picks an earlier one besides.
#[derive(Clone, Debug)]
enum Move {
    Linear(usize, bool),
    Norm(Normalization),
    Weight,
    Activation(Activation),
    Add(Index),
    Multiply(Index),
    Scale(f64),
    Dropout,
    Slice(usize),
    Join(Index, bool),
    Rope(Rope),
    Attention(Index, Option<usize>),
    /// With sinks, a soft-cap and other values.
    CappedAttention(Index),
    Experts(MlpKind),
    /// By sigmoids of logits that the graph computes.
    ScaledExperts,
    ScaleByPosition,
    StoredScale,
    /// And a clamp.
    Standardize,
    Repeat,
    Embedding,
    Convolution(usize),
    /// Whether by the delta rule.
    Recurrence(Index, bool),
    Publish,
    AddPublished,
}

fn any_move() -> impl Strategy<Value = Move> {
    use Activation::{Gelu, Identity, Relu2, Sigmoid, Silu, Tanh};
    let kinds = select(vec![Normalization::rms(1e-2), Normalization::layer(1e-2)]);
    let scales = select(vec![NormScale::Weight, NormScale::OnePlusWeight, NormScale::None]);
    let norms = (kinds, scales, any::<bool>()).prop_map(|(norm, scale, per_head)| {
        if per_head { norm.with_scale(scale).per_head(HEAD_DIM) } else { norm.with_scale(scale) }
    });
    let rope = Rope::new(HEAD_DIM);
    let mut stretched = rope.clone().with_base(50.0, None);
    stretched.factors = Some(RopeFactors::new(vec![1.0, 0.5, 0.0], 1.2));
    let ropes = vec![
        rope.clone(),
        rope.clone().interleaved(),
        rope.clone().partial(4).with_base(7.0, None),
        stretched,
        rope.partial(2).interleaved(),
    ];
    prop_oneof![
        (1..4_usize, any::<bool>()).prop_map(|(heads, bias)| Move::Linear(heads, bias)),
        norms.prop_map(Move::Norm),
        Just(Move::Weight),
        select(vec![Gelu, Identity, Relu2, Sigmoid, Silu, Tanh]).prop_map(Move::Activation),
        any::<Index>().prop_map(Move::Add),
        any::<Index>().prop_map(Move::Multiply),
        select(vec![-0.5, 1.0, 1.5]).prop_map(Move::Scale),
        Just(Move::Dropout),
        (0..=HEAD_DIM).prop_map(Move::Slice),
        (any::<Index>(), any::<bool>()).prop_map(|(other, by_head)| Move::Join(other, by_head)),
        select(ropes).prop_map(Move::Rope),
        (any::<Index>(), prop::option::of(1..6_usize))
            .prop_map(|(keys, window)| Move::Attention(keys, window)),
        select(vec![MlpKind::Plain, MlpKind::Gated]).prop_map(Move::Experts),
        any::<Index>().prop_map(Move::CappedAttention),
        select(vec![
            Move::ScaledExperts,
            Move::ScaleByPosition,
            Move::StoredScale,
            Move::Standardize,
            Move::Repeat,
            Move::Embedding
        ]),
        (1..5_usize).prop_map(Move::Convolution),
        (any::<Index>(), any::<bool>())
            .prop_map(|(keys, is_delta)| Move::Recurrence(keys, is_delta)),
        Just(Move::Publish),
        Just(Move::AddPublished),
    ]
}

/// A value and its width.
type Sized<'a> = (Tensor<'a>, usize);

fn as_wide_as<'a>((x, own): Sized<'a>, width: usize, name: &str) -> Tensor<'a> {
    if own == width { x } else { x.linear(&format!("{name}.fitted"), width) }
}

fn made<'a>(step: &Move, name: &str, values: &[Sized<'a>]) -> Sized<'a> {
    let (x, width) = values[values.len() - 1];
    let other = |index: &Index| as_wide_as(*index.get(values), width, name);
    let same_width = match step {
        Move::Linear(heads, bias) => {
            let outputs = heads * HEAD_DIM;
            return (x.linear(name, Linear::new(outputs).with_bias(*bias)), outputs);
        }
        Move::Slice(start) => {
            let wide = x.linear(name, 4 * HEAD_DIM);
            return (wide.slice(2, *start..start + HEAD_DIM), 2 * HEAD_DIM);
        }
        Move::Join(index, by_head) => {
            let (other, other_width) = *index.get(values);
            return (x.join(if *by_head { 3 } else { 1 }, &[other]), width + other_width);
        }
        Move::Norm(norm) => x.norm(name, *norm),
        Move::Weight => x.weight(name, &[width / HEAD_DIM, HEAD_DIM]),
        Move::Activation(function) => x.activation(*function),
        Move::Add(index) => x + other(index),
        Move::Multiply(index) => x * other(index),
        Move::Scale(factor) => x.scale(*factor),
        Move::Dropout => x.dropout(name, 0.2),
        Move::Rope(rope) => x.rope(rope),
        Move::Attention(index, window) => {
            let keys = as_wide_as(*index.get(values), HEAD_DIM, name);
            x.attention(name, keys, keys, Heads::new(width / HEAD_DIM, 1).with_window(*window))
        }
        Move::Experts(kind) => {
            // With every expert chosen, the loss has no jumps.
            let mut mlp = Mlp::new(*kind, 5, Activation::Silu);
            mlp.experts.insert(Experts::new(2, 2)).balance = 0.1;
            x.mlp(name, &mlp, width)
        }
        Move::CappedAttention(index) => {
            let mut heads = Heads::new(width / HEAD_DIM, 1);
            (heads.sinks, heads.softcap) = (true, Some(0.5));
            let keys = as_wide_as(*index.get(values), HEAD_DIM, name);
            let values = x.linear(&format!("{name}.values"), 2 * HEAD_DIM);
            return (x.attention(name, keys, values, heads), 2 * width);
        }
        Move::ScaledExperts => {
            let mut mlp = Mlp::new(MlpKind::Gated, 5, Activation::QuickGelu);
            mlp.limit = Some(7.0);
            let experts = mlp.experts.insert(Experts::new(2, 2));
            experts.balance = 0.1;
            experts.scoring = Scoring::Sigmoid;
            experts.scale = Some(1.5);
            [experts.renormalize, experts.choice_bias, experts.learned_scales] = [true; 3];
            x.experts(name, x.linear(&format!("{name}.router"), 2), &mlp)
        }
        Move::ScaleByPosition => x.scale_by_position(0.3, 2),
        Move::StoredScale => x.stored_scale(name),
        Move::Standardize => x.standardize(name).clamp(&format!("{name}.clamp")),
        Move::Repeat => {
            // A factor that could change its sign would make the next norm a step, with no slope to measure.
            x.linear(name, 1).repeat(width).activation(Activation::Sigmoid)
                * x.weight(&format!("{name}.heads"), &[width / HEAD_DIM])
        }
        Move::Embedding => x + x.embedding(name, width),
        Move::Convolution(taps) => x.convolution(name, *taps, true),
        Move::Recurrence(index, is_delta) => {
            let heads = width / HEAD_DIM;
            let keys = as_wide_as(*index.get(values), HEAD_DIM, name)
                .activation(Activation::Tanh)
                .scale(0.4);
            let gate = |what| x.linear(&format!("{name}.{what}"), heads);
            let mut others = vec![keys, x, gate("steps")];
            others.extend(is_delta.then(|| gate("strengths")));
            keys.recurrence(name, &others, heads, 1)
        }
        Move::Publish => x,
        Move::AddPublished => x + as_wide_as((x.read("shared"), WIDTH), width, name),
    };
    (same_width, width)
}

fn layer(moves: &[Move], is_residual: bool) -> Vec<Node> {
    nodes(|x| {
        let mut values = vec![(x, WIDTH)];
        for (number, step) in moves.iter().enumerate() {
            values.push(made(step, &format!("n{number}"), &values));
        }
        let mut branch = as_wide_as(values[values.len() - 1], WIDTH, "last");
        if moves.iter().any(|step| matches!(step, Move::Publish)) {
            branch = branch.named("shared").publish();
        }
        // Without it, numbers could grow past any tolerance.
        let norm = Normalization::rms(1e-2);
        if is_residual {
            x + branch.norm("branch_norm", norm)
        } else {
            (x + branch).norm("post_norm", norm)
        }
    })
}

#[derive(Clone, Debug)]
struct Case {
    kinds: Vec<(Vec<Move>, bool)>,
    layers: usize,
    /// A node of the first kind, and which damage it suffers.
    damage: Option<(Index, usize)>,
    seed: u64,
}

impl Case {
    fn graph(&self) -> Value {
        let mut graph = Graph::default();
        graph.before = nodes(|x| x.linear("shared", WIDTH).publish());
        graph.after = nodes(|x| x.norm("final_norm", Normalization::layer(1e-2)));
        for (number, (moves, is_residual)) in self.kinds.iter().enumerate().take(self.layers) {
            graph.push_layer(&format!("kind{number}"), || layer(moves, *is_residual));
        }
        let mut graph = json!(graph);
        if let Some((index, damage)) = &self.damage {
            let list = graph["kinds"]["kind0"].as_array_mut().unwrap();
            let (place, last) = (index.index(list.len()), list[list.len() - 1]["name"].clone());
            match damage {
                0 => _ = list.remove(place),
                1 => list[place]["inputs"][0] = last,
                2 => list[place]["inputs"][0] = "input".into(),
                3 => list[place]["op"] = json!({ "kind": "linear", "outputs": 7 }),
                4 => list[place]["op"] = json!({ "kind": "mean" }),
                _ => list[place]["name"] = last,
            }
        }
        graph
    }
}

fn any_case() -> impl Strategy<Value = Case> {
    let kinds =
        prop::collection::vec((prop::collection::vec(any_move(), 1..9), any::<bool>()), 1..4);
    let damage = prop::option::weighted(0.3, (any::<Index>(), 0..6_usize));
    (kinds, 1..5_usize, damage, 0..20_u64).prop_map(|(kinds, layers, damage, seed)| Case {
        kinds,
        layers,
        damage,
        seed,
    })
}

fn trainer(
    prepared: &Prepared,
    kernels: usize,
    shift: &HashMap<String, candle_core::Tensor>,
) -> Trainer {
    let start = |spec: &recipec_plan::parameters::ParameterSpec| {
        let value = initial_value(spec, 0).unwrap();
        Ok(shift.get(&spec.name).map_or(value.clone(), |shift| (value + shift).unwrap()))
    };
    Trainer::starting_from(&prepared.plan, cpu_backends()[kernels].1.clone(), start).unwrap()
}

/// Tuned kernels give the portable ones' gradient, with recomputation too, and it is the loss's slope.
fn check_gradient(prepared: &mut Prepared, batch: &[Sample]) {
    let mut gradients = |kernels, recompute| {
        prepared.plan.train.recompute = recompute;
        let trainer = trainer(prepared, kernels, &HashMap::new());
        let norm = backward(&trainer, batch, 1).norm;
        let named = trainer
            .weights()
            .iter()
            .filter(|(spec, _)| !spec.is_buffer)
            .map(|(spec, own)| (spec.name.clone(), own.grad.clone().unwrap()));
        (norm, HashMap::from_iter(named))
    };
    let (norm, portable) = gradients(1, false);
    assert_tensors_match(&gradients(0, false).1, &portable, "tuned");
    assert_tensors_match(&gradients(0, true).1, &portable, "recomputed");

    const STEP: f64 = 2e-3;
    let [up, down] = [STEP, -STEP].map(|step| {
        let shift =
            portable.iter().map(|(name, grad)| (name.clone(), (grad * (step / norm)).unwrap()));
        backward(&trainer(prepared, 0, &shift.collect()), batch, 1).loss
    });
    assert_close(&[(up - down) / (2.0 * STEP)], &[norm], 1e-2);
}

fn check_cache(prepared: &Prepared, tokens: &[u32]) {
    let model = &prepared.plan.model;
    let weights = Weights::new(model, |spec| {
        initial_value(spec, 0).map(|value| Parameter { value, grad: None })
    });
    let network = Network::new(model, &weights.unwrap()).unwrap();
    let backend = cpu_backends()[0].1.clone();
    let read = |sequences: &[usize], pieces: &[&[u32]], cache: &mut KvCache| {
        let pieces = pieces.iter().map(|piece| Sample::of_tokens(piece.to_vec())).collect();
        network.next_logits(&backend, &Resident, (sequences, pieces), cache).unwrap().pop().unwrap()
    };
    let whole = read(&[0], &[tokens], &mut KvCache::new(&[1]));
    // Beside another sequence, which is ahead of it, and changing places with it.
    let (mut cache, mut in_pieces) = (KvCache::new(&[1, 1]), Vec::new());
    read(&[0], &[&tokens[1..]], &mut cache);
    for (number, piece) in tokens.chunks(3).enumerate() {
        in_pieces = read(&[number % 2, 1 - number % 2], &[&piece[..1], piece], &mut cache);
        cache.select(&backend, &[1, 0]).unwrap();
    }
    let [whole, in_pieces] = [whole, in_pieces].map(|logits| {
        let logits = candle_core::Tensor::new(logits, &candle_core::Device::Cpu).unwrap();
        HashMap::from([("logits".to_owned(), logits)])
    });
    assert_tensors_match(&in_pieces, &whole, "cached");
}

#[test]
fn a_graph_that_builds_trains_resumes_and_generates_alike_with_all_kernels() {
    let (built, refused) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    for_all(super::seeds().count() as u32 / 5, any_case(), |case| {
        let scratch = Scratch::new();
        let recipe = guest::drafting(&guest::manifest(), "bytes", |draft| {
            let decoder = &mut draft["model"]["decoder"];
            decoder["blocks"] =
                json!({ "layers": case.layers, "width": WIDTH, "graph": case.graph() });
            decoder["init_std"] = 0.3.into();
            draft["train"] = json!({ "steps": 3, "global_batch": 4, "micro_batch": 2 });
        });
        scratch.write("graph.wasm", recipe);
        let builds = try_out(&scratch, "graph.wasm --input data=corpus.txt", case.seed).unwrap();
        assert!(builds || case.damage.is_some(), "a sound graph was refused");
        if !builds {
            return refused.set(refused.get() + 1);
        }
        built.set(built.get() + 1);
        scratch.ok("generate run --prompt Line --max-tokens 4");
        if case.seed % 4 == 3 {
            scratch.ok("run plan.json --out sharded --devices cpu:2 --set parallel.shard=full");
            assert_close(
                &scratch.metric("sharded", "grad_norm"),
                &scratch.metric("run", "grad_norm"),
                1e-4,
            );
        }
        let text = Vec::from_iter(scratch.read("corpus.txt").into_iter().map(u32::from));
        let batch = Vec::from_iter(text.chunks(9).take(3).map(Sample::from_window));
        let mut prepared = scratch.open_plan();
        check_gradient(&mut prepared, &batch);
        check_cache(&prepared, &text[..8]);
    });
    println!("{} graphs built and ran, and {} were refused", built.get(), refused.get());
    assert!(super::seeds().count() < 100 || refused.get() > 3);
}
