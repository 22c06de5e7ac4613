//! The entries of Axolotl's `datasets`.

use std::path::Path;

use serde_json::{Value, json};

use super::config::Config;
use super::translation::{MESSAGES, Translation, hub_data, is_local};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Chat,
    Alpaca,
    Text,
}

const TYPES: [(&str, Format); 3] = [
    (
        "chat_template chat_template.default chat_template.argilla chat_template.argilla_chat",
        Format::Chat,
    ),
    ("alpaca", Format::Alpaca),
    ("completion pretrain", Format::Text),
];

/// Returns the one format that they share.
pub(super) fn bind_all(config: &mut Config, to: &mut Translation) -> Format {
    let (mut formats, mut limits) = (Vec::new(), Vec::new());
    for (key, input) in
        [("datasets", "data"), ("pretraining_dataset", "data"), ("test_datasets", "validation")]
    {
        let entries = match config.take(key) {
            Some(Value::Array(entries)) => entries,
            Some(Value::String(path)) => vec![json!({ "path": path })],
            other => Vec::from_iter(other),
        };
        for entry in entries {
            let mut entry = config.child(key, entry);
            let usual = if key == "pretraining_dataset" { Format::Text } else { Format::Chat };
            let format = entry.choice("type", &TYPES).unwrap_or(usual);
            let limit = bind(&mut entry, to, input);
            if limit.is_some() && (input != "data" || format == Format::Text) {
                entry.refuse("split", "only training conversations can be cut to a number");
            } else if input == "data" {
                limits.push(limit);
            }
            fields(&mut entry, to, format);
            formats.push(format);
        }
    }
    formats.dedup();
    limits.dedup();
    if formats.len() > 1 {
        config.refuse("datasets.type", "the data sets differ in their formats");
    }
    match limits[..] {
        [] => {}
        [limit] => to.set_some("data.max_records", limit),
        _ => config.refuse("datasets.split", "the data sets are cut to different numbers"),
    }
    formats.first().copied().unwrap_or(Format::Chat)
}

/// Returns the N of a split such as `train[:N]`.
fn bind(entry: &mut Config, to: &mut Translation, input: &str) -> Option<u64> {
    let Some(path) = entry.text("path") else {
        entry.refuse("path", "a data set has none");
        return None;
    };
    let split = entry.text("split").unwrap_or("train".to_owned());
    let (split, slice) =
        split.split_once('[').map_or((&*split, None), |(name, rest)| (name, Some(rest)));
    let limit = slice.and_then(|slice| slice.strip_prefix(':')?.strip_suffix(']')?.parse().ok());
    if slice.is_some() && limit.is_none() {
        entry.refuse(
            "split",
            "recipec takes a split's first records by their number, not by a share",
        );
    }
    let is_builder = ["json", "csv", "parquet", "text"].contains(&&*path);
    let is_file =
        [".json", ".jsonl", ".csv", ".parquet", ".txt"].iter().any(|it| path.ends_with(it));
    if !(is_builder || is_file || is_local(&path)) {
        to.bind(input, hub_data(input, &path, [entry.text("revision"), entry.text("name")], split));
        return limit;
    }
    let within = |file: &String| match Path::new(&path).join(file) {
        inside if inside.exists() => inside.display().to_string(),
        _ => file.clone(),
    };
    let files = entry.names("data_files").map(|files| files.iter().map(within).collect());
    files.unwrap_or(vec![path.clone()]).into_iter().for_each(|file| to.bind(input, file));
    limit
}

fn fields(entry: &mut Config, to: &mut Translation, format: Format) {
    if format == Format::Text {
        let field = entry.text("field").or(entry.text("text_column")).unwrap_or("text".to_owned());
        if !to.agree("data.fields.text", field) {
            entry.refuse("field", "the data sets differ in it");
        }
    }
    let mut names = entry.section("message_property_mappings");
    let (roles, contents) =
        (["role", "from"].map(Value::from), ["content", "value"].map(Value::from));
    names.expect("role", &roles);
    names.expect("content", &contents);
    names.finish("", "");
    entry.expect("message_field_role", &roles);
    entry.expect("message_field_content", &contents);
    entry.expect("field_messages", &MESSAGES.map(Value::from));
    let thinking = ["thinking", "reasoning_content", "reasoning"].map(Value::from);
    for key in ["field_thinking", "template_thinking_key"] {
        entry.expect(key, &thinking);
    }
    let usual = [
        ("field_chosen", json!("chosen")),
        ("field_rejected", json!("rejected")),
        ("field_tools", json!("tools")),
        ("roles_to_train", json!(["assistant"])),
        ("train_on_eos", json!("turn")),
        ("roles", json!({ "system": ["system"], "user": ["user"], "assistant": ["assistant"] })),
    ];
    usual.into_iter().for_each(|(key, value)| entry.expect(key, &[value]));
    entry.finish("ds_type trust_remote_code", "drop_system_message");
}
