//! Each model family, from its Hugging Face folder, against transformers.
//! `scripts/fixtures/families.py` makes the fixtures.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use recipec_data::{HeldOut, Prepared, Sample};
use recipec_model::{KvCache, Network, Resident};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::StoredWeights;
use recipec_plan::tensor_map::expand;
use recipec_train::Trainer;
use serde_json::json;

use crate::parity::{TOLERANCE, assert_tensors_match, backward, cpu_backends};
use crate::support::{Scratch, assert_close};

/// Between them, they have every operation of the newer families.
pub const NEWER: [&str; 14] = [
    "vision-llava_next",
    "vision-qwen2_5_vl",
    "vision-qwen3_vl",
    "vision-gemma3",
    "vision-gemma4",
    "vision-mistral3",
    "phi3",
    "ministral3",
    "gemma2",
    "gemma4_text",
    "gpt_oss",
    "deepseek_v3",
    "qwen3_5_text",
    "nemotron_h",
];
const FAMILIES: [&str; 13] = [
    "gpt2",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "gemma3",
    "t5",
    "t5-gated",
    "llava-clip",
    "llava-siglip",
    "idefics3",
    "molmo",
];
pub const CONVERSATIONS: &str = "--input data=fixtures/families/conversations.jsonl \
    --input validation=fixtures/families/conversations.jsonl --input images=fixtures/families/images \
    --set train.global_batch=3 --set train.micro_batch=2 --set data.allow_overlap=true";

pub fn arguments(family: &str, expected: &str) -> String {
    let model = format!("--input model=fixtures/families/{family}");
    let corpus = format!("fixtures/families/{expected}/expected/corpus");
    let own = format!("fixtures/families/{expected}/expected");
    match family {
        _ if ["llava-", "idefics3", "vision-"].iter().any(|start| family.starts_with(start)) => {
            format!("llava {model} {CONVERSATIONS} --set freeze=[]")
        }
        "molmo" => format!(
            "molmo.wasm {model} {}",
            CONVERSATIONS.replace("fixtures/families/conv", &format!("{own}/conv"))
        ),
        "t5" | "t5-gated" => {
            let sides = ["", "validation_"].map(|part| {
                format!("--input {part}source={own}/pairs.src --input {part}target={own}/pairs.tgt")
            });
            format!(
                "translate {model} {} --set train.global_batch=3 --set data.allow_overlap=true",
                sides.join(" ")
            )
        }
        _ => format!(
            "{} {model} --input data={corpus} --input validation={corpus} --set data.allow_overlap=true --set seq_len=20 --set train.global_batch=3",
            if family == "mixtral" { "mixtral.wasm" } else { "gpt" }
        ),
    }
}

pub fn samples(prepared: &Prepared) -> Vec<Sample> {
    prepared.dataset.held_out(HeldOut::Validation, None).map(Result::unwrap).collect()
}

pub fn tensors(scratch: &Scratch, name: &str) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(scratch.path(name), &Device::Cpu).unwrap()
}

/// Laid out as the weights are stored.
fn stored_gradients(stored: &StoredWeights, trainer: &Trainer) -> HashMap<String, Tensor> {
    let specs = Vec::from_iter(trainer.weights().iter().map(|(spec, _)| spec.clone()));
    let gradient = |spec: &ParameterSpec| match trainer.weights().find(&spec.name).unwrap().grad {
        Some(grad) => Ok(grad.flatten_all().unwrap().to_vec1().unwrap()),
        None => Ok(vec![0.0; spec.elements() as usize]),
    };
    let laid_out = expand(&stored.tensors, &specs).into_iter().map(|mapping| {
        let numbers = recipec_weights::lay_out(&mapping, gradient).unwrap();
        let tensor = Tensor::from_vec(numbers, mapping.shape(|spec| spec.shape[0]), &Device::Cpu);
        (mapping.name, tensor.unwrap())
    });
    laid_out.collect()
}

