//! Layers as graphs: what is refused, what equals a short form, and which guests may be given one.

use recipec_plan::Plan;
use recipec_plan::schema::{Activation, Blocks, Connector, Graph, Heads, Linear, Node, nodes};
use serde_json::{Value, json};

use crate::compatibility::with_release;
use crate::families::arguments;
use crate::hostile::guest;
use crate::support::{Scratch, parse};

const LAYER: &str = "model.decoder.blocks.graph.kinds.odd";

fn node(name: &str, inputs: &[&str], op: Value) -> Value {
    json!({ "name": name, "inputs": inputs, "op": op })
}

fn linear(name: &str, input: &str, outputs: usize) -> Value {
    node(name, &[input], json!({ "kind": "linear", "outputs": outputs }))
}

/// The errors of a build whose layers 1 and 3 are `odd`.
fn errors(scratch: &Scratch, odd: Value, change: impl FnOnce(&mut Value)) -> Vec<Value> {
    let graph = json!({ "kinds": { "even": [linear("a", "input", 8)], "odd": odd }, "order": ["even", "odd"] });
    let mut blocks = json!({ "layers": 4, "width": 8, "graph": graph });
    change(&mut blocks);
    let recipe = guest::drafting(&guest::manifest(), "bytes", |draft| {
        draft["model"]["decoder"]["blocks"] = blocks
    });
    scratch.write("graph.wasm", recipe);
    let said = scratch.run("build graph.wasm --input data=corpus.txt --json").stderr;
    said.lines().map(parse).filter(|problem| problem["severity"] == "error").collect()
}

#[test]
fn a_bad_graph_is_refused_once_with_its_layer_and_node() {
    let scratch = Scratch::new();
    let (add, a) = (json!({ "kind": "add" }), linear("a", "input", 8));
    let attention = |heads: usize| json!({ "kind": "attention", "heads": heads, "kv_heads": 1 });
    let rope = json!({ "kind": "rope", "head_dim": 3 });
    let head_norm = json!({ "kind": "norm", "norm": { "kind": "rms", "eps": 1e-5 }, "group": 3 });
    assert_eq!(errors(&scratch, json!([a]), |_| {}), [] as [Value; 0]);
    for (odd, place, code, text) in [
        (
            json!([linear("a", "input", 6), node("b", &["input", "a"], add.clone())]),
            1,
            "bad-graph",
            "8 and 6 wide",
        ),
        (
            json!([node("b", &["input", "c"], add.clone()), linear("c", "b", 8)]),
            0,
            "bad-graph",
            "does not come before",
        ),
        (json!([node("b", &["input", "b"], add.clone())]), 0, "bad-graph", "does not come before"),
        (json!([linear("b", "input", 8), a]), 0, "bad-graph", "nothing reads it"),
        (json!([a, linear("b", "a", 9)]), 1, "bad-graph", "must end in 8"),
        (json!([a, node("b", &["a"], add.clone())]), 1, "bad-graph", "cannot take 1 inputs"),
        (json!([linear("b", "input", 8), linear("b", "b", 8)]), 1, "bad-graph", "name is taken"),
        (json!([linear("b", "inptu", 8)]), 0, "unknown-reference", "`inptu`"),
        (json!([linear("b", "source", 8)]), 0, "unknown-reference", "`source`"),
        (json!([node("b", &["input"; 3], attention(2))]), 0, "bad-graph", "keys are 8 wide"),
        (json!([node("b", &["input"; 3], attention(3))]), 0, "not-divisible", "3 heads"),
        (json!([node("b", &["input"], rope)]), 0, "not-divisible", "pairs"),
        (json!([node("b", &["input"], head_norm)]), 0, "not-divisible", "groups of 3"),
        (
            json!([node("b", &["input"], json!({ "kind": "merge" })), linear("c", "input", 8)]),
            0,
            "bad-graph",
            "square",
        ),
    ] {
        let found = errors(&scratch, odd, |_| {});
        let [error] = &found[..] else { panic!("{text}: {found:#?}") };
        assert_eq!(
            (&error["at"], &error["code"]),
            (&json!(format!("{LAYER}[{place}]")), &json!(code)),
            "{error}"
        );
        let message = error["message"].as_str().unwrap();
        assert!(message.starts_with("layer 1, node `b`: ") && message.contains(text), "{error}");
    }

    let chain = |count: usize| {
        let input = |n: usize| n.checked_sub(1).map_or("input".to_owned(), |n| format!("n{n}"));
        Value::from_iter((0..count).map(|n| linear(&format!("n{n}"), &input(n), 8)))
    };
    type Change = fn(&mut Value);
    let cases: [(Value, Change, &str, &str); 6] = [
        (chain(257), |_| {}, "too-large", &format!("{LAYER}[256]")),
        (chain(256), |blocks| blocks["layers"] = 4096.into(), "too-large", "model"),
        (chain(1), |blocks| blocks["graph"]["order"] = json!(["even"]), "no-effect", LAYER),
        (
            chain(1),
            |blocks| blocks["layers"] = 1.into(),
            "bad-graph",
            "model.decoder.blocks.graph.order",
        ),
        (
            chain(1),
            |blocks| blocks["graph"]["order"][0] = "eve".into(),
            "unknown-reference",
            "model.decoder.blocks.graph.order[0]",
        ),
        (
            chain(1),
            |blocks| blocks["mlp"] = json!({ "ffn": 4 }),
            "conflict",
            "model.decoder.blocks.mlp",
        ),
    ];
    for (odd, change, code, at) in cases {
        let found = Vec::from_iter(
            errors(&scratch, odd, change).iter().map(|it| json!([it["code"], it["at"]])),
        );
        assert_eq!(found, [json!([code, at])]);
    }
}

