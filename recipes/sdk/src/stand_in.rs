//! The host of a native test. Each thread has its own.

use std::cell::RefCell;
use std::collections::BTreeMap;

use recipec_schema::exchange::{DescribeRequest, Handles};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::messages::from_json;
use crate::{BoundSource, Code, Problem, Problems, Result};

#[derive(Clone, Default)]
pub struct World {
    /// By a source's id and the path in it.
    pub files: BTreeMap<(String, String), Vec<u8>>,
    pub replies: BTreeMap<String, Handles>,
    pub declared: Vec<String>,
}

thread_local! {
    pub static WORLD: RefCell<World> = RefCell::default();
}

pub fn log_panics() {}

pub fn log(line: &str) {
    eprintln!("{line}");
}

pub fn entries(source: &BoundSource, path: &str) -> Result<Vec<String>> {
    let prefix =
        if path.is_empty() { String::new() } else { format!("{}/", path.trim_end_matches('/')) };
    let child = |(id, file): &(String, String)| {
        let rest = file.strip_prefix(&prefix).filter(|_| *id == source.id)?;
        rest.split_inclusive('/').next().map(str::to_owned)
    };
    let mut names: Vec<_> =
        WORLD.with_borrow(|world| world.files.keys().filter_map(child).collect());
    names.dedup();
    Ok(names)
}

pub fn read(source: &BoundSource, path: &str) -> Result<Vec<u8>> {
    let bytes =
        WORLD.with_borrow(|world| world.files.get(&(source.id.clone(), path.to_owned())).cloned());
    let absent =
        || Problem::error(Code::MissingInput, format!("`{}` has no file `{path}`", source.input));
    Ok(bytes.ok_or_else(absent)?)
}

pub fn records<T: DeserializeOwned>(
    source: &BoundSource,
    path: &str,
    format: &str,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let text = String::from_utf8_lossy(&read(source, path)?).into_owned();
    let record = |line: &str| match format {
        "json" => from_json(line),
        "csv" => from_json(&Value::from_iter(line.split(',').map(str::trim)).to_string()),
        _ => from_json(&json!(line.trim()).to_string()),
    };
    Ok(Vec::from_iter(text.lines().map(record)).into_iter())
}

pub fn describe(plugin: &str, request: &DescribeRequest, _: &mut Problems) -> Result<Handles> {
    WORLD.with_borrow(|world| {
        if !world.declared.iter().any(|declared| declared == plugin) {
            let message =
                format!("the recipe calls the plugin `{plugin}`, which its manifest does not name");
            return Err(Problem::error(Code::AccessDenied, message).into());
        }
        Ok(world.replies.get(plugin).cloned().unwrap_or_else(|| usual_reply(request)))
    })
}

fn usual_reply(request: &DescribeRequest) -> Handles {
    let mut handles = Handles::default();
    let tokenizer = handles.tokenizer.insert(Default::default());
    tokenizer.added = request.add_tokens.iter().cloned().zip(257..).collect();
    tokenizer.id = "tokenizer-1".to_owned();
    tokenizer.vocab_size = 257 + tokenizer.added.len();
    tokenizer.special.eos = Some(256);
    let processor = handles.processor.insert(Default::default());
    processor.id = "processor-1".to_owned();
    processor.token = "<image>".to_owned();
    handles
}
