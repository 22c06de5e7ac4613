//! Reading, writing and validating plans.

use proptest::prelude::*;
use proptest::strategy::Union;
use proptest::test_runner::RngSeed;
use recipec_plan::{Plan, Problems, identity, json, json_schema, overrides};
use serde_json::{Value, json};

fn minimal() -> Value {
    json!({
        "format": 1,
        "recipe": { "name": "test", "digest": "sha256:0" },
        "inputs": { "data": [{ "kind": "file", "path": "a.txt", "name": "a.txt", "digest": "sha256:1" }] },
        "model": { "decoder": {
            "vocab_size": 256,
            "positions": { "kind": "learned", "max_len": 16 },
            "blocks": {
                "layers": 2, "width": 8, "norm": { "kind": "rms", "eps": 1e-5 },
                "attention": { "heads": 4, "kv_heads": 2, "head_dim": 2 },
                "mlp": { "kind": "gated", "ffn": 16, "activation": "silu" },
            },
        } },
        "data": { "reader": { "kind": "text", "tokenizer": "t" }, "train": "data", "seq_len": 16 },
        "train": { "steps": 100 },
        "tokenizers": { "t": { "vocab_size": 256, "codec": { "kind": "bytes" } } },
    })
}

fn read(mut document: Value, settings: &[&str]) -> (Option<Plan>, Problems) {
    let mut problems = Problems::default();
    let settings: Vec<_> = settings.iter().map(|setting| setting.parse().unwrap()).collect();
    overrides::apply(&settings, &mut document, &mut problems);
    (recipec_plan::from_json(document, &mut problems), problems)
}

fn valid(settings: &[&str]) -> Plan {
    let (plan, problems) = read(minimal(), settings);
    assert!(!problems.has_errors(), "{problems}");
    plan.unwrap()
}

/// "code at" for each problem. Every problem must have a place and a hint.
fn faults(document: Value, settings: &[&str]) -> Vec<String> {
    let (_, problems) = read(document, settings);
    assert!(problems.iter().all(|problem| problem.hint.is_some()), "{problems}");
    problems
        .into_iter()
        .map(|problem| format!("{} {}", problem.code, problem.at.unwrap()))
        .collect()
}

/// Any value that fits a schema, so that a new field is covered without a change here.
fn arbitrary(schema: &Value) -> BoxedStrategy<Value> {
    let listed = |key: &str| schema[key].as_array().cloned();
    if let Some(branches) = listed("oneOf").or(listed("anyOf")) {
        return Union::new(branches.iter().map(arbitrary)).boxed();
    }
    if let Some(choices) = schema.get("const").map(|only| vec![only.clone()]).or(listed("enum")) {
        return prop::sample::select(choices).boxed();
    }
    let types = listed("type").unwrap_or(vec![schema["type"].clone()]);
    Union::new(types.iter().map(|name| of_type(schema, name.as_str().unwrap_or("string")))).boxed()
}

fn of_type(schema: &Value, name: &str) -> BoxedStrategy<Value> {
    const TEXT: &str = "[aé\"\\\\\n\0😀\u{2028} ]{0,5}";
    match (name, schema["properties"].as_object()) {
        ("null", _) => Just(Value::Null).boxed(),
        ("boolean", _) => any::<bool>().prop_map(Value::from).boxed(),
        ("integer", _) => {
            let widest = if schema["format"] == "uint64" { u64::MAX } else { 1000 };
            let Some(least) = schema["minimum"].as_u64() else {
                return any::<i64>().prop_map(Value::from).boxed();
            };
            // Layers and experts multiply.
            let capped = |most: u64| if most <= 4096 { most.min(least + 20) } else { most };
            (least..=schema["maximum"].as_u64().map_or(widest, capped))
                .prop_map(Value::from)
                .boxed()
        }
        ("number", _) => {
            let least = schema["minimum"].as_f64().unwrap_or(0.0);
            (0.01..1.0_f64, -12..=0_i32)
                .prop_map(move |(digits, power)| (least + digits * 10_f64.powi(power)).into())
                .boxed()
        }
        ("array", _) if schema["uniqueItems"] == true => {
            prop::collection::btree_set(TEXT, 0..=2).prop_map(Value::from_iter).boxed()
        }
        ("array", _) => {
            let count =
                schema["minItems"].as_u64().map_or(0..=2, |least| least as usize..=least as usize);
            prop::collection::vec(arbitrary(&schema["items"]), count).prop_map(Value::from).boxed()
        }
        ("object", Some(fields)) => {
            let entries = Vec::from_iter(
                fields.iter().map(|(key, field)| (Just(key.clone()), arbitrary(field))),
            );
            entries.prop_map(in_one_form).boxed()
        }
        ("object", None) if schema["additionalProperties"] == false => Just(json!({})).boxed(),
        ("object", None) => {
            prop::collection::vec((TEXT, arbitrary(&schema["additionalProperties"])), 2)
                .prop_map(Value::from_iter)
                .boxed()
        }
        _ => TEXT.prop_map(Value::from).boxed(),
    }
}

