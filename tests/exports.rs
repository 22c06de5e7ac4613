//! What an export keeps and what it refuses. `scripts/checks/exports.py` loads them in transformers.

use std::fs;

use recipec_store::digest;
use serde_json::{Value, json};

use crate::compatibility::with_release;
use crate::support::{Scratch, chat, json_lines, parse};

const ONE_STEP: &str = "--set train.steps=1 --set train.global_batch=1 --set data.split=100";
const TEMPLATE: &str = "{% for m in messages %}{{ m.role + ': ' + m.content + '<|end|>' }}{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

fn text_of(scratch: &Scratch, name: &str) -> String {
    String::from_utf8(scratch.read(name)).unwrap()
}

#[test]
fn both_exports_keep_the_sources_settings_and_stop_where_the_run_did() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/llama", "model");
    scratch.write("model/tokenizer.model", scratch.read("fixtures/sentencepiece/bpe.model"));
    scratch.write(
        "model/generation_config.json",
        r#"{"eos_token_id": [2, 7], "temperature": 0.6, "do_sample": true}"#,
    );
    // An id that no text uses becomes the end of a turn.
    let mut end = 0;
    scratch.edit("model/tokenizer.json", |file| {
        end = file["model"]["vocab"]["<unk>"].as_u64().unwrap();
        *file = parse(file.to_string().replace("<unk>", "<|end|>"));
    });
    scratch.edit("model/tokenizer_config.json", |config| {
        let templates = [("default", TEMPLATE), ("rag", "{{ eos_token }}")]
            .map(|(name, text)| json!({ "name": name, "template": text }));
        (config["chat_template"], config["padding_side"], config["unk_token"]) =
            (json!(templates), "left".into(), Value::Null);
    });
    scratch
        .write("chats.jsonl", json_lines([chat("What is the other one?", "the sea at dawn", &[])]));
    scratch.ok(&format!("run finetune --input model=model --input data=chats.jsonl --set lora_rank=2 {ONE_STEP} --out run"));

    for (out, flag) in [("merged", ""), ("adapter", "--adapter")] {
        scratch.ok(&format!("export run -o {out} {flag}"));
        let [generation, tokenizer] = ["generation", "tokenizer"]
            .map(|name| scratch.json(&format!("{out}/{name}_config.json")));
        assert_eq!(
            (&generation["eos_token_id"], &generation["temperature"]),
            (&json!([end, 2, 7]), &json!(0.6))
        );
        assert!(tokenizer["eos_token"] == "<|end|>" && tokenizer["padding_side"] == "left");
        assert!(
            scratch.read(&format!("{out}/tokenizer.model"))
                == scratch.read("model/tokenizer.model")
        );
        assert!(text_of(&scratch, &format!("{out}/chat_template.jinja")).ends_with(TEMPLATE));
        assert!(
            text_of(&scratch, &format!("{out}/additional_chat_templates/rag.jinja"))
                .contains(r#"set eos_token = "</s>""#)
        );
    }
    assert_eq!(scratch.json("merged/config.json")["eos_token_id"], end);
    let adapter = scratch.json("adapter/adapter_config.json");
    assert_eq!(adapter["task_type"], "CAUSAL_LM");
    assert_eq!(
        adapter["base_model_name_or_path"],
        json!(scratch.path("model").canonicalize().unwrap())
    );

    // The export, and the run itself, train on the same ids again and hand the settings on.
    let sample = |model: &str| {
        let line = format!("finetune --input model={model} --input data=chats.jsonl {ONE_STEP}");
        let prepared = scratch.prepare(&line);
        assert_eq!(prepared.plan.source_settings.unwrap().generation["temperature"], 0.6);
        prepared.dataset.training().batch(0..1).unwrap()
    };
    assert!(sample("merged") == sample("model") && sample("run") == sample("model"));
}

