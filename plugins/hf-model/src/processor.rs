//! The processor's files in an export: its source's, with what the model and the tokenizer decide.

use recipec_sdk::schema::Export;
use recipec_sdk::{ExportRequest, ProcessorHandle};
use serde_json::{Value, json};

const PROCESSOR: &str = "processor_config.json";

/// `facts` go into `processor_config.json`. Returns the id of a picture's tokens.
pub fn export(
    request: &ExportRequest,
    export: &mut Export,
    class: &str,
    facts: Value,
) -> Option<u32> {
    let processor = request.processor.as_ref()?;
    let mut own = processor.config.clone();
    let mut files = own.shift_remove(ProcessorHandle::FILES).unwrap_or(json!({}));
    files[PROCESSOR]["processor_class"] = class.into();
    files[PROCESSOR].as_object_mut()?.extend(facts.as_object()?.clone());
    files["preprocessor_config.json"] = own.into();
    // The tokenizer's settings reach the export by another way.
    let is_of_processor = |(name, _): &(String, Value)| name.ends_with(PROCESSOR);
    export.files.extend(files.as_object()?.clone().into_iter().filter(is_of_processor));
    request.tokenizer.added.get(&processor.token).copied()
}

/// For a config in which `image_token_id` is another name for `image_token_index`.
pub fn set_token_index(config: &mut Value, id: u32) -> Option<()> {
    config.as_object_mut()?.shift_remove("image_token_id");
    config["image_token_index"] = id.into();
    Some(())
}