/// As a plan is written: layers are a graph or a short form, and newer fields appear only if set.
fn in_one_form(mut entries: Vec<(String, Value)>) -> Value {
    let has = |name: &str| entries.iter().any(|(key, value)| key == name && !value.is_null());
    let (is_graph, is_rule) = (has("layers") && has("graph"), has("transposed"));
    let is_routing = has("renormalize");
    entries.retain(|(key, value)| match &**key {
        "norm" | "attention" | "mlp" => !is_graph,
        "graph" | "factors" | "limit" | "softcap" | "logit_softcap" | "quantization" => {
            !value.is_null()
        }
        "groups" | "scale" if is_routing => !value.is_null(),
        "scoring" => value != "softmax",
        "frames" | "bidirectional" | "lookup_id" | "marker" => !value.is_null(),
        "objective" | "quantize" | "momentum" | "rejected" | "label" | "adapter" | "dtype"
        | "teacher_dtype" | "max_records" => !value.is_null(),
        "patch_positions" => value["kind"] != "learned",
        "line_break" | "selection" => value != "",
        "line_end" | "enters_first" => value == true,
        "overridden" | "carried" | "stacks" | "axes" | "rope_axes" | "deepstack" => {
            *value != json!([])
        }
        "carried_parameters" => value != 0,
        "interleaved" => !(is_rule && value.is_null()),
        "publish" | "without_adapter" | "sinks" | "choice_bias" | "learned_scales" | "carries" => {
            value == true
        }
        _ => value != "adamw",
    });
    Value::from_iter(entries)
}

#[test]
fn any_plan_survives_a_round_trip() {
    let config = ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(0),
        max_shrink_iters: 100,
        failure_persistence: None,
        ..Default::default()
    };
    proptest!(config, |(mut document in arbitrary(json_schema()))| {
        document["format"] = 1.into();
        let (plan, problems) = read(document.clone(), &[]);
        let text = plan.unwrap_or_else(|| panic!("{problems}")).to_text();
        let reparsed = json::parse(&text, "plan", &mut Problems::default()).unwrap();
        prop_assert_eq!(&reparsed, &document);
        prop_assert_eq!(read(reparsed, &[]).0.unwrap().to_text(), text);
    });
}

#[test]
fn a_wrong_value_anywhere_is_reported_without_a_panic() {
    fn pointers(value: &Value, pointer: String, found: &mut Vec<String>) {
        match value {
            Value::Object(map) => {
                map.iter().for_each(|(key, v)| pointers(v, format!("{pointer}/{key}"), found))
            }
            Value::Array(list) => {
                (0..).zip(list).for_each(|(i, v)| pointers(v, format!("{pointer}/{i}"), found))
            }
            _ => {}
        }
        found.push(pointer);
    }
    let (document, mut all) = (valid(&[]).to_json(), Vec::new());
    pointers(&document, String::new(), &mut all);
    for pointer in all {
        for wrong in [
            json!(0),
            json!(-1),
            json!(u64::MAX),
            json!(1e300),
            json!(""),
            json!(null),
            json!([[]]),
        ] {
            let mut document = document.clone();
            *document.pointer_mut(&pointer).unwrap() = wrong.clone();
            let (plan, problems) = read(document, &[]);
            assert!(plan.is_some() || problems.has_errors(), "{pointer} = {wrong}");
            assert!(wrong != -1 || problems.has_errors(), "{pointer} took -1");
        }
    }
}

#[test]
fn every_problem_is_reported_in_one_pass() {
    let mut document = minimal();
    document["model"]["decoder"]["blocks"]["attention"]["kv_heads"] = 3.into();
    document["model"]["decoder"]["vocab_size"] = 200.into();
    document["train"]["sead"] = 1.into();
    let settings = [
        "optimizer.lr=fast",
        "optimizer.schedule.warmup_steps=200",
        "data.seq_len=17",
        "data.split=90/10",
        "parallel.devices=3",
        r#"optimizer.groups=[{"parameters":"decoder.embeding"}]"#,
    ];
    assert_eq!(
        faults(document, &settings),
        [
            "unknown-key train.sead",
            "wrong-type optimizer.lr",
            "not-divisible model.decoder.blocks.attention.kv_heads",
            "sequence-too-long data.seq_len",
            "token-out-of-range model.decoder.vocab_size",
            "invalid-value data.split",
            "not-divisible train.global_batch",
            "warmup-too-long optimizer.schedule",
            "unknown-reference optimizer.groups[0].parameters",
        ]
    );
}