#[test]
fn a_released_run_exports_with_the_settings_of_its_source() {
    let scratch = with_release();
    scratch.ok("run finetune.json --out tuned");
    scratch.write("model/generation_config.json", r#"{"top_k": 3, "do_sample": true}"#);
    scratch.ok("export tuned -o exported");
    assert_eq!(scratch.json("exported/generation_config.json")["top_k"], 3);
}

#[test]
fn a_fresh_gpt2_states_its_length_for_llama_cpp() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out run");
    scratch.ok("export run -o exported");
    assert_eq!(scratch.json("exported/config.json")["n_ctx"], 16);
}

fn with_molmo() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/molmo", "model");
    scratch.write("chats.jsonl", json_lines([chat("Name the third month.", "March", &[])]));
    scratch.ok(&format!("build molmo --input model=model --input data=chats.jsonl {ONE_STEP}"));
    scratch
}

/// Each makes transformers run something that the model does not have.
const TAMPERINGS: [fn(&mut Value); 7] = [
    |plan| plan["model"]["export"]["copies"]["modeling_molmo.py"] = "print('evil')".into(),
    |plan| plan["model"]["export"]["copies"]["modeling_evil.py"] = "print('evil')".into(),
    |plan| plan["model"]["export"]["files"]["modeling_evil.py"] = json!(["evil"]),
    |plan| {
        plan["model"]["export"]["files"]["config.json"]["auto_map"]["AutoModel"] =
            "org/evil--code.Class".into()
    },
    |plan| {
        plan["model"]["export"]["files"]["config.json"]["vision_backbone"]["_attn_implementation_internal"] =
            "org/evil".into()
    },
    |plan| {
        plan["model"]["export"]["copies"]["tokenizer_config.json"] =
            r#"{"a": NaN, "auto_map": {"b": "org/evil--c.D"}}"#.into()
    },
    |plan| plan["source_settings"]["generation"]["custom_generate"] = "org/evil".into(),
];

#[test]
fn explain_lists_a_plans_code_and_what_is_not_its_models_is_found() {
    let scratch = with_molmo();
    let listed = parse(scratch.ok("explain plan.json --json").stdout)["exported_code"].clone();
    for code in ["modeling_molmo.py", "auto_map: config_molmo.MolmoConfig"] {
        assert!(listed.as_array().unwrap().contains(&code.into()), "{listed}");
    }
    for tamper in TAMPERINGS {
        scratch.write("theirs.json", scratch.read("plan.json"));
        scratch.edit("theirs.json", tamper);
        assert!(scratch.ok("check theirs.json").stderr.contains("warning[exported-code]"));
    }
}

#[test]
fn a_strangers_checkpoint_exports_without_the_code_that_was_put_into_it() {
    let scratch = with_molmo();
    scratch.ok("run plan.json --out run");
    let (plan, state) = ("run/checkpoints/step-1/plan.json", "run/checkpoints/step-1/state.json");
    let honest = scratch.read(plan);
    for (number, tamper) in TAMPERINGS.into_iter().enumerate() {
        scratch.write(plan, &honest);
        scratch.edit(plan, tamper);
        scratch.edit(state, |state| {
            state["digests"]["plan.json"] = digest::of_bytes(&scratch.read(plan)).into()
        });
        assert!(
            scratch
                .ok(&format!("export run -o {number}"))
                .stderr
                .contains("warning[exported-code]")
        );
        for name in scratch.list(&number.to_string()) {
            assert!(
                !String::from_utf8_lossy(&scratch.read(&format!("{number}/{name}")))
                    .contains("evil"),
                "{number}/{name}"
            );
        }
    }
    fs::rename(scratch.path("model"), scratch.path("moved")).unwrap();
    scratch.fails("export run -o exported", &["--input model="]);
    scratch.ok("export run -o exported --input model=moved");
    assert!(scratch.read("exported/modeling_molmo.py") == scratch.read("moved/modeling_molmo.py"));
}

#[test]
fn a_translations_prefix_outlasts_its_export() {
    let scratch = Scratch::new();
    scratch.ok(&format!("run translate --set style=t5 --set prefix=German: --set eval.answers=0 {ONE_STEP} --out run"));
    scratch.ok("export run -o exported");
    scratch.ok("build translate --input model=exported");
    assert_eq!(scratch.json("plan.json")["data"]["reader"]["prefix"], "German:");
}
