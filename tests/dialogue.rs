//! What of a conversation is read, what is supervised, and what is refused.

use recipec_data::{HeldOut, Prepared};
use serde_json::{Value, json};

use crate::support::{Scratch, chat, json_lines, parse};

/// It has a place for all that a conversation can hold.
pub const FULL: &str = "{% if tools %}[{{ tools | tojson }}]{% endif %}{{ style }}\
    {% for m in messages %}{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:\
    {% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}\
    {% for c in m.tool_calls %}{{ c.id }}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}\
    {{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

/// Builds `finetune` on bytes with the validation data `name`, and gives the plan `template`.
pub fn plan_with(scratch: &Scratch, template: &str, name: &str) {
    scratch.ok(&format!(
        "build finetune --set size=tiny --set seq_len=900 {} --set data.on_bad_sample=skip",
        inputs(scratch, name)
    ));
    scratch.edit("plan.json", |plan| plan["data"]["reader"]["template"] = template.into());
}

/// Each validation sample, with ⟦⟧ around what is supervised and ¶ for the end token.
pub fn shown(Prepared { dataset, .. }: &Prepared) -> Vec<String> {
    let samples = dataset.held_out(HeldOut::Validation, None);
    samples.map(|sample| crate::conversations::shown(&sample.unwrap())).collect()
}

fn inputs(scratch: &Scratch, name: &str) -> String {
    scratch.write("other.jsonl", json_lines([chat("Other?", "Yes.", &[])]));
    format!("--input data=other.jsonl --input validation={name}")
}

fn samples(scratch: &Scratch, template: &str, records: &[Value]) -> Vec<String> {
    scratch
        .write("v.jsonl", json_lines(records.iter().cloned().chain([chat("Last?", "Yes.", &[])])));
    plan_with(scratch, template, "v.jsonl");
    let mut samples = shown(&scratch.open_plan());
    samples.pop();
    samples
}

#[track_caller]
fn refuse(scratch: &Scratch, template: &str, cases: &[(Value, &str)]) {
    let records = cases.iter().map(|(record, _)| record.clone());
    scratch.write("v.jsonl", json_lines(records.chain([chat("Last?", "Yes.", &[])])));
    plan_with(scratch, template, "v.jsonl");
    scratch.edit("plan.json", |plan| plan["data"]["on_bad_sample"] = "error".into());
    let said =
        scratch.fails("check plan.json", &Vec::from_iter(cases.iter().map(|(_, cause)| *cause)));
    assert!((1..=cases.len()).all(|line| said.contains(&format!("v.jsonl:{line}"))), "{said}");
}

fn messages(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({ "role": role, "content": content })).collect()
}

fn with_answer(answer: Value) -> Value {
    json!({ "messages": [{ "role": "user", "content": "Q" }, answer] })
}

