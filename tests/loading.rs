//! A model loads as transformers loads it: every key of its config, and each way to store its tensors.

use std::collections::HashMap;

use candle_core::{Device, Tensor};
use serde_json::{Value, json};

use crate::support::{Scratch, assert_close};

type Tensors = HashMap<String, Tensor>;

/// A copy of a fixture in `model`, with other keys and tensors.
fn altered(family: &str, keys: &Value, change: impl FnOnce(&mut Tensors)) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_folder(&format!("fixtures/families/{family}"), "model");
    scratch.edit("model/config.json", |config| {
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone())
    });
    let path = scratch.path("model/model.safetensors");
    let mut tensors = candle_core::safetensors::load_buffer(
        &scratch.read("model/model.safetensors"),
        &Device::Cpu,
    )
    .unwrap();
    change(&mut tensors);
    candle_core::safetensors::save(&tensors, path).unwrap();
    scratch
}

fn recipe(family: &str) -> &'static str {
    match family {
        "t5" | "t5-gated" => "translate --set seq_len=32 --set eval.answers=0",
        "llava-clip" | "idefics3" => "llava --set eval.answers=0",
        "molmo" => "molmo",
        _ => "gpt --set seq_len=16",
    }
}

/// The losses of two steps, the second of which shows whether the head is tied.
fn losses(family: &str, keys: Value, change: impl FnOnce(&mut Tensors)) -> Vec<f64> {
    let scratch = altered(family, &keys, change);
    scratch.write("pairs.txt", "the sea at dawn\nthe other one\n");
    let data = if family.starts_with("t5") {
        "--input source=pairs.txt --input target=pairs.txt"
    } else {
        ""
    };
    scratch.ok(&format!(
        "run {} {data} --input model=model --set data.split=100 --set train.steps=2 --set optimizer.lr=0.01 --out run",
        recipe(family)
    ));
    scratch.metric("run", "loss")
}

fn rename(tensors: &mut Tensors, old: &str, new: &str) {
    let tensor = tensors.remove(old).unwrap();
    tensors.insert(new.into(), tensor);
}

#[test]
fn a_key_that_is_neither_read_nor_inert_is_refused_at_any_depth() {
    for (family, key, value) in [
        ("gpt2", "/is_causal", json!(false)),
        ("qwen2", "/is_causal", json!(false)),
        ("qwen2", "/logit_softcapping", json!(30)),
        ("qwen2", "/rope_parameters/mrope_section", json!([1, 1])),
        ("llava-clip", "/text_config/sliding_window", json!(3)),
        ("gpt2", "/pruned_heads", json!({ "0": [1] })),
        ("t5", "/per_layer_config", json!({ "0": {} })),
        ("llava-clip", "/text_config/attention_chunk_size", json!(4)),
        ("idefics3", "/vision_config/is_causal", json!(true)),
        ("molmo", "/vision_backbone/image_dropout_rate", json!(0.5)),
    ] {
        let scratch =
            altered(family, &json!({ "unsloth_version": "1", "new_option": null }), |_| {});
        scratch.ok("explain model");
        let (section, name) = key.rsplit_once('/').unwrap();
        scratch
            .edit("model/config.json", |config| config.pointer_mut(section).unwrap()[name] = value);
        scratch.fails("explain model", &["error[unsupported-model]", &key[1..].replace('/', ".")]);
    }
    let scratch = altered("llava-clip", &json!({}), |_| {});
    scratch.edit("model/processor_config.json", |file| {
        file["image_processor"]["use_square_size"] = true.into()
    });
    scratch.fails("build llava --input model=model", &["use_square_size"]);
}

#[test]
fn aliases_and_overrides_win_as_in_transformers() {
    for (family, plain, aliased) in [
        ("gpt2", json!({ "n_head": 1 }), json!({ "num_attention_heads": 1 })),
        (
            "t5-gated",
            json!({ "feed_forward_proj": "gated-relu", "dense_act_fn": null }),
            json!({ "dense_act_fn": "relu" }),
        ),
        (
            "t5-gated",
            json!({ "feed_forward_proj": "gated-silu", "dense_act_fn": null }),
            json!({ "feed_forward_proj": "silu", "dense_act_fn": null, "is_gated_act": true }),
        ),
    ] {
        let expected = losses(family, plain, |_| {});
        assert_eq!(losses(family, aliased, |_| {}), expected);
        assert_ne!(losses(family, json!({}), |_| {}), expected);
    }
}

