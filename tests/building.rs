//! `build`, `check` and `recipes` when all is well.

use std::fs;

use crate::support::{SMALL, Scratch, parse};

#[test]
fn the_same_build_gives_the_same_bytes_anywhere() {
    let (first, second) = (Scratch::new(), Scratch::new());
    first.build("");
    let cold = first.read("plan.json");
    first.build("");
    assert_eq!(first.read("plan.json"), cold);

    second.ok("recipes --save saved");
    let absolute = second.path("corpus.txt");
    let output =
        second.ok(&format!("build saved/gpt.wasm --input data={} {SMALL}", absolute.display()));
    assert!(!output.stderr.contains("built-in"));
    assert_eq!(second.read("plan.json"), cold);
}

#[test]
fn a_plan_pins_its_input_by_a_relative_path() {
    let scratch = Scratch::new();
    scratch.write("project/abc.txt", "abc");
    scratch.ok("build gpt --input data=project/abc.txt --set seq_len=2 --set data.split=1 -o project/a/plan.json");
    let source = &scratch.json("project/a/plan.json")["inputs"]["data"][0];
    assert_eq!(source["path"], "../abc.txt");
    assert_eq!(
        source["digest"],
        "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    );
    fs::rename(scratch.path("project"), scratch.path("moved")).unwrap();
    scratch.ok("check moved/a/plan.json");
}

#[test]
fn without_data_the_sample_is_used_and_said_to_be() {
    let output = Scratch::new().ok("build gpt.wasm");
    assert!(
        output.stderr.contains("note[built-in]") && output.stderr.contains("note[embedded-sample]")
    );
}

#[test]
fn sizes_have_the_parameter_counts_of_gpt2() {
    let scratch = Scratch::new();
    for (size, published) in [("small", 124_439_808_u64), ("xl", 1_557_611_200)] {
        let output =
            scratch.ok(&format!("build gpt --json --set size={size} --set vocab_multiple=50257"));
        assert_eq!(parse(output.stdout)["parameters"], published);
    }
}

#[test]
fn json_output_is_json_on_both_streams() {
    let scratch = Scratch::new();
    let output = scratch.ok(&format!("run gpt --json {SMALL}"));
    assert_eq!(parse(output.stdout)["ending"], "finished");
    assert_eq!(output.stderr.lines().map(parse).filter(|line| line["event"] == "step").count(), 8);
    let output = scratch.run("build gpt --json --set layer=1");
    assert!(
        output
            .stderr
            .lines()
            .map(parse)
            .any(|line| line["code"] == "unknown-key" && line["at"] == "layer")
    );
}

#[test]
fn recipes_lists_inputs_and_parameters() {
    let listing = Scratch::new().ok("recipes").stdout;
    assert!(
        ["gpt: ", "    tokenizer ", "    kv_heads ", "[tiny, mini,"]
            .iter()
            .all(|part| listing.contains(part))
    );
}
