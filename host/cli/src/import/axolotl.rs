//! Axolotl's config.

use std::path::Path;

use serde_json::{Value, json};

use super::axolotl_data::{self, Format};
use super::config::Config;
use super::translation::Translation;

/// These are about logging, saving, kernels, caches and the spreading of a model over devices.
const INERT: &str = "strict debug logging_steps wandb_* mlflow_* comet_* swanlab_* use_wandb use_swanlab use_mlflow \
    use_comet use_tensorboard use_otel_metrics otel_* save_* saves_per_epoch eval_* evals_per_epoch evaluation_strategy \
    do_causal_lm_eval hub_* hf_use_auth_token loss_watchdog_* auto_resume_from_checkpoints tf32 bfloat16 float16 \
    attn_implementation flash_attention flash_attn_* flash_optimum sdp_attention xformers_attention flex_attention \
    flex_attn_compile_kwargs eager_attention fused_attn_kernel gemma4_hybrid_attn_impl liger_* cut_cross_entropy \
    lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_fan_in_fan_out use_kernels use_scattermoe use_sonicmoe \
    experts_implementation llama4_linearized_experts quantize_moe_experts tiled_mlp torch_compile* \
    gradient_checkpointing_kwargs activation_offloading fsdp fsdp_config fsdp_version deepspeed ddp ddp_* \
    dp_shard_size dp_replicate_size device_map low_cpu_mem_usage experimental_skip_move_to_device use_ray ray_* \
    dataset_prepared_path dataset_processes dataset_num_proc dataloader_* skip_prepare_dataset remove_unused_columns \
    pad_to_sequence_len resize_token_embeddings_to_32x trust_remote_code tokenizer_type tokenizer_use_fast \
    base_model_ignore_patterns eot_tokens pretrain_multipack_attn streaming streaming_multipack_buffer_size";
/// These are off unless set.
const SWITCHES: &str = "load_in_8bit gptq train_on_inputs group_by_length peft_use_dora peft_use_rslora \
    tokenizer_use_mistral_common reward_model process_reward_model relora fp8 dataset_exact_deduplication";
const INERT_PLUGINS: [&str; 5] =
    ["cut_cross_entropy", "liger", "kernels", "swanlab", "expert_parallel"];

pub(super) fn translate(config: &mut Config, to: &mut Translation) {
    let (model, revision) = (config.text("base_model"), config.text("revision_of_model"));
    to.bind_model("model", &model.unwrap_or_default(), revision);
    config.text("tokenizer_config").inspect(|name| to.bind_model("tokenizer", name, None));
    if config.text("model_type").is_some_and(|class| class.ends_with("Classification")) {
        config.refuse("model_type", "recipec trains no classifier");
    }
    let sees = config.take("processor_type").is_some();
    let losses = ["dpo", "ipo", "orpo", "kto"].map(|loss| (loss, loss));
    let loss = config.choice("rl", &losses);
    let format = axolotl_data::bind_all(config, to);
    to.use_recipe(match (loss, format) {
        (Some(_), _) => "preference",
        (_, Format::Text) => "gpt",
        _ if sees => "llava",
        _ => "finetune",
    });
    loss.inspect(|loss| preference(config, to, loss));
    tokens(config, to, format);
    adapters(config, to, sees);

    to.set("seq_len", config.count("sequence_len").unwrap_or(512));
    if config.flag("sample_packing") == Some(true) {
        match to.recipe() {
            "gpt" => {}
            "preference" => config.refuse("sample_packing", "preference records are not packed"),
            _ => to.set("packing", true),
        }
    }
    to.held_out_share(config, "val_set_size");
    pace(config, to);

    let is_inert = |plugin: &String| {
        INERT_PLUGINS.iter().any(|it| plugin.contains(&format!(".integrations.{it}.")))
    };
    if let Some(plugin) =
        config.names("plugins").unwrap_or_default().iter().find(|it| !is_inert(it))
    {
        config.refuse("plugins", format!("recipec has nothing like `{plugin}`"));
    }
    for key in ["tensor_parallel_size", "context_parallel_size", "expert_parallel_size"] {
        config.expect(key, &[json!(1)]);
    }
    config.expect("shuffle_merged_datasets", &[json!(true)]);
    config.expect("dataloader_drop_last", &[json!(false)]);
    to.output(config);
    config.finish(INERT, SWITCHES);
}

fn preference(config: &mut Config, to: &mut Translation, loss: &str) {
    to.set("loss", loss);
    to.set_some("beta", config.number(if loss == "orpo" { "orpo_alpha" } else { "rl_beta" }));
    if loss == "kto" {
        to.set_some("desirable_weight", config.number("kto_desirable_weight"));
        to.set_some("undesirable_weight", config.number("kto_undesirable_weight"));
    }
}