#[test]
fn a_head_is_tied_unless_the_files_hold_another() {
    let (table, head) = ("transformer.wte.weight", "lm_head.weight");
    let with_head = |last_row: f64| {
        move |tensors: &mut Tensors| {
            let rows = tensors[table].dim(0).unwrap() - 1;
            let last = (tensors[table].narrow(0, rows, 1).unwrap() * last_row).unwrap();
            tensors.insert(
                head.into(),
                Tensor::cat(&[tensors[table].narrow(0, 0, rows).unwrap(), last], 0).unwrap(),
            );
        }
    };
    let (tied, untied) =
        (losses("gpt2", json!({}), |_| {}), json!({ "tie_word_embeddings": false }));
    assert_eq!(losses("gpt2", json!({}), with_head(1.0)), tied);
    assert_eq!(losses("gpt2", json!({}), |tensors| rename(tensors, table, head)), tied);
    assert_ne!(losses("gpt2", untied.clone(), with_head(1.0)), tied);
    assert_eq!(losses("gpt2", json!({}), with_head(9.0)), losses("gpt2", untied, with_head(9.0)));
}

#[test]
fn t5s_table_may_have_any_of_its_names() {
    let usual = losses("t5", json!({}), |_| {});
    for name in ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"] {
        assert_eq!(
            losses("t5", json!({}), |tensors| rename(tensors, "shared.weight", name)),
            usual
        );
    }
    // transformers 5 saves a fresh model of the later form so.
    let unscaled = json!({ "scale_decoder_outputs": false });
    let with_copy = |tensors: &mut Tensors| {
        _ = tensors.insert("lm_head.weight".into(), tensors["shared.weight"].clone())
    };
    assert_close(
        &losses("t5", unscaled.clone(), |_| {})[..1],
        &losses("t5", unscaled, with_copy)[..1],
        1e-6,
    );

    let scratch = altered("t5", &json!({}), |tensors| {
        tensors
            .insert("encoder.embed_tokens.weight".into(), tensors["shared.weight"].neg().unwrap());
    });
    scratch.fails("build translate --input model=model", &["are one parameter, and differ"]);
}

#[test]
fn stacked_experts_load_as_separate_ones_do() {
    let stack = |tensors: &mut Tensors| {
        let routers = Vec::from_iter(
            tensors.keys().filter(|name| name.ends_with("moe.gate.weight")).cloned(),
        );
        for router in routers {
            let (old, count) =
                (router.replace("gate.weight", ""), tensors[&router].dim(0).unwrap());
            let new = old.replace("block_sparse_moe", "mlp");
            rename(tensors, &router, &format!("{new}gate.weight"));
            for (name, parts) in [("gate_up_proj", &["w1", "w3"][..]), ("down_proj", &["w2"])] {
                let joined = |expert| {
                    let parts = parts.iter().map(|part| {
                        tensors.remove(&format!("{old}experts.{expert}.{part}.weight")).unwrap()
                    });
                    Tensor::cat(&Vec::from_iter(parts), 0).unwrap()
                };
                let stacked = Tensor::stack(&Vec::from_iter((0..count).map(joined)), 0).unwrap();
                tensors.insert(format!("{new}experts.{name}"), stacked);
            }
        }
    };
    assert_eq!(losses("mixtral", json!({}), stack), losses("mixtral", json!({}), |_| {}));
}

#[test]
fn a_tokenizers_config_decides_whether_a_text_starts_with_a_space() {
    for (family, class) in [("gpt2", "GPT2Tokenizer"), ("llama", "LlamaTokenizerFast")] {
        let scratch = Scratch::new();
        scratch.copy_folder(&format!("fixtures/families/{family}"), "model");
        let ids = |adds_space: bool, text: &str| {
            scratch.edit("model/tokenizer_config.json", |config| {
                (config["tokenizer_class"], config["add_prefix_space"]) =
                    (class.into(), adds_space.into());
            });
            scratch.prepare("gpt --input tokenizer=model").dataset.codec().encode(text).unwrap()
        };
        assert_eq!(ids(true, "the sea"), ids(false, " the sea"));
        assert_ne!(ids(true, "the sea"), ids(false, "the sea"));
    }
}
