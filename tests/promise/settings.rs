//! Draws a recipe with its inputs and settings. Values after a `|` are usually wrong.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::data;
use crate::support::Scratch;

const COMMON: &[&str] = &[
    "dropout 0 0.1 0.9 | 1 nan",
    "train.micro_batch 1 2 3 100 | 0",
    "train.seed 0 7 18446744073709551615 | -1",
    "train.precision f32 bf16 | f16",
    "train.recompute true false | 2",
    "train.label_smoothing 0 0.1 0.99 | 1",
    r#"train.rampup {"start":1,"increment":1,"samples":3} | {"start":9,"increment":1,"samples":3} {}"#,
    "train.epochs 0.01 0.1 | 0 inf",
    "optimizer.lr 1e-30 1e-3 1 9 | 0 1e30",
    "optimizer.momentum null | 0.5 1",
    "optimizer.eps 1e-16 1e-8 1 | 1e-30",
    "optimizer.betas [0,0] [0.9,0.999] | [1,1] [0.9]",
    "optimizer.weight_decay 0 0.1 | 1e9 -1",
    "optimizer.clip null 1e-9 1e300 | 0",
    r#"optimizer.groups [{"parameters":"decoder","lr_scale":2}] | [{"parameters":"*","lr_scale":0}] [{"parameters":"x"}]"#,
    "optimizer.schedule.kind constant cosine linear inverse_sqrt | step",
    "optimizer.schedule.warmup_steps 0 1 2 | 50",
    "optimizer.schedule.constant_steps 0 1 | 50",
    "optimizer.schedule.min_lr 0 1e-6 | 100",
    "data.split 100 80,20 2,1,1 | 0,1 9999,1 a",
    "data.on_bad_sample skip skip error | ignore",
    "data.encoding utf-8 windows-1252 | utf-16le klingon",
    "parallel.devices 1 auto | 7 0",
    "parallel.shard none optimizer full | half",
    "parallel.memory 80GiB | 1MiB lots",
    "eval.every 1 2 | 0",
    "eval.max_samples 1 null | 0",
    "checkpoint.every 1 2 | 0",
    "checkpoint.keep_best false | 3",
    "checkpoint.keep 1 null | 0",
    "checkpoint.every_minutes 1e-9 | 0",
];
const FRESH: &[&str] = &[
    "layers 1 2 | 0",
    "width 8 24 | 1 7",
    "heads 1 2 4 | 3",
    "kv_heads 1 2 | 3",
    "ffn 1 5 32 | 0",
];
const OPTIMIZERS: &[&str] = &["optimizer.kind adamw8bit muon | sgd"];
const PRETRAINED: &[&str] = &["freeze [] decoder.blocks.0 decoder.embedding | * vision.x"];
const ADAPTERS: &[&str] = &[
    "quantize nf4 nf4 none | int8",
    "lora_dropout 0.1 0.9 | 1",
    "lora_targets all-linear query | head",
];
const TEACHING: &[&str] = &["teacher_weight 0.1 1 | 0 2", "teacher_temperature 0.05 3 100 | 0"];
const CHATS: &[&str] =
    &["eval.answers 0 1 | -1", "data.scan_samples 1 3 | 0", "seq_len 200 300 | 1 5 30"];
const TEXT: &[&str] = &["seq_len 1 2 7 16 | 0 100000"];

struct Recipe {
    name: &'static str,
    /// Among the fixtures.
    models: &'static str,
    own: &'static [&'static str],
    own_if_fresh: &'static [&'static str],
}

