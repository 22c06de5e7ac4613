//! The settings in `tokenizer_config.json` that transformers lays over the pipeline.

use recipec_sdk::Result;
use serde_json::Value;

use crate::bad_tokenizer;
use crate::files::{CONFIG, Files};
use crate::pipeline::Pipeline;

/// These take the pipeline as it is.
const GENERIC_CLASSES: [&str; 2] = ["PreTrainedTokenizerFast", "TokenizersBackend"];

pub fn apply(files: &Files, pipeline: &mut Pipeline) -> Result<()> {
    let config = Value::Object(files.object(CONFIG)?);
    if config["split_special_tokens"] == true {
        let problem = bad_tokenizer(CONFIG, "`split_special_tokens` = true is not supported");
        return Err(problem
            .hint("turn it off in a copy; in a message, control tokens are text already")
            .into());
    }
    let class = config["tokenizer_class"].as_str().filter(|class| !GENERIC_CLASSES.contains(class));
    let Some((class, adds_space)) = class.zip(config["add_prefix_space"].as_bool()) else {
        return Ok(());
    };
    let splitting = &mut pipeline.stages["pre_tokenizer"];
    if splitting["type"] == "ByteLevel" {
        splitting["add_prefix_space"] = adds_space.into();
    } else if class.starts_with("Llama") && !adds_space {
        if splitting["type"] == "Metaspace" {
            splitting["prepend_scheme"] = "never".into();
        }
        if let Some(Value::Array(steps)) = pipeline.stages["normalizer"].get_mut("normalizers") {
            steps.retain(|step| step["type"] != "Prepend");
        }
    }
    Ok(())
}
