//! The data sets that LLaMA-Factory's `dataset_info.json` describes.

use std::collections::BTreeSet;
use std::path::Path;

use recipec_data::read_json;
use recipec_plan::{Code, Problem, Problems, Result};
use serde_json::{Value, json};

use super::config::Config;
use super::translation::{MESSAGES, Translation, hub_data};

const INFO: &str = "dataset_info.json";
/// For each column or tag, the names under which recipec reads it without being told.
const COLUMNS: [(&str, &[&str]); 11] = [
    ("prompt", &["instruction", "prompt", "question", "query", "problem"]),
    ("query", &["input", "context"]),
    ("response", &["output", "response", "completion", "solution", "answer"]),
    ("messages", &MESSAGES),
    ("history", &["history"]),
    ("system", &["system", "system_prompt"]),
    ("tools", &["tools"]),
    ("images", &["images", "image"]),
    ("chosen", &["chosen"]),
    ("rejected", &["rejected"]),
    ("kto_tag", &["label", "kto_tag"]),
];
const TAGS: [(&str, &[&str]); 7] = [
    ("role_tag", &["from", "role"]),
    ("content_tag", &["value", "content"]),
    ("user_tag", &["human", "user"]),
    ("assistant_tag", &["gpt", "assistant"]),
    ("observation_tag", &["observation", "tool"]),
    ("function_tag", &["function_call"]),
    ("system_tag", &["system"]),
];

fn read_info(folder: &str) -> Result<Value> {
    let path = Path::new(folder).join(INFO);
    if !path.is_file() {
        let problem = Problem::error(Code::MissingInput, format!("there is no {}", path.display()));
        return Err(problem
            .hint("import in the folder where LLaMA-Factory is run, or correct `dataset_dir`")
            .into());
    }
    let mut problems = Problems::default();
    let info = read_json(&path, &mut problems);
    problems.require(info)
}

/// Returns whether any has pictures.
pub(super) fn bind_all(config: &mut Config, to: &mut Translation, is_text: bool) -> Result<bool> {
    let folder = config.text("dataset_dir").unwrap_or("data".to_owned());
    let info = (folder != "ONLINE").then(|| read_info(&folder)).transpose()?;
    let mut columns = BTreeSet::new();
    for (key, input) in [("dataset", "data"), ("eval_dataset", "validation")] {
        for name in config.names(key).unwrap_or_default() {
            let entry =
                info.as_ref().map_or(json!({ "hf_hub_url": name }), |all| all[&name].clone());
            if entry.is_null() {
                config.refuse(key, format!("{INFO} has no `{name}`"));
                continue;
            }
            columns
                .extend(entry["columns"].as_object().into_iter().flat_map(|it| it.keys().cloned()));
            let mut entry = config.child(key, entry);
            bind(&mut entry, to, input, &folder);
            check_fields(&mut entry, to, is_text);
        }
    }

    let media = config.text("media_dir").unwrap_or(folder);
    let sees = columns.contains("images");
    if sees {
        to.bind("images", media);
    }
    if !is_text {
        // It reads these only where they are named.
        let unnamed =
            ["history", "system", "tools"].into_iter().filter(|name| !columns.contains(*name));
        to.set("data.fields.ignore", Value::from_iter(unnamed));
        to.set_some("data.max_records", config.count("max_samples"));
    }
    config.expect("mix_strategy", &[json!("concat")]);
    Ok(sees)
}

fn bind(entry: &mut Config, to: &mut Translation, input: &str, folder: &str) {
    if let Some(name) = entry.text("hf_hub_url") {
        let (subset, split) =
            (entry.text("subset"), entry.text("split").unwrap_or("train".to_owned()));
        to.bind(input, hub_data(input, &name, [None, subset], &split));
    } else if let Some(file) = entry.text("file_name") {
        to.bind(input, Path::new(folder).join(file).display().to_string());
    } else {
        entry.refuse("file_name", "a data set is neither a file nor on Hugging Face's hub");
    }
}

fn check_fields(entry: &mut Config, to: &mut Translation, is_text: bool) {
    let mut columns = entry.section("columns");
    if is_text
        && !to.agree("data.fields.text", columns.text("prompt").unwrap_or("instruction".to_owned()))
    {
        columns.refuse("prompt", "the data sets differ in it");
    }
    for (mut section, known) in [(columns, &COLUMNS[..]), (entry.section("tags"), &TAGS)] {
        for (key, names) in known {
            section.expect(key, &Vec::from_iter(names.iter().map(|&name| name.into())));
        }
        section.finish("", "");
    }
    entry.finish("formatting ranking ms_hub_url om_hub_url file_sha1", "");
}
