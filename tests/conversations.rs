//! Reading conversations in each format, and the templates.

use recipec_data::{HeldOut, Sample};
use serde_json::{Value, json};

use crate::families::CONVERSATIONS;
use crate::support::Scratch;

fn samples(scratch: &Scratch, arguments: &str) -> Vec<Sample> {
    let dataset = scratch.prepare(&format!("llava {arguments}")).dataset;
    dataset.held_out(HeldOut::Validation, None).map(Result::unwrap).collect()
}

/// The text that the bytes tokenizer gives the model, with ⟦⟧ around what is supervised.
pub fn shown(sample: &Sample) -> String {
    let ids = sample.tokens.iter().copied().chain(*sample.labels.last().unwrap());
    let supervised = [false].into_iter().chain(sample.labels.iter().map(Option::is_some));
    let text = |(id, is_supervised): (u32, bool)| {
        let text = match id {
            256 => '¶',
            257 => '▣',
            byte => char::from(byte as u8),
        };
        if is_supervised { format!("⟦{text}⟧") } else { text.to_string() }
    };
    ids.zip(supervised)
        .map(text)
        .collect::<String>()
        .replace("⟧⟦", "")
        .replace(&"▣".repeat(16), "▣")
}

pub fn shard(scratch: &Scratch, name: &str, members: &[(&str, &[u8])]) {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, *bytes).unwrap();
    }
    scratch.write(name, archive.into_inner().unwrap());
}

fn with_picture() -> (Scratch, Vec<u8>) {
    let scratch = Scratch::new();
    let picture = scratch.read("fixtures/families/images/wide.png");
    // The format is told by content, not by name.
    scratch.write("pictures/sub/a.jpg", &picture);
    (scratch, picture)
}

fn exchange(question: &str, answer: Value) -> Value {
    json!([{ "from": "human", "value": question }, { "from": "gpt", "value": answer }])
}

#[test]
fn every_format_gives_the_same_sample() {
    let (scratch, picture) = with_picture();
    let turns = exchange("<image>\nHow many?", json!(2));
    let typed = json!([{ "type": "image_url", "image_url": { "url": "sub\\a.jpg" } }, { "type": "text", "text": "How many?" }]);
    let absolute = scratch.path("pictures/sub/a.jpg");
    scratch.write(
        "llava.json",
        format!("{:#}", json!([{ "image": "sub/a.jpg", "conversations": turns }])),
    );
    scratch.write(
        "absolute.jsonl",
        json!({ "images": [absolute], "conversations": turns }).to_string(),
    );
    scratch.write("typed.jsonl", json!({ "messages": [{ "role": "User", "content": typed }, { "role": "assistant", "content": "2" }] }).to_string());
    scratch.write(
        "mapped.jsonl",
        json!({ "file": "sub/a.jpg", "qa": ["How many?", "2"] }).to_string(),
    );
    let turns = turns.to_string();
    shard(
        &scratch,
        "bare/0.tar",
        &[("k.1/._a.png", b"hidden"), ("k.1/a.png", &picture), ("k.1/a.json", turns.as_bytes())],
    );
    scratch.write("bare/0_stats.json", "{}");
    shard(
        &scratch,
        "energon/s-01.tar",
        &[("b.jpg", &picture), ("b.json", turns.as_bytes()), ("left-out.jpg", b"")],
    );
    scratch.write(
        "energon/.nv-meta/split.yaml",
        "split_parts:\n  train: [\"s-{01..02}.tar\"]\nexclude: [s-02.tar, s-01.tar/left-out]\n",
    );
    scratch.write(
        "energon/.nv-meta/dataset.yaml",
        "field_map:\n  image: png,jpg\n  context: json[0][value]\n  answers: json[1][value]\n",
    );

    let read = |source: &str| {
        samples(
            &scratch,
            &format!("--input images=pictures --set template=v1 --input validation={source}"),
        )
    };
    let first = read("llava.json");
    assert!(
        shown(&first[0]).ends_with("user's questions. USER: ▣\nHow many? ASSISTANT:⟦ 2¶⟧"),
        "{}",
        shown(&first[0])
    );
    for source in ["absolute.jsonl", "typed.jsonl", "bare", "bare/0.tar", "energon"] {
        assert!(read(source) == first, "{source}");
    }
    let mapped = "--input data=mapped.jsonl --set data.allow_overlap=true --set data.fields.image=file --set data.fields.context=qa[0] --set data.fields.answers=qa[1]";
    assert!(read(&format!("mapped.jsonl {mapped}")) == first);
}

#[test]
fn templates_supervise_each_answer_and_its_end() {
    let (scratch, _) = with_picture();
    let turns = [
        ("gpt", "Hello."),
        ("human", "Is it red?\n<image>"),
        ("gpt", "red"),
        ("human", "Sure?"),
        ("gpt", " Yes. "),
        ("human", "Bye"),
    ];
    let turns = turns.map(|(from, value)| json!({ "from": from, "value": value }));
    scratch.write(
        "long.jsonl",
        json!({ "system": "Be brief.", "image": "sub/a.jpg", "conversations": turns }).to_string(),
    );
    scratch.write(
        "caption.jsonl",
        json!({ "image": "sub/a.jpg", "caption": "A red sea.\n" }).to_string(),
    );
    let read = |rest: &str| {
        shown(&samples(&scratch, &format!("--input images=pictures --input validation={rest}"))[0])
    };
    assert_eq!(
        read("long.jsonl --set template=v1"),
        "Be brief. ASSISTANT: Hello.¶USER: ▣\nIs it red? ASSISTANT:⟦ red¶⟧USER: Sure? ASSISTANT:⟦ Yes.¶⟧"
    );
    assert_eq!(read("caption.jsonl --set template=plain"), "▣⟦A red sea.\n⟧");
    scratch.fails(
        "build llava --input images=pictures --input validation=long.jsonl",
        &["one question and one answer"],
    );
    scratch.fails("build llava --set template=model", &["error[bad-template]"]);
}

