//! LLaMA-Factory's config.

use recipec_plan::Result;
use serde_json::json;

use super::config::Config;
use super::llama_factory_data;
use super::translation::Translation;

/// These are about logging, saving, kernels, caches, video and the spreading of a model over devices.
const INERT: &str = "trust_remote_code use_fast_tokenizer cache_dir hf_hub_token low_cpu_mem_usage overwrite_cache \
    overwrite_output_dir preprocessing_* dataloader_* tokenized_path logging_* plot_loss report_to run_name use_swanlab \
    swanlab_* save_only_model save_strategy eval_strategy do_eval per_device_eval_batch_size eval_on_each_dataset \
    compute_accuracy include_* flash_attn enable_liger_kernel use_unsloth use_unsloth_gc use_v1_kernels use_reentrant_gc \
    gradient_checkpointing_kwargs upcast_* tf32 deepspeed fsdp fsdp_* ddp_* ray_* streaming buffer_size video_* \
    image_max_pixels resize_vocab print_param_status";
/// These are off unless set.
const SWITCHES: &str = "train_on_prompt mask_history use_* pissa_* create_new_adapter fp8* shift_attn train_from_scratch \
    disable_shuffling do_predict predict_with_generate";

pub(super) fn translate(config: &mut Config, to: &mut Translation) -> Result<()> {
    let (model, revision) = (config.text("model_name_or_path"), config.text("model_revision"));
    to.bind_model("model", &model.unwrap_or_default(), revision);
    let stage =
        config.choice("stage", &["sft", "pt", "dpo", "kto"].map(|it| (it, it))).unwrap_or("sft");
    let sees = llama_factory_data::bind_all(config, to, stage == "pt")?;
    to.use_recipe(match stage {
        "pt" => "gpt",
        "sft" if sees => "llava",
        "sft" => "finetune",
        _ => "preference",
    });
    preference(config, to, stage);
    if let Some(name) = config.text("template").filter(|_| stage != "pt") {
        to.template(config, "template", &name);
    }
    let added = ["add_tokens", "add_special_tokens"]
        .map(|key| config.names(key).unwrap_or_default())
        .concat();
    to.set_some("special_tokens", Some(added).filter(|it| !it.is_empty()));
    trained_parts(config, to, sees);

    to.set("seq_len", config.count("cutoff_len").unwrap_or(2048));
    to.set_some("max_pixels", sees.then(|| config.count("image_max_pixels")).flatten());
    if stage == "sft" && [config.flag("packing"), config.flag("neat_packing")].contains(&Some(true))
    {
        to.set("packing", true);
    } else {
        config.expect("packing", &[json!(stage == "pt")]);
    }
    to.held_out_share(config, "val_size");
    pace(config, to);
    config.expect("dataloader_drop_last", &[json!(false)]);
    to.output(config);
    config.finish(INERT, SWITCHES);
    Ok(())
}

/// Its ORPO leaves the prompt out of the cross-entropy, and so is not TRL's.
fn preference(config: &mut Config, to: &mut Translation, stage: &str) {
    if stage == "dpo" {
        let losses = [("sigmoid", "dpo"), ("ipo", "ipo"), ("simpo", "simpo")];
        let loss = config.choice("pref_loss", &losses).unwrap_or("dpo");
        to.set("loss", loss);
        to.set_some("gamma", config.number("simpo_gamma").filter(|_| loss == "simpo"));
    } else if stage == "kto" {
        to.set("loss", stage);
        to.set_some("desirable_weight", config.number("kto_chosen_weight"));
        to.set_some("undesirable_weight", config.number("kto_rejected_weight"));
    } else {
        return;
    }
    to.set_some("beta", config.number("pref_beta"));
    ["pref_ftx", "dpo_label_smoothing"].into_iter().for_each(|key| config.expect(key, &[json!(0)]));
}

fn trained_parts(config: &mut Config, to: &mut Translation, sees: bool) {
    let has_lora =
        config.choice("finetuning_type", &[("lora", true), ("full", false)]).unwrap_or(true);
    let parts = [
        ("freeze_vision_tower", "vision", true),
        ("freeze_multi_modal_projector", "connector", true),
        ("freeze_language_model", "decoder", false),
    ];
    let mut frozen = Vec::new();
    for (key, part, usual) in parts {
        let is_frozen = config.flag(key).unwrap_or(usual);
        if sees && has_lora && is_frozen != usual {
            config.refuse(key, "with LoRA, name the parts in `lora_targets` afterwards");
        }
        frozen.extend((is_frozen || has_lora).then_some(part));
    }
    to.set_some("freeze", sees.then_some(frozen));

    let (rank, alpha) = (config.count("lora_rank").unwrap_or(8), config.number("lora_alpha"));
    let (dropout, targets) = (config.number("lora_dropout"), config.names("lora_target"));
    if !has_lora {
        return;
    }
    if config.has("quantization_bit") {
        config.expect("quantization_bit", &[json!(4)]);
        to.set("quantize", "nf4");
    }
    config.expect("quantization_method", &[json!("bnb"), json!("bitsandbytes")]);
    config.expect("quantization_type", &[json!("nf4")]);
    config.expect("double_quantization", &[json!(true)]);
    to.set_some("lora_dropout", dropout);
    match config.names("adapter_name_or_path").as_deref() {
        Some([adapter]) => return to.bind_model("adapter", adapter, None),
        Some(_) => config.refuse("adapter_name_or_path", "only one adapter can train on"),
        None => {}
    }
    to.set("lora_rank", rank);
    to.set_some("lora_alpha", alpha);
    targets
        .filter(|names| *names != ["all"])
        .inspect(|names| to.lora_targets(config, "lora_target", names));
}

fn pace(config: &mut Config, to: &mut Translation) {
    let micro = config.count("per_device_train_batch_size").unwrap_or(8);
    to.batches(
        micro,
        micro.saturating_mul(config.count("gradient_accumulation_steps").unwrap_or(1)),
    );
    to.length(config, "num_train_epochs", 3.0);
    to.optimizer(config, "optim");
    to.set_some("optimizer.kind", (config.flag("use_muon") == Some(true)).then_some("muon"));
    to.schedule(config, "lr_scheduler_type", ("linear", 0.0));
    to.intervals(config);
    to.set_some("eval.patience", config.count("early_stopping_steps"));
    config.take("gradient_checkpointing");
    to.set_some(
        "train.recompute",
        (config.flag("disable_gradient_checkpointing") != Some(true)).then_some(true),
    );
    let is_bf16 = [config.flag("bf16"), config.flag("pure_bf16")].contains(&Some(true));
    to.precision(config, is_bf16);
}