#[test]
fn losses_and_all_gradients_match_transformers() {
    let scratch = Scratch::new();
    for family in FAMILIES.into_iter().chain(NEWER).chain(["qwen2-bin"]) {
        let expected = family.trim_end_matches("-bin");
        let mut prepared = scratch.prepare(&arguments(family, expected));
        let folder = format!("fixtures/families/{expected}/expected");
        let loss = scratch.json(&format!("{folder}/values.json"))["loss"].as_f64().unwrap();
        let stored = prepared.plan.model.pretrained[0].stored.clone().unwrap();
        let theirs = tensors(&scratch, &format!("{folder}/gradients.safetensors")).into_iter();
        // SigLIP's pooling head takes no part in LLaVA.
        let theirs = theirs.filter(|(name, _)| !name.contains(".head."));
        let theirs = theirs
            .map(|(name, tensor)| (recipec_plan::tensor_map::renamed(&stored, &name), tensor))
            .collect();

        let [tuned, portable] = cpu_backends();
        for ((kernels, backend), recompute) in
            [(tuned.clone(), false), (tuned, true), (portable, false)]
        {
            prepared.plan.train.recompute = recompute;
            let trainer = scratch
                .with_environment(|environment| Trainer::fresh(&prepared, backend, environment))
                .unwrap();
            assert_close(&[backward(&trainer, &samples(&prepared), 1).loss], &[loss], TOLERANCE);
            assert_tensors_match(
                &stored_gradients(&stored, &trainer),
                &theirs,
                &format!("{family}, {kernels}"),
            );
        }
    }
}

#[test]
fn ids_labels_and_pixels_match_the_processors() {
    let scratch = Scratch::new();
    for (family, setting, folder) in [
        ("llava-clip", "", ""),
        ("llava-siglip", "", ""),
        ("molmo", "", ""),
        ("idefics3", "", ""),
        ("idefics3", "--set tiling=false", "/untiled"),
    ] {
        let ours = samples(&scratch.prepare(&format!("{} {setting}", arguments(family, family))));
        let folder = format!("fixtures/families/{family}/expected{folder}");
        let (values, pixels) = (
            scratch.json(&format!("{folder}/values.json")),
            tensors(&scratch, &format!("{folder}/pixels.safetensors")),
        );
        assert_eq!(ours.len(), 3);
        for (index, sample) in ours.iter().enumerate() {
            let [ids, supervised] =
                ["ids", "supervised"].map(|key| values["samples"][index][key].as_array().unwrap());
            // A sample ends with its last label.
            let ids = &ids[..=supervised.iter().rposition(|is| is == 1).unwrap()];
            let labels: Vec<_> = ids
                .iter()
                .zip(supervised)
                .skip(1)
                .map(|(id, is)| (is == 1).then_some(id))
                .collect();
            assert_eq!(json!(sample.tokens), json!(ids[..ids.len() - 1]), "{folder}, {index}");
            assert_eq!(json!(sample.labels), json!(labels), "{folder}, {index}");
            let expected = pixels
                .get(&format!("sample.{index}"))
                .map(|tiles| tiles.flatten_from(1).unwrap().to_vec2::<f32>().unwrap());
            let ours = Vec::from_iter(sample.tiles.iter().flat_map(|tile| tile.numbers.clone()));
            let theirs = expected.unwrap_or_default().concat();
            // Molmo resizes in floating point, where the order of a sum shows.
            let allowed = if family == "molmo" { 1e-4 } else { 0.0 };
            let is_alike = ours.len() == theirs.len()
                && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= allowed);
            assert!(is_alike, "{folder}, {index}: the pixels differ");
            let masks =
                pixels.get(&format!("mask.{index}")).map(|masks| masks.to_vec2::<f32>().unwrap());
            let filled =
                sample.tiles.iter().map(|tile| tile.filled.clone()).filter(|it| !it.is_empty());
            assert_eq!(Vec::from_iter(filled), masks.unwrap_or_default(), "{folder}, {index}");
        }
    }
}

#[test]
fn a_tower_loads_the_same_alone_or_from_a_larger_model() {
    let scratch = Scratch::new();
    for tower in ["clip", "siglip"] {
        let [alone, inside] = [tower.to_owned(), format!("llava-{tower}")].map(|folder| {
            let parts = format!("--input vision=fixtures/families/{folder} --input language=fixtures/families/idefics3");
            let prepared = scratch.prepare(&format!("llava {parts} {CONVERSATIONS} --set template=model"));
            let trainer = scratch.with_environment(|environment| Trainer::fresh(&prepared, cpu_backends()[0].1.clone(), environment));
            backward(&trainer.unwrap(), &samples(&prepared), 1)
        });
        assert_eq!(alone, inside, "{tower}");
    }
}

