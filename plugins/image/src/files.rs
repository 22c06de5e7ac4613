//! Gathers a processor's settings from the files that transformers 4 and 5 write.

use recipec_sdk::{BoundSource, Code, Problem, ProcessorHandle, Result, read_object};
use serde_json::{Map, Value, json};

use crate::settings::{Kind, unsupported};

pub const PROCESSOR: &str = "processor_config.json";
pub const GRIDS: &str = "image_grid_pinpoints";
const VIDEO: &str = "video_preprocessor_config.json";
const TOKENIZER: &str = "tokenizer_config.json";
const TOKENS: [&str; 3] = ["image_token", "boi_token", "eoi_token"];

/// The image processor's settings. Where it needs the other files, they are under [`ProcessorHandle::FILES`].
pub fn read(source: &BoundSource) -> Result<Map<String, Value>> {
    let mut processor = read_object(source, PROCESSOR)?.unwrap_or_default();
    let mut config = match processor.shift_remove("image_processor") {
        Some(Value::Object(config)) => config,
        _ => read_object(source, "preprocessor_config.json")?.ok_or_else(|| {
            let problem =
                Problem::error(Code::MissingInput, "there is no preprocessor_config.json");
            problem.at(&source.input).hint("bind a model with an image encoder")
        })?,
    };
    match Kind::of(&config) {
        Err(_) | Ok(Kind::Clip | Kind::Siglip | Kind::Llava | Kind::Idefics3) => return Ok(config),
        Ok(Kind::LlavaNext) => require_same_grids(source, &config)?,
        Ok(_) => {}
    }
    // The export has a template of its own, and no code.
    processor.retain(|key, _| !["chat_template", "auto_map"].contains(&&**key));
    let mut files = json!({ PROCESSOR: processor, TOKENIZER: tokens(source)? });
    if let Some(video) = read_object(source, VIDEO)? {
        files[VIDEO] = video.into();
    }
    config.insert(ProcessorHandle::FILES.to_owned(), files);
    Ok(config)
}

/// transformers cuts by one list, and stitches by the other.
fn require_same_grids(source: &BoundSource, config: &Map<String, Value>) -> Result<()> {
    let model = read_object(source, "config.json")?.unwrap_or_default();
    if grids(&model) == grids(config) {
        return Ok(());
    }
    Err(unsupported(GRIDS, &grids(config)).hint("it must be the same as in config.json").into())
}

pub fn grids(config: &Map<String, Value>) -> Value {
    let stated = config.get(GRIDS).filter(|grids| !grids.is_null()).cloned();
    stated.unwrap_or_else(|| json!([[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]))
}

fn tokens(source: &BoundSource) -> Result<Value> {
    let file = Value::Object(read_object(source, TOKENIZER)?.unwrap_or_default());
    let sections = [&file, &file["model_specific_special_tokens"], &file["extra_special_tokens"]];
    let stated = |key: &str| {
        let tokens = sections.iter().map(|section| &section[key]);
        let mut texts = tokens.filter_map(|token| token.as_str().or(token["content"].as_str()));
        Some((key.to_owned(), json!(texts.next()?)))
    };
    Ok(TOKENS.into_iter().filter_map(stated).collect::<Map<_, _>>().into())
}

/// One of the other files, or null.
pub fn other<'a>(config: &'a Map<String, Value>, name: &str) -> &'a Value {
    config.get(ProcessorHandle::FILES).map_or(&Value::Null, |files| &files[name])
}

/// As the tokenizer or the processor names it.
pub fn token(config: &Map<String, Value>, key: &str, usual: &str) -> String {
    let stated =
        [TOKENIZER, PROCESSOR].into_iter().find_map(|file| other(config, file)[key].as_str());
    stated.unwrap_or(usual).to_owned()
}