/// The supervised text of each sample, under a template written for the LLaVA fixture.
fn answers(scratch: &Scratch, template: &str) -> Vec<String> {
    scratch.write("model/chat_template.jinja", template);
    let dataset = scratch.prepare(&format!("llava --input model=model {CONVERSATIONS}")).dataset;
    let labels = |sample: Sample| sample.labels.into_iter().flatten().collect::<Vec<_>>();
    dataset
        .held_out(HeldOut::Validation, None)
        .map(|sample| dataset.codec().decode(&labels(sample.unwrap())).unwrap())
        .collect()
}

#[test]
fn a_models_own_template_is_completed_or_refused() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/llava-clip", "model");
    let each = |body: &str| {
        format!(
            "{{% for m in messages %}}{{{{ m.role }}}}: {body}{{% endfor %}}{{{{ 'assistant: ' if add_generation_prompt }}}}"
        )
    };
    let without_end = each("{% generation %}{{ m.content }} {% endgeneration %}");
    let blind_to_parts = each("{{ m.content if m.content is string else m.content[-1].text }}</s>");
    for template in [without_end, blind_to_parts] {
        assert_eq!(answers(&scratch, &template)[2], "March is the third.</s>", "{template}");
    }
    for (body, expected) in [
        ("{{ m.content.split(',')[-1] }}</s>", "no place for"),
        ("{{ m.content if m.role == 'assistant' }}</s>", "leaves questions out"),
    ] {
        scratch.write("model/chat_template.jinja", each(body));
        scratch.fails(&format!("build llava --input model=model {CONVERSATIONS}"), &[expected]);
    }
}

#[test]
fn records_that_would_be_half_read_are_refused() {
    let (scratch, _) = with_picture();
    let parts = "--input vision=fixtures/families/clip --input language=fixtures/families/llama";
    for (record, expected) in [
        (json!({ "file_name": "sub/a.jpg", "caption": "A sea." }), "`file_name`"),
        (json!({ "image": "sub/a.jpg", "caption": " " }), "a caption is empty"),
        (json!({ "question": ["What?", "Why?"], "answer": "Sea" }), "differ in number: 2 and 1"),
        (json!({ "question": "What?", "answer": "Sea" }), "nothing would learn"),
    ] {
        scratch.write("one.jsonl", record.to_string());
        scratch.fails(&format!("build llava {parts} --input data=one.jsonl --input images=pictures --set data.split=100"), &[expected]);
    }
}

#[test]
fn a_template_that_never_ends_is_stopped() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/llava-clip", "model");
    scratch.write(
        "model/chat_template.jinja",
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    );
    scratch.fails("build llava --input model=model", &["error[bad-template]", "fuel"]);
}

#[test]
fn bad_samples_are_found_at_build_and_can_be_skipped() {
    let (scratch, picture) = with_picture();
    scratch.write("pictures/cut.png", &picture[..200]);
    let record = |image: &str, question: &str| {
        json!({ "image": image, "conversations": exchange(question, json!("Yes")) }).to_string()
    };
    let records = [
        record("sub/a.jpg", "<image>"),
        record("gone.png", "<image>"),
        record("cut.png", "<image>"),
        record("../corpus.txt", "<image>"),
        record("sub/a.jpg", "<image><image>"),
        record("", &"Long? ".repeat(100)),
    ];
    scratch.write("bad.jsonl", records.join("\n"));
    let arguments = "--input data=bad.jsonl --input validation=bad.jsonl --set data.allow_overlap=true --input images=pictures --set seq_len=300";
    let expected = [
        "is missing: `gone.png`",
        "bad.jsonl:2",
        "cannot be used: `cut.png`",
        "outside its folder",
        "differ in number",
        "before its answer",
    ];
    scratch.fails(&format!("build llava {arguments}"), &expected);
    assert_eq!(samples(&scratch, &format!("{arguments} --set data.on_bad_sample=skip")).len(), 1);
    scratch.fails("build llava --set seq_len=10", &["cuts through a picture"]);
    scratch.fails("build llava --input data=bad.jsonl", &["--input images=FOLDER"]);

    scratch.write("pictures/unused.png", "not named by a record");
    scratch.ok("check plan.json");
    scratch.write("pictures/sub/a.jpg", scratch.read("fixtures/families/images/tall.png"));
    scratch.fails("check plan.json", &["error[changed-input]", "inputs.images"]);
}

#[test]
fn energon_splits_are_used_and_python_loaders_are_not() {
    let (scratch, picture) = with_picture();
    for part in ["train", "val"] {
        shard(
            &scratch,
            &format!("e/{part}.tar"),
            &[("a.jpg", &picture), ("a.txt", part.as_bytes())],
        );
    }
    scratch.write(
        "e/.nv-meta/split.yaml",
        "split_parts: {train: [train.tar], val: [val.tar], test: []}\n",
    );
    scratch.write("e/.nv-meta/dataset.yaml", "sample_loader: sample_loader.py:sample_loader\n");
    scratch.fails("build llava --input data=e", &["is Python", "data.fields.caption"]);
    let validation =
        samples(&scratch, "--input data=e --set data.fields.caption=txt --set template=plain");
    assert_eq!(validation.iter().map(shown).collect::<Vec<_>>(), ["▣⟦val\n⟧"]);
    scratch.write("e/val.tar", &scratch.read("e/val.tar")[..700]);
    scratch.fails("build llava --input data=e --set data.fields.caption=txt", &["val.tar"]);
}
