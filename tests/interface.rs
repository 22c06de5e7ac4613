//! Every name that a script could use with an earlier release still exists.

use std::collections::BTreeSet;

use recipec_plan::{Code, json};
use serde_json::Value;

use crate::compatibility::with_release;
use crate::support::{Scratch, parse};

/// They run on the released files.
const COMMANDS_WITH_RESULTS: [&str; 12] = [
    "build gpt -o built.json",
    "check gpt.json",
    "check absent.json",
    "explain io",
    "explain llava.json",
    "run run",
    "run mixtral.json",
    "run translate.json",
    "diff run runs/mixtral",
    "eval runs/translate",
    "generate run --max-tokens 1",
    "export run -o exported",
];

type Names = BTreeSet<String>;

fn add_flags(scratch: &Scratch, names: &mut Names) {
    let help = scratch.ok("--help").stdout;
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let lines = lines.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    for command in lines.filter_map(|line| line.split_whitespace().next()) {
        for line in scratch.ok(&format!("help {command}")).stdout.lines() {
            let flags = line.split_whitespace().take_while(|word| word.starts_with('-'));
            names.extend(flags.map(|flag| format!("{command} {}", flag.trim_end_matches(','))));
        }
    }
}

/// Each field, and each choice of a value.
fn add_schema(schema: &Value, path: &str, names: &mut Names) {
    names.insert(path.to_owned());
    names.extend(json::choices(schema).iter().map(|choice| format!("{path}={choice}")));
    for (key, field) in schema["properties"].as_object().into_iter().flatten() {
        add_schema(field, &format!("{path}.{key}"), names);
    }
    let branches = ["oneOf", "anyOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    for inner in branches.chain([&schema["items"], &schema["additionalProperties"]]) {
        if inner.is_object() {
            add_schema(inner, path, names);
        }
    }
}

fn add_keys(value: &Value, path: &str, names: &mut Names) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        names.insert(format!("{path}.{key}"));
        // What differs is a plan's own text.
        if !path.ends_with("differences") {
            add_keys(inner, &format!("{path}.{key}"), names);
        }
    }
    value.as_array().into_iter().flatten().for_each(|item| add_keys(item, path, names));
}

/// With `--nocapture` it prints today's names, for the next release to keep.
#[test]
fn no_released_name_is_gone() {
    let (scratch, mut names) = (with_release(), Names::new());
    add_flags(&scratch, &mut names);
    names.extend(Code::ALL.iter().map(|code| format!("code {}", code.name())));
    add_schema(&parse(scratch.ok("schema").stdout), "plan", &mut names);
    for manifest in scratch.ok("recipes --json").stdout.lines().map(parse) {
        let recipe = manifest["name"].as_str().unwrap();
        add_schema(&manifest["parameters"], &format!("{recipe} parameters"), &mut names);
        let inputs = manifest["inputs"].as_array().unwrap().iter();
        names.extend(inputs.map(|input| format!("{recipe} input {}", input["name"])));
    }
    for line in COMMANDS_WITH_RESULTS {
        let (output, command) =
            (scratch.run(&format!("{line} --json")), line.split(' ').next().unwrap());
        for value in (output.stdout + &output.stderr).lines().map(parse) {
            let usual = if value["severity"].is_string() { "diagnostic" } else { command };
            let kind = value["event"].as_str().unwrap_or(usual);
            add_keys(&value, &format!("json {kind}"), &mut names);
        }
    }
    names.iter().for_each(|name| println!("{name}"));

    let released = String::from_utf8(scratch.read("names.txt")).unwrap();
    let gone = Vec::from_iter(released.lines().filter(|name| !names.contains(*name)));
    assert!(released.lines().count() > 500 && gone.is_empty(), "{gone:#?}");
}