const RECIPES: [Recipe; 8] = [
    Recipe {
        name: "gpt",
        models: "gpt2 llama mistral qwen2 mixtral | t5 clip molmo",
        own: TEXT,
        own_if_fresh: &[
            "style gpt2 llama | bert",
            "norm layer rms",
            "positions learned rope",
            "tied_head true false",
            "activation relu gelu silu",
            "vocab_multiple 1 64 | 0",
        ],
    },
    Recipe {
        name: "mixtral",
        models: "mixtral | llama",
        own: TEXT,
        own_if_fresh: &[
            "experts 2 3 | 1",
            "top_k 1 2 | 9",
            "balance 0 1000 | -1",
            "renormalize true false",
        ],
    },
    Recipe {
        name: "finetune",
        models: "llama qwen2 mixtral idefics3 | t5 siglip",
        own: &["packing true false", "template v1 molmo | plain model"],
        own_if_fresh: &[],
    },
    Recipe {
        name: "preference",
        models: "llama mixtral idefics3 | t5",
        own: &[
            "beta 1e-6 0.5 1000 | 0",
            "template v1 molmo plain | model",
            "seq_len 200 300 | 1 30",
        ],
        own_if_fresh: &[],
    },
    Recipe {
        name: "llava",
        models: "llava-clip llava-siglip idefics3 | llama molmo",
        own: &[
            "stage 1 2 | 3",
            "template v1 plain molmo | model",
            "pad true false",
            "connector_lr_scale 0.5 2 | 0",
        ],
        own_if_fresh: &[],
    },
    Recipe {
        name: "molmo",
        models: "molmo | idefics3",
        own: &["max_crops 1 2 | 0", "connector_lr_scale 0 2"],
        own_if_fresh: &[],
    },
    Recipe {
        name: "tabular",
        models: "",
        own: &[
            "group_by kind size | nobody",
            "seq_len 20 64 | 2",
            r#"columns {"size":{"type":"float","transform":"yeo_johnson"}} {"kind":{"type":"skip"}} | {"kind":{"type":"int"}}"#,
        ],
        own_if_fresh: &[],
    },
    Recipe {
        name: "translate",
        models: "t5 t5-gated | gpt2",
        own: &["seq_len 3 4 30 | 2", "prefix Say: ¿", "bucket_batches 1 2 | 0", "eval.answers 0 1"],
        own_if_fresh: &[
            "style transformer t5",
            "shared_tokenizer true false",
            "vocab_size 300 400 | 5",
        ],
    },
];

pub fn pick(random: &mut StdRng, values: &'static str) -> &'static str {
    let (usual, odd) = values.split_once('|').unwrap_or((values, values));
    let values = if random.random_bool(0.06) { odd } else { usual };
    Vec::from_iter(values.split_whitespace()).choose(random).unwrap()
}

pub fn draw(scratch: &Scratch, random: &mut StdRng) -> String {
    let recipe = RECIPES.choose(random).unwrap();
    let is_fresh = recipe.models.is_empty() || random.random_bool(0.6);
    let mut line = format!("{} {}", recipe.name, data::draw(scratch, recipe.name, random));
    line += &match is_fresh {
        true => " --set layers=1 --set width=16 --set heads=2".to_owned(),
        false => format!(" --input model=fixtures/families/{}", pick(random, recipe.models)),
    };
    let has_chats = ["finetune", "llava", "molmo"].contains(&recipe.name);
    line += if recipe.own == TEXT { " --set seq_len=8" } else { "" };
    line += &format!(
        " --set train.steps={} --set train.global_batch={}",
        pick(random, "1 2 3 | 0"),
        pick(random, "1 2 4 5 | 0")
    );
    let is_adapted = random.random_bool(if is_fresh { 0.01 } else { 0.6 });
    if is_adapted {
        line += &format!(" --set lora_rank={}", pick(random, "1 3 | 0 -1"));
    }
    let is_taught =
        random.random_bool(if ["gpt", "finetune"].contains(&recipe.name) { 0.3 } else { 0.005 });
    if is_taught {
        line += &format!(
            " --input teacher=fixtures/families/{}",
            pick(random, "llama mixtral qwen2 | t5")
        );
    }
    if recipe.name == "preference" {
        line += &format!(" --set loss={}", pick(random, "dpo ipo orpo simpo kto | ppo"));
    }

    let groups = [
        (OPTIMIZERS, 0.4),
        (ADAPTERS, if is_adapted { 0.5 } else { 0.005 }),
        (TEACHING, if is_taught { 0.5 } else { 0.005 }),
        (COMMON, 0.12),
        (recipe.own, 0.35),
        (recipe.own_if_fresh, if is_fresh { 0.35 } else { 0.01 }),
        (FRESH, if is_fresh { 0.25 } else { 0.01 }),
        (PRETRAINED, if is_fresh { 0.01 } else { 0.3 }),
        (CHATS, if has_chats { 0.25 } else { 0.01 }),
    ];
    for (settings, chance) in groups {
        for (key, values) in settings.iter().filter_map(|setting| setting.split_once(' ')) {
            if random.random_bool(chance) {
                line += &format!(" --set {key}={}", pick(random, values));
            }
        }
    }
    line
}
