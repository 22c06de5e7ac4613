//! The reference pages are generated from the code. `UPDATE_DOCS=1` rewrites them.

use std::fs;

use recipec_plan::{Code, json};
use serde_json::Value;

use crate::support::{Scratch, parse, repository};

const MARK: &str = "<!-- What follows is generated: see tests/reference.rs. -->\n";

fn assert_current(page: &str, generated: &str) {
    let path = repository().join("docs").join(page);
    let text = fs::read_to_string(&path).unwrap();
    let expected = format!("{}{MARK}\n{generated}", text.split_once(MARK).unwrap().0);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, &expected).unwrap();
    } else {
        assert!(text == expected, "docs/{page} is out of date: run this test with UPDATE_DOCS=1");
    }
}

fn about(schema: &Value) -> String {
    let choices: Vec<_> =
        json::choices(schema).iter().map(|choice| format!("`{choice}`")).collect();
    let description = schema["description"].as_str().unwrap_or_default().replace('\n', " ");
    if choices.len() < 2 {
        description
    } else {
        format!("{description} One of {}.", choices.join(", ")).trim().into()
    }
}

fn is_node(schema: &Value) -> bool {
    schema["properties"]["op"].is_object()
}

fn field_rows(schema: &Value, path: &str, rows: &mut String) {
    for (key, field) in schema["properties"].as_object().into_iter().flatten() {
        if field.get("const").is_some() {
            continue;
        }
        let path = format!("{path}.{key}");
        let path = path.trim_start_matches('.');
        let default = field
            .get("default")
            .filter(|default| !default.is_object())
            .map(|default| format!("`{default}`"));
        if !field["properties"].is_object() || !about(field).is_empty() {
            *rows +=
                &format!("| `{path}` | {} | {} |\n", default.unwrap_or_default(), about(field));
        }
        // A teacher has the fields of `model`.
        if key != "teacher" {
            field_rows(field, path, rows);
        }
    }
    for branch in ["oneOf", "anyOf"].iter().filter_map(|key| schema[key].as_array()).flatten() {
        let Some(kind) = branch["properties"]["kind"]["const"].as_str() else {
            field_rows(branch, path, rows);
            continue;
        };
        *rows += &format!("| `{path}({kind})` | | {} |\n", about(branch));
        field_rows(branch, &format!("{path}({kind})"), rows);
    }
    for (key, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[key].is_object() && !is_node(&schema[key]) {
            field_rows(&schema[key], &format!("{path}{suffix}"), rows);
        }
    }
}

#[test]
fn the_plan_page_lists_every_field() {
    const HEADER: &str = "| Field | If absent | Meaning |\n|---|---|---|\n";
    let (schema, mut rows) = (parse(Scratch::new().ok("schema").stdout), HEADER.to_owned());
    field_rows(&schema, "", &mut rows);
    rows += &format!("\n## Nodes\n\n{HEADER}");
    let node =
        &schema["properties"]["model"]["properties"]["connector"]["properties"]["graph"]["items"];
    assert!(is_node(node));
    field_rows(node, "", &mut rows);
    assert_current("plan.md", &rows);
}

#[test]
fn the_errors_page_lists_every_code() {
    let scratch = Scratch::new();
    let section = |code: &Code| {
        let explained = parse(scratch.ok(&format!("explain {} --json", code.name())).stdout);
        let text = explained["explanation"].as_str().unwrap();
        assert!(text.len() > 80, "{} has no long text", code.name());
        format!("## `{}`\n\n{}\n\n{text}\n", code.name(), code.meaning())
    };
    assert_current("errors.md", &Vec::from_iter(Code::ALL.iter().map(section)).join("\n"));
}