/// The standard block, as a plugin would write it.
fn standard_layer(blocks: &Blocks, relative_bias: bool, has_source: bool) -> Vec<Node> {
    let Blocks { width, norm, attention, mlp, residual_dropout, .. } = blocks;
    nodes(|mut x| {
        for name in ["attention", "cross_attention"].into_iter().take(1 + usize::from(has_source)) {
            let normed = x.norm(&format!("{name}_norm"), *norm);
            let mut heads = Heads::from(attention);
            heads.relative_bias = relative_bias && name == "attention";
            let other = if name == "attention" { normed } else { x.read("source") };
            let queries = normed.queries(name, attention);
            let mixed = queries.attention(
                name,
                other.keys(name, attention),
                other.values(name, attention),
                heads,
            );
            let output = Linear::residual(*width).with_bias(attention.output_bias);
            x = x + mixed
                .linear(&format!("{name}.output"), output)
                .dropout(&format!("{name}.dropout"), *residual_dropout);
        }
        x + x
            .norm("mlp_norm", *norm)
            .mlp("mlp", mlp, *width)
            .dropout("mlp.dropout", *residual_dropout)
    })
}

fn assert_trains_alike(line: &str, rewrite: impl FnOnce(&mut Plan)) {
    let scratch = Scratch::new();
    let mut plan = scratch
        .prepare(&format!(
            "{line} --set train.steps=3 --set train.global_batch=4 --set eval.answers=2"
        ))
        .plan;
    rewrite(&mut plan);
    scratch.write("graph.json", plan.to_text());
    let [short, graph] = ["plan", "graph"].map(|name| {
        scratch.ok(&format!("run {name}.json --out {name}"));
        (
            scratch.metric(name, "loss"),
            scratch.read(&format!("{name}/checkpoints/step-3/model.safetensors")),
        )
    });
    assert!(short == graph, "{:?} and {:?}", short.0, graph.0);
}

#[test]
fn an_encoder_and_its_decoder_train_alike_as_graphs() {
    assert_trains_alike("translate --set style=t5 --set dropout=0.1", |plan| {
        let encoder = &mut plan.model.encoder.as_mut().unwrap().blocks;
        for (blocks, has_source) in [(encoder, false), (&mut plan.model.decoder.blocks, true)] {
            let mut graph = Graph::repeating(standard_layer(blocks, true, has_source));
            graph.after = nodes(|x| x.norm("final_norm", blocks.norm));
            *blocks = Blocks::of_graph(blocks.layers, blocks.width, graph);
        }
    });
}

#[test]
fn a_tower_and_its_connector_train_alike_as_graphs() {
    assert_trains_alike("molmo", |plan| {
        let (vision, width) =
            (plan.model.vision.as_mut().unwrap(), plan.model.decoder.blocks.width);
        let Connector { pooling, gated_ffn, .. } = plan.model.connector.take().unwrap();
        let (pooling, ffn) = (pooling.unwrap(), gated_ffn.unwrap());
        let connector = plan.model.connector.insert(Connector::default());
        (connector.merge, connector.adds) = (2, true);
        connector.graph = Some(nodes(|x| {
            let x = x.join(1, &[x.read("hidden_states.1")]).mark_padding("padding");
            let queries = x.mean().queries("pooling", &pooling);
            let pooled = queries.attention(
                "pooling",
                x.keys("pooling", &pooling),
                x.values("pooling", &pooling),
                &pooling,
            );
            let pooled =
                pooled.linear("pooling.output", Linear::new(vision.blocks.width).with_bias(true));
            (pooled.linear("gate", ffn).activation(Activation::Silu) * pooled.linear("input", ffn))
                .linear("output", width)
        }));
        let graph = Graph::repeating(standard_layer(&vision.blocks, false, false));
        vision.blocks = Blocks::of_graph(vision.blocks.layers, vision.blocks.width, graph);
        vision.without_final_norm = false;
        vision.features.earlier_outputs.clear();
    });
}

#[test]
fn a_released_recipe_takes_the_families_that_it_knew_and_is_never_given_a_graph() {
    let scratch = with_release();
    let by_released = |family: &str| arguments(family, family).replacen("gpt ", "recipe.wasm ", 1);
    for family in ["gpt2", "llama", "mistral", "qwen2"] {
        let [old, new] = [by_released(family), arguments(family, family)]
            .map(|line| scratch.prepare(&line).plan.model);
        assert_eq!(old, new, "{family}");
    }
    let refusal = ["error[unsupported-format]", "`model.decoder.blocks.graph`", "rebuild it"];
    for family in ["qwen3", "gemma3"] {
        scratch.fails(&format!("build {}", by_released(family)), &refusal);
    }
    scratch.copy_folder("fixtures/families/llama", "squared");
    scratch.edit("squared/config.json", |config| config["hidden_act"] = "relu2".into());
    scratch.fails(
        "build recipe.wasm --input model=squared",
        &["`model.decoder.blocks.mlp.activation`"],
    );

    // Nor is a released plugin asked to export one.
    let model = scratch.prepare(&arguments("qwen3", "qwen3")).plan.model;
    let request = json!({ "options": { "export": model } });
    let asking = guest::recipe(
        &guest::manifest(),
        &["bytes", &request.to_string()],
        "(call $describe #0 #1 (i32.const 0))",
    );
    scratch.write("asking.wasm", asking);
    scratch.fails("build asking.wasm --plugin bytes=plugin.wasm", &refusal);
}