#[test]
fn one_mistake_gives_one_problem() {
    for (setting, expected) in [
        ("train.steps=0", "invalid-value train.steps"),
        ("train.steps=1.5", "wrong-type train.steps"),
        ("train.steps=null", "missing-key train"),
        ("optimizer.lr=nan", "invalid-value optimizer.lr"),
        ("optimizer.betas=[0.9]", "invalid-value optimizer.betas"),
        ("optimizer.betas=[0.9,1]", "invalid-value optimizer.betas[1]"),
        ("optimizer.betas=[0.9,", "invalid-json optimizer.betas"),
        ("optimizer.schedule.kind=cosin", "invalid-value optimizer.schedule.kind"),
        ("optimizer.schedule.min_lr=1", "conflict optimizer.schedule.min_lr"),
        ("train.lr=1", "unknown-key train.lr"),
        ("model.decoder.vocab_size=1", "unknown-key model.decoder.vocab_size"),
        ("parallel.memory=lots", "invalid-value parallel.memory"),
        ("optimizer.lr=1e30", "invalid-value optimizer.lr"),
        ("optimizer.lr=inf", "invalid-value optimizer.lr"),
        ("optimizer.weight_decay=1e9", "invalid-value optimizer.weight_decay"),
        ("data.validation=held", "unknown-reference data.validation"),
    ] {
        assert_eq!(faults(minimal(), &[setting]), [expected], "{setting}");
    }
}

#[test]
fn a_value_is_read_as_its_fields_type() {
    let plan =
        valid(&["data.split=100", "train.steps=1e3", "optimizer.lr=.5", "optimizer.clip=null"]);
    assert_eq!((&*plan.data.split, plan.train.steps), ("100", Some(1000)));
    assert_eq!((plan.optimizer.lr, plan.optimizer.clip), (0.5, None));
    let train = valid(&["train.epochs=2", "train.recompute=True"]).train;
    assert_eq!((train.steps, train.epochs, train.recompute), (None, Some(2.0), true));
}

#[test]
fn duplicate_keys_and_newer_formats_are_refused() {
    let mut problems = Problems::default();
    json::parse(r#"{"a": [{"b": 1, "b": 2}]}"#, "plan", &mut problems);
    assert!(problems.to_string().starts_with("error[duplicate-key]: `a[0].b`"));
    let (_, problems) = read(json!({ "format": 2, "anything": 1 }), &[]);
    assert!(problems.to_string().ends_with("hint: upgrade recipec\n"));
}

#[test]
fn identity_ignores_how_and_where_a_run_executes() {
    let mut moved = valid(&["train.steps=5", "train.micro_batch=1", "eval.every=3"]);
    *moved.inputs.get_mut("data").unwrap()[0].path_mut().unwrap() = "elsewhere.txt".into();
    moved.recipe.digest = "sha256:2".into();
    assert_eq!(identity::differences(&valid(&[]), &moved), [""; 0]);
    assert_eq!(
        identity::differences(&valid(&[]), &valid(&["train.seed=1"])),
        ["train.seed: 1234 → 1"]
    );
}

#[test]
fn groups_choose_rates_and_decay() {
    let groups = r#"optimizer.groups=[
        {"parameters": "decoder.blocks.1", "lr_scale": 2},
        {"parameters": "*.final_norm", "weight_decay": 0.5},
        {"parameters": "decoder.*.mlp.*.weight", "lr_scale": 3, "weight_decay": 0}]"#;
    let plan = valid(&[groups]);
    let specs = recipec_plan::lower(&plan.model).parameters;
    for (name, expected) in [
        ("embedding", (1.0, 0.1)),
        ("blocks.0.mlp_norm", (1.0, 0.0)),
        ("blocks.0.mlp.up", (3.0, 0.0)),
        ("blocks.1.mlp.up", (2.0, 0.1)),
        ("blocks.1.mlp_norm", (2.0, 0.0)),
        ("final_norm", (1.0, 0.5)),
    ] {
        let spec = specs.iter().find(|spec| spec.name == format!("decoder.{name}.weight")).unwrap();
        assert_eq!(spec.lr_scale_and_decay(&plan.optimizer), expected, "{name}");
    }
}
