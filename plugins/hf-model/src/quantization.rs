//! How a config says that its weights are quantized.

use recipec_sdk::schema::Quantization;
use serde_json::Value;

use crate::config::Config;

pub const KEY: &str = "quantization_config";

pub fn read(config: &Config) -> Option<Quantization> {
    config.has(KEY).then_some(())?;
    let section = config.section(KEY);
    // The files tell which tensors are quantized, and activations never are.
    section.ignore("modules_to_not_convert ignored_layers dequantize activation_scheme");
    match section.text("quant_method", "") {
        "mxfp4" => Some(Quantization::Mxfp4 {}),
        "bitsandbytes" => {
            if !section.flag("load_in_4bit", false) {
                section.refuse("load_in_4bit", "of bitsandbytes' formats only those in four bits are decoded; bind the model that this was made from");
            }
            section.ignore(
                "_load_in_4bit load_in_8bit _load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant \
                 bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_skip_modules llm_int8_threshold \
                 llm_int8_has_fp16_weight llm_int8_enable_fp32_cpu_offload",
            );
            Some(Quantization::Bitsandbytes {})
        }
        "fp8" => {
            section.require("fmt", "e4m3");
            section.ignore("scale_fmt weight_per_tensor act_per_tensor");
            let block = |value: &Value| serde_json::from_value(value.clone()).ok();
            let stated = |_| section.read("weight_block_size", "two whole numbers", block);
            Some(Quantization::Fp8 {
                block: section.get("weight_block_size").map_or(Some([128, 128]), stated),
            })
        }
        _ => {
            section.refuse(
                "quant_method",
                "only bitsandbytes, fp8 and mxfp4 are decoded; bind the model that this was made from",
            );
            None
        }
    }
}