fn tokens(config: &mut Config, to: &mut Translation, format: Format) {
    let (name, jinja) = (config.text("chat_template"), config.text("chat_template_jinja"));
    match (format, name.as_deref(), jinja) {
        (Format::Text, ..) => {}
        (Format::Alpaca, ..) => {
            to.set("template", "alpaca");
            to.remark("A record's `input` follows its instruction, without a heading of its own.");
        }
        (_, _, Some(file)) if Path::new(&file).is_file() => to.bind("template", file),
        (_, _, Some(_)) => config.refuse("chat_template_jinja", "save it as a file, and name that"),
        (_, None | Some("tokenizer_default"), _) => to.set("template", "model"),
        (_, Some(name), _) => to.template(config, "chat_template", name),
    }

    // Nothing is padded, and a chat template writes its own start and end.
    let inert = if format == Format::Chat {
        "pad_token unk_token bos_token eos_token"
    } else {
        "pad_token unk_token"
    };
    let mut special = config.section("special_tokens");
    let mut added = special.names("additional_special_tokens").unwrap_or_default();
    special.finish(inert, "");
    added.extend(config.names("tokens").unwrap_or_default());
    if !added.is_empty() {
        to.set("special_tokens", added);
        // Their rows train in any case.
        let tables = ["embed_tokens", "lm_head"];
        config.expect("lora_modules_to_save", &[json!(tables), json!([tables[1], tables[0]])]);
    }
}

fn adapters(config: &mut Config, to: &mut Translation, sees: bool) {
    let kind = config.choice("adapter", &[("lora", "lora"), ("qlora", "qlora")]);
    let is_quantized = config.flag("load_in_4bit") == Some(true) || kind == Some("qlora");
    let mut quantization = config.section("bnb_config_kwargs");
    quantization.expect("bnb_4bit_use_double_quant", &[json!(true)]);
    quantization.expect("bnb_4bit_quant_type", &[json!("nf4")]);
    quantization.finish("bnb_4bit_compute_dtype bnb_4bit_quant_storage", "");

    let (rank, alpha) = (config.count("lora_r"), config.number("lora_alpha"));
    let (dropout, earlier) = (config.number("lora_dropout"), config.text("lora_model_dir"));
    let is_all = config.flag("lora_target_linear") == Some(true);
    let is_pattern = config.is_text("lora_target_modules") && !is_all;
    let targets = config.names("lora_target_modules");
    let freezes_tower = config.flag("freeze_mm_modules") == Some(true);
    if kind.is_none() {
        if is_quantized {
            config.refuse("load_in_4bit", "4-bit weights train only through adapters");
        }
        if sees {
            to.set(
                "freeze",
                if freezes_tower { json!(["vision", "connector"]) } else { json!([]) },
            );
        }
        return;
    }
    to.set_some("quantize", is_quantized.then_some("nf4"));
    to.set_some("lora_dropout", dropout);
    if let Some(adapter) = earlier {
        return to.bind_model("adapter", &adapter, None);
    }
    // Without these, peft's own defaults hold.
    to.set("lora_rank", rank.unwrap_or(8));
    to.set("lora_alpha", alpha.unwrap_or(8.0));
    match targets {
        _ if is_pattern => config.refuse("lora_target_modules", "it is a regular expression"),
        _ if is_all => to.set_some("lora_targets", sees.then_some("all-linear")),
        names => to.lora_targets(
            config,
            "lora_target_modules",
            &names.unwrap_or(vec!["q_proj".into(), "v_proj".into()]),
        ),
    }
    to.set_some("freeze", sees.then(|| json!(["vision", "connector", "decoder"])));
}

fn pace(config: &mut Config, to: &mut Translation) {
    let micro = config.count("micro_batch_size").unwrap_or(1);
    let accumulated =
        micro.saturating_mul(config.count("gradient_accumulation_steps").unwrap_or(1));
    to.batches(micro, config.count("batch_size").unwrap_or(accumulated));
    to.length(config, "num_epochs", 1.0);
    to.optimizer(config, "optimizer");
    to.schedule(config, "lr_scheduler", ("cosine", 0.03));
    config.expect("cosine_constant_lr_ratio", &[json!(0)]);
    to.intervals(config);
    to.set_some("eval.patience", config.count("early_stopping_patience"));
    let is_on = |value: Value| value != false;
    to.set_some(
        "train.recompute",
        config.take("gradient_checkpointing").map(is_on).filter(|&it| it),
    );
    let is_bf16 = config.take("bf16").is_none_or(is_on);
    to.precision(config, is_bf16);
}