fn tool_use() -> [Value; 3] {
    let tool = json!({ "name": "tide", "parameters": {} });
    let openai = |arguments: Value, content: Value| {
        let call =
            json!({ "type": "function", "function": { "name": "tide", "arguments": arguments } });
        json!({ "tools": [{ "type": "function", "function": tool }], "messages": [
            { "role": "user", "content": "Q" },
            { "role": "assistant", "content": content, "tool_calls": [call] },
            { "role": "tool", "content": "noon" },
            { "role": "assistant", "content": "A" },
        ] })
    };
    let call = r#"{"name": "tide", "arguments": {"at": 1.0}}"#;
    let turns = [("human", "Q"), ("function_call", call), ("observation", "noon"), ("gpt", "A")];
    let turns = turns.map(|(from, value)| json!({ "from": from, "value": value }));
    [
        openai(json!({ "at": 1.0 }), Value::Null),
        openai(json!(r#"{"at":1.0}"#), json!("")),
        json!({ "tools": json!([tool]).to_string(), "conversations": turns }),
    ]
}

#[test]
fn calls_are_supervised_in_every_layout_and_results_are_not() {
    let expected = r#"[[{"type": "function", "function": {"name": "tide", "parameters": {}}}]]user:Q¶assistant:⟦tide{"at": 1.0}¶⟧tool:noon¶assistant:⟦A¶⟧"#;
    assert_eq!(samples(&Scratch::new(), FULL, &tool_use()), [expected; 3]);
}

#[test]
fn what_a_template_has_no_place_for_is_refused() {
    let bare =
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{{ eos_token }}{% endfor %}";
    let [with_tools, mut without, _] = tool_use();
    without["tools"].take();
    let cases = [
        (with_tools, "no place for tools"),
        (without, "no place for a tool call"),
        (
            with_answer(json!({ "role": "assistant", "content": "A", "thinking": "Hm" })),
            "no place for reasoning",
        ),
        (json!({ "system": "S", "question": "Q", "answer": "A" }), "no place for a system message"),
    ];
    refuse(&Scratch::new(), bare, &cases);
}

#[test]
fn a_turn_that_is_switched_off_is_read_and_not_supervised() {
    let switches = [
        ("weight", json!(0)),
        ("loss", json!(false)),
        ("train", json!(false)),
        ("loss_weight", json!(0.0)),
        ("masked", json!(true)),
    ];
    let records = switches.map(|(key, value)| {
        let mut turns =
            messages(&[("user", "Q"), ("assistant", "No"), ("user", "R"), ("assistant", "Yes")]);
        turns[1][key] = value;
        json!({ "messages": turns })
    });
    assert_eq!(
        samples(&Scratch::new(), FULL, &records),
        ["user:Q¶assistant:No¶user:R¶assistant:⟦Yes¶⟧"; 5]
    );
}

#[test]
fn what_cannot_be_learned_as_it_stands_is_refused() {
    let answer = |key: &str, value: Value| {
        with_answer(json!({ "role": "assistant", "content": "A", key: value }))
    };
    let cases = [
        (json!({ "prompt": "Q", "chosen": "A", "rejected": "B" }), "preference data"),
        (json!({ "prompt": "Q", "completion": "A", "label": false }), "preference data"),
        (
            json!({ "prompt": "<video>Q", "completion": "A", "videos": ["a.mp4"] }),
            "video and audio",
        ),
        (answer("content", json!([{ "type": "input_audio" }])), "video and audio"),
        (answer("content", json!(" ")), "an answer is empty"),
        (json!({ "instruction": "", "output": "A" }), "a question is empty"),
        (answer("weight", json!(0.5)), "neither 0 nor 1"),
        (answer("weight", json!(0)), "no answer is marked"),
        (answer("rating", json!(1)), "unknown field: `rating`"),
    ];
    let scratch = Scratch::new();
    refuse(&scratch, FULL, &cases);
    scratch.write("v.jsonl", json_lines([cases[1].0.clone(), cases[8].0.clone()]));
    scratch.ok(&format!(
        r#"build finetune {} --set data.fields.ignore=["label","rating"]"#,
        inputs(&scratch, "v.jsonl")
    ));
}

#[test]
fn each_answer_follows_its_own_prompt() {
    let scratch = Scratch::new();
    let mut turns = messages(&[
        ("system", "S"),
        ("user", "Q"),
        ("assistant", "A"),
        ("user", "R"),
        ("assistant", "B"),
    ]);
    let moves_system = "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]\
        {% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}";
    let moves_system = format!(
        "{{% if messages[0].role != 'system' %}}{{% set messages = [{{}}] + messages %}}{{% endif %}}{moves_system}"
    );
    assert_eq!(
        samples(&scratch, &moves_system, &[json!({ "messages": turns })]),
        ["[SQ]⟦A¶⟧", "[Q]A¶[SR]⟦B¶⟧"]
    );

    let opens_thought = "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endfor %}\
        {% if add_generation_prompt %}assistant: <think>{% endif %}";
    turns[2]["content"] = json!("<think>Hm</think>A");
    assert_eq!(
        samples(&scratch, opens_thought, &[json!({ "messages": turns })]),
        [
            "system: S¶user: Q¶assistant: <think>⟦Hm</think>A¶⟧",
            "system: S¶user: Q¶assistant: A¶user: R¶assistant: <think>⟦B¶⟧"
        ]
    );
    let dated = format!("{{{{ strftime_now('%A %-d %B %y') }}}} {FULL}");
    assert!(
        samples(&scratch, &dated, &[chat("Q", "A", &[])])[0]
            .starts_with("Wednesday 1 January 25 user")
    );
}

#[test]
fn every_layout_gives_the_same_sample() {
    let scratch = Scratch::new();
    let turns = [
        ("system", "S"),
        ("user", "H"),
        ("assistant", "I"),
        ("user", "Q\n\nX\n\nY"),
        ("assistant", "A"),
    ];
    let (all, history) = (messages(&turns), json!([["H", "I"]]));
    let typed = turns.map(
        |(role, text)| json!({ "role": role, "content": [{ "type": "text", "value": text }] }),
    );
    let records = [
        json!({ "System": "S", "History": history, "Instruction": "Q", "INPUT": "X", "context": "Y", "Output": "A" }),
        json!({ "system_prompt": "S", "history": history.to_string(), "query": turns[3].1, "response": "A" }),
        json!({ "system": "S", "history": history, "question": "Q", "context": "X\n\nY", "answer": "A" }),
        json!({ "system_prompt": "S", "history": history, "conversations": messages(&turns[3..]) }),
        json!({ "messages": typed }),
        json!({ "messages": all.to_string() }),
        json!({ "messages": Vec::from_iter(all.as_array().unwrap().iter().map(Value::to_string)) }),
        json!({ "conversations": { "from": turns.map(|turn| turn.0), "value": turns.map(|turn| turn.1) } }),
    ];
    let expected = "system:S¶user:H¶assistant:⟦I¶⟧user:Q\n\nX\n\nY¶assistant:⟦A¶⟧";
    assert_eq!(samples(&scratch, FULL, &records), [expected; 8]);
    let completion =
        json!({ "prompt": messages(&turns[..4]), "completion": messages(&turns[4..]) });
    assert_eq!(samples(&scratch, FULL, &[completion]), [expected.replace("⟦I¶⟧", "I¶")]);

    scratch.write("v.csv", format!("Messages\n\"{}\"\n", all.to_string().replace('"', "\"\"")));
    plan_with(&scratch, FULL, "v.csv");
    assert_eq!(shown(&scratch.open_plan()), [expected]);
}

#[test]
fn a_messages_text_stays_text() {
    let text = "<image> and <|endoftext|>";
    assert_eq!(
        samples(&Scratch::new(), FULL, &[chat(text, text, &[])]),
        [format!("user:{text}¶assistant:⟦{text}¶⟧")]
    );
}

#[test]
fn one_prompt_in_a_hundred_may_be_too_long_and_an_epoch_repeats_nothing() {
    let scratch = Scratch::new();
    let write = |long: usize| {
        let question = |n: usize| if n < long { "long ".repeat(40) } else { format!("{n}?") };
        scratch.write("d.jsonl", json_lines((0..100).map(|n| chat(&question(n), "A", &[]))));
    };
    let line = "finetune --input data=d.jsonl --set size=tiny --set seq_len=64 --set data.split=100 \
        --set train.steps=null --set train.epochs=1 --set train.global_batch=64";
    write(2);
    scratch.fails(&format!("build {line}"), &["ends before its answer begins"]);
    write(1);
    let data = &parse(scratch.ok(&format!("explain {line} --json")).stdout)["data"];
    assert_eq!(data["ledger"]["left_out"], json!({ "a sample ends before its answer begins": 1 }));
    scratch.ok(&format!("run {line} --out run"));
    assert_eq!(scratch.metric("run", "tokens")[1], data["tokens"].as_f64().unwrap());
}

#[test]
fn lora_trains_an_end_token_that_the_model_never_learned() {
    let scratch = Scratch::new();
    scratch.write("d.jsonl", json_lines([chat("Say oak.", "oak.", &[])]));
    scratch.copy_folder("fixtures/families/mistral", "model");
    let line =
        "finetune --input model=model --input data=d.jsonl --set data.split=100 --set lora_rank=2";
    let saved = || scratch.json("plan.json")["model"]["lora"]["modules_to_save"].clone();
    let end = scratch.prepare(line).plan.tokenizer().unwrap().special.eos.unwrap() as usize;
    assert_eq!(saved(), json!([]));

    let path = scratch.path("model/model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
    // As in SmolVLM, whose head has learned the token.
    let inputs = &tensors["model.embed_tokens.weight"];
    let twins = inputs.slice_scatter0(&inputs.narrow(0, end + 1, 1).unwrap(), end).unwrap();
    tensors.insert("model.embed_tokens.weight".into(), twins);
    candle_core::safetensors::save(&tensors, &path).unwrap();
    scratch.prepare(line);
    assert_eq!(saved(), json!([]));

    let head = &tensors["lm_head.weight"];
    let blank =
        head.slice_scatter0(&head.narrow(0, 0, 1).unwrap().zeros_like().unwrap(), end).unwrap();
    tensors.insert("lm_head.weight".into(), blank);
    candle_core::safetensors::save(&tensors, path).unwrap();
    scratch.ok(&format!("run {line} --set train.steps=150 --set train.global_batch=1 --set optimizer.lr=2e-2 --out run"));
    let answer =
        parse(scratch.ok("generate run --prompt Say␣oak. --greedy --max-tokens 20 --json").stdout);
    assert_eq!(
        (answer["text"].as_str().map(str::trim), &answer["ending"]),
        (Some("oak."), &json!("end_token"))
    );
    scratch.ok("export run --adapter -o adapter");
    assert_eq!(scratch.json("adapter/adapter_config.json")["modules_to_save"], json!(["lm_head"]));
}

#[test]
fn an_answer_of_code_or_json_is_kept_as_it_is() {
    let scratch = Scratch::new();
    let answer = messages(&[("user", "Hi")]).to_string();
    let record = json!({ "prompt": "Q", "completion": answer });
    assert_eq!(samples(&scratch, FULL, &[record]), [format!("user:Q¶assistant:⟦{answer}¶⟧")]);
    scratch.write("v.csv", "prompt, completion\nQ,\"    return 1\n\"\n");
    plan_with(&scratch, FULL, "v.csv");
    assert_eq!(shown(&scratch.open_plan()), ["user:Q¶assistant:⟦    return 1\n¶⟧"]);

    let cuts = FULL.replace(
        "{{ m.content }}",
        "{{ m.content.split('</think>')[0] }}{{ m.content.split('</think>')[-1] }}",
    );
    refuse(&scratch, &cuts, &[(chat("Q", "a</think>b</think>c", &[]), "no place for")]);
}