/// `scripts/checks/exports.py` has transformers itself load them.
#[test]
fn an_export_holds_the_same_model() {
    let scratch = Scratch::new();
    for family in FAMILIES.into_iter().chain(NEWER) {
        let training =
            format!("{} --set train.steps=2 --set optimizer.lr=0.01", arguments(family, family));
        scratch.ok(&format!("run {training} --out {family}"));
        scratch.ok(&format!("export {family} --dtype f32 -o {family}-out"));
        scratch.fails(&format!("export {family} -o {family}-out"), &["error[output-in-use]"]);
        assert!(
            tensors(&scratch, &format!("{family}-out/model.safetensors"))
                .values()
                .all(|t| t.dtype() == DType::F32)
        );
        let model_type =
            |folder: &str| scratch.json(&format!("{folder}/config.json"))["model_type"].clone();
        assert_eq!(
            model_type(&format!("{family}-out")),
            model_type(&format!("fixtures/families/{family}"))
        );

        let [source, exported] = [format!("fixtures/families/{family}"), format!("{family}-out")]
            .map(|folder| scratch.json(&format!("{folder}/config.json")));
        for (key, value) in source.as_object().unwrap() {
            let may_change = key.starts_with('_')
                || ["_config", "_token_id", "dtype", "time_step_limit"]
                    .iter()
                    .any(|end| key.ends_with(end));
            assert!(may_change || exported[key] == *value, "{family}: {key}");
        }

        let again = training
            .replace(&format!("model=fixtures/families/{family}"), &format!("model={family}-out"));
        scratch.ok(&format!("run {again} --out {family}-again --stop-after 1"));
        let [loss, balance] = ["loss", "balance_loss"]
            .map(|field| scratch.metric(&format!("{family}-again"), field).iter().sum::<f64>());
        let weight = if family == "mixtral" { 0.02 } else { 0.0 };
        assert_close(&[loss - weight * balance], &scratch.metric(family, "val_loss"), 1e-6);
    }
}

#[test]
fn weights_and_options_that_do_not_fit_are_refused_by_name() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/qwen2", "model");
    let config = scratch.json("model/config.json");
    for (key, value, expected) in [
        ("num_hidden_layers", json!(3), ["missing (12)", "model.layers.2.mlp.up_proj.weight"]),
        ("num_hidden_layers", json!(1), ["not in the description (12)", "model.layers.1."]),
        ("intermediate_size", json!(5), ["of another shape (6)", "error[weight-mismatch]"]),
        (
            "rope_scaling",
            json!({ "type": "dynamic" }),
            ["error[unsupported-model]", "rope_scaling.type"],
        ),
        ("hidden_act", json!("mish"), ["error[unsupported-model]", "`hidden_act` = \"mish\""]),
        ("quantization_config", json!({}), ["error[unsupported-model]", "quantization_config"]),
        (
            "model_type",
            json!("qwen4"),
            ["error[unsupported-model]", "the nearest families are qwen"],
        ),
        ("model_type", json!("bert"), ["error[unsupported-model]", "the families are"]),
    ] {
        let mut edited = config.clone();
        edited[key] = value;
        scratch.write("model/config.json", edited.to_string());
        scratch.fails("build gpt --input model=model", &expected);
    }
    for word in ["NaN", "-Infinity"] {
        let mut edited = config.clone();
        edited["rms_norm_eps"] = "word".into();
        scratch.write("model/config.json", edited.to_string().replace("\"word\"", word));
        scratch.fails("build gpt --input model=model", &["`rms_norm_eps`", word, "a number"]);
    }
    scratch.write("model/config.json", config.to_string());
    scratch
        .fails("build gpt --input model=model --set layers=3", &["error[no-effect]", "`layers`"]);
    scratch.fails("build gpt --input model=model --set freeze=decoder", &["error[zero-rate]"]);
    scratch.write("model/model.safetensors", &scratch.read("model/model.safetensors")[..9000]);
    scratch.fails("build gpt --input model=model", &["it has 9000 bytes"]);
}

#[test]
fn an_unknown_family_is_told_of_before_any_other_fault() {
    let scratch = Scratch::new();
    let config = json!({ "model_type": "glm_moe_dsa", "quantization_config": { "quant_method": "awq" }, "index_topk": 8 });
    scratch.write("model/config.json", config.to_string());
    for command in
        ["build gpt --input model=model", "build finetune --input model=model", "explain model"]
    {
        let said = scratch.fails(
            command,
            &["`model_type` = \"glm_moe_dsa\"", "the nearest families are glm4_moe"],
        );
        assert_eq!(said.matches("error[").count(), 1, "{said}");
    }
}

#[test]
fn the_balancing_loss_applies_where_the_config_or_the_user_asks_for_it() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/gpt_oss", "model");
    let balance = |settings: &str| {
        let model = scratch.prepare(&format!("finetune --input model=model {settings}")).plan.model;
        recipec_plan::lower(&model).routers().next().unwrap().balance
    };
    assert_eq!((balance(""), balance("--set balance=0.01")), (0.0, 0.01));
    let mut config = scratch.json("model/config.json");
    config["output_router_logits"] = true.into();
    scratch.write("model/config.json", config.to_string());
    assert_eq!((balance(""), balance("--set balance=0")), (0.9, 0.0));
    scratch.fails("build gpt --set balance=0.01", &["error[no-effect]", "no experts"]);
}

