//! Draws small data sets, of which some are flawed, damaged, or meant for another recipe.

use rand::Rng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::settings::pick;
use crate::corpora::megatron;
use crate::support::{Scratch, chat, json_lines};

fn words(random: &mut StdRng) -> String {
    let count = if random.random_bool(0.002) { 0 } else { random.random_range(1..5) };
    let word = |_| {
        pick(
            random,
            "the sea née 42 dawn 猫 a is wide. | </s> <|endoftext|> \u{1b}[2J {{x}} \u{feff} \"",
        )
    };
    Vec::from_iter((0..count).map(word)).join(" ")
}

fn conversation(random: &mut StdRng, has_pictures: bool) -> Value {
    let count = if has_pictures { pick(random, "1 1 1 1 0 | 2").parse().unwrap() } else { 0 };
    let mut names: Vec<_> =
        (0..count).map(|_| pick(random, "wide.png tall.png narrow.png plump.png")).collect();
    let question = "<image>\n".repeat(count) + &words(random);
    match random.random_range(0..300) {
        0 => names.push("wide.png"),
        1 => names.fill("gone.png"),
        2 => return json!({ "messages": [] }),
        3..30 if !has_pictures => return json!({ "instruction": question, "output": 7 }),
        _ => {}
    }
    chat(&question, &words(random), &names)
}

fn preference(random: &mut StdRng) -> Value {
    let [prompt, good, bad] = [(); 3].map(|()| words(random));
    match random.random_range(0..300) {
        0 => json!({ "prompt": prompt, "chosen": good }),
        1..3 => json!({ "prompt": prompt, "completion": good, "label": random.random_bool(0.5) }),
        3..50 => {
            json!({ "chosen": format!("Q: {prompt} {good}!"), "rejected": format!("Q: {prompt} {bad}?") })
        }
        50..150 => {
            json!({ "chosen": chat(&prompt, &good, &[])["messages"], "rejected": chat(&prompt, &(bad + "?"), &[])["messages"] })
        }
        _ => json!({ "prompt": prompt, "chosen": good, "rejected": bad + "?" }),
    }
}

fn row(random: &mut StdRng) -> String {
    let size = pick(random, "1 2 -3 2.5 1e3 NA | 1e300 007 9223372036854775807");
    format!(
        "{},{size},{}\n",
        pick(random, "pear fig née | \"a,b\" =1"),
        random.random_range(0..1000)
    )
}

/// Writes a file, or a Megatron pair, and returns its name.
fn file(scratch: &Scratch, stem: &str, recipe: &str, count: usize, random: &mut StdRng) -> String {
    let recipe = if random.random_bool(0.02) {
        pick(random, "gpt finetune preference llava tabular")
    } else {
        recipe
    };
    let (ending, text): (_, String) = match (recipe, random.random_range(0..3)) {
        ("gpt" | "mixtral", 0) => {
            let highest = pick(random, "200 | 70000").parse().unwrap();
            let document = |_| {
                (0..random.random_range(0..30)).map(|_| random.random_range(0..highest)).collect()
            };
            megatron(scratch, stem, 4, 4, &Vec::from_iter((0..count).map(document)));
            return stem.to_owned();
        }
        ("gpt" | "mixtral", 1) => {
            ("jsonl", json_lines((0..count).map(|_| json!({ "text": words(random) }))))
        }
        ("finetune" | "llava" | "molmo", _) => {
            ("jsonl", json_lines((0..count).map(|_| conversation(random, recipe != "finetune"))))
        }
        ("preference", _) => ("jsonl", json_lines((0..count).map(|_| preference(random)))),
        ("tabular", _) => (
            "csv",
            ["kind,size,id\n".to_owned()]
                .into_iter()
                .chain((0..count).map(|_| row(random)))
                .collect(),
        ),
        _ => ("txt", (0..count).map(|_| words(random) + "\n").collect()),
    };
    let mut bytes = if random.random_bool(0.2) {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
    } else {
        text
    }
    .into_bytes();
    let place = random.random_range(0..bytes.len().max(1));
    match random.random_range(0..40) {
        0 => bytes.truncate(place),
        1 => bytes.insert(place, random.random()),
        _ => {}
    }
    scratch.write(&format!("{stem}.{ending}"), bytes);
    format!("{stem}.{ending}")
}

/// The `--input` options for what it wrote.
pub fn draw(scratch: &Scratch, recipe: &str, random: &mut StdRng) -> String {
    let mut inputs = Vec::new();
    for (number, (part, chance)) in
        [("data", 1.0), ("data", 0.15), ("validation", 0.15), ("test", 0.1)].into_iter().enumerate()
    {
        let count = pick(random, "12 20 31 | 0 1 2").parse().unwrap();
        let prefix = if part == "data" { String::new() } else { format!("{part}_") };
        let names = if recipe == "translate" {
            vec![prefix.clone() + "source", prefix + "target"]
        } else {
            vec![part.to_owned()]
        };
        for name in if random.random_bool(chance) { names } else { Vec::new() } {
            inputs.push(format!(
                "--input {name}={}",
                file(scratch, &format!("{name}{number}"), recipe, count, random)
            ));
        }
    }
    if ["llava", "molmo"].contains(&recipe) && random.random_bool(0.97) {
        inputs.push("--input images=fixtures/families/images".to_owned());
    }
    inputs.join(" ")
}
