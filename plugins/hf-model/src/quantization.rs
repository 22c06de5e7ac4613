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
                "only fp8 and mxfp4 are decoded; bind the model that this was made from",
            );
            None
        }
    }
}