/// GLM's are near 30, where bf16 would round their differences away.
#[test]
fn the_routers_choice_bias_stays_in_f32() {
    let scratch = Scratch::new();
    let prepared = scratch.prepare(&arguments("deepseek_v3", "deepseek_v3"));
    let backend = recipec_ops::Backend::tuned_cpu(DType::BF16);
    let trainer = scratch
        .with_environment(|environment| Trainer::fresh(&prepared, backend, environment))
        .unwrap();
    let ours = trainer.weights().find("decoder.blocks.1.mlp.choice_bias").unwrap();
    let stored = tensors(&scratch, "fixtures/families/deepseek_v3/model.safetensors");
    let theirs = &stored["model.layers.1.mlp.gate.e_score_correction_bias"];
    assert_eq!(ours.value.to_vec1::<f32>().unwrap(), theirs.to_vec1::<f32>().unwrap());
    assert!(ours.grad.is_none());
}

#[test]
fn max_pixels_caps_a_picture_or_says_what_the_model_needs() {
    let scratch = Scratch::new();
    for (family, most, least) in [
        ("qwen3_vl", 600, 64),
        ("gemma4", 3000, 2520),
        ("mistral3", 700, 64),
        ("llava_next", 300, 288),
    ] {
        let words = arguments(&format!("vision-{family}"), "");
        let pixels = |settings: &str| {
            let sample = samples(&scratch.prepare(&format!("{words} {settings}"))).remove(0);
            // LLaVA-NeXT's first tile is the whole picture, beside its grid.
            let tiles = sample.tiles.iter().skip(usize::from(family == "llava_next"));
            tiles.map(|tile| tile.width * tile.height).sum::<u32>()
        };
        assert!(
            pixels("") > most && pixels(&format!("--set max_pixels={most}")) <= most,
            "{family}"
        );
        scratch.fails(
            &format!("build {words} --set max_pixels=60"),
            &[&format!("at least {least} pixels")],
        );
    }
}

#[test]
fn a_picture_that_does_not_fit_is_a_bad_record_with_its_name() {
    let scratch = Scratch::new();
    let words = arguments("vision-qwen3_vl", "");
    scratch.fails(
        &format!("build {words} --set seq_len=20"),
        &["cuts through a picture", "max_pixels"],
    );

    scratch.copy_folder("fixtures/families/images", "images");
    image::RgbImage::new(1, 5000).save(scratch.path("images/tall.png")).unwrap();
    let words = words.replace("fixtures/families/images", "images");
    scratch.fails(&format!("build {words}"), &["`tall.png`", "1 × 5000 pixels are over 200 times"]);
}

/// A cache must go on from a picture's largest position, and keep its tokens' view of each other.
#[test]
fn generation_after_pictures_equals_reading_the_whole() {
    let scratch = Scratch::new();
    for family in NEWER.into_iter().filter(|family| family.starts_with("vision-")) {
        let prepared = scratch.prepare(&arguments(family, family));
        let backend = cpu_backends()[0].1.clone();
        let trainer = scratch.with_environment(|environment| {
            Trainer::fresh(&prepared, backend.clone(), environment)
        });
        let network = Network::new(&prepared.plan.model, trainer.unwrap().weights()).unwrap();
        let logits = |pieces: &[Sample]| {
            let mut cache = KvCache::new(&[1]);
            let each = pieces.iter().map(|piece| {
                network.next_logits(&backend, &Resident, (&[0], vec![piece.clone()]), &mut cache)
            });
            let last = Vec::from_iter(each).pop().unwrap().unwrap();
            HashMap::from([("logits".to_owned(), Tensor::new(last, &Device::Cpu).unwrap())])
        };
        let whole = samples(&prepared).remove(1);
        let mut pieces = vec![whole.clone()];
        let last = pieces[0].tokens.split_off(whole.tokens.len() - 3);
        pieces.extend(last.into_iter().map(|id| Sample::of_tokens(vec![id])));
        assert_tensors_match(&logits(&pieces), &logits(&[whole]), family);
    }
}

#[test]
fn the_parts_of_a_newer_vision_model_serve_alone() {
    let scratch = Scratch::new();
    let model = "fixtures/families/vision-qwen3_vl";
    let parts = format!("--input vision={model} --input language={model}");
    scratch.ok(&format!(
        "run llava {parts} {CONVERSATIONS} --set template=v1 --set train.steps=1 --out parts"
    ));
    scratch
        .ok(&format!("run {} --set train.steps=1 --out whole", arguments("vision-qwen3_vl", "")));
    scratch
        .ok("run finetune --input model=whole --set train.steps=1 --set eval.answers=0 --out text");
}
