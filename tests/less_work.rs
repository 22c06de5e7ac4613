//! What saves time or memory, and must change no number.

use std::fs;

use crate::families::{CONVERSATIONS, arguments};
use crate::support::{SMALL, Scratch, assert_close, parse};

fn features_bytes(scratch: &Scratch) -> u64 {
    let usage = parse(scratch.ok("cache --json").stdout);
    usage["kinds"]["features"]["bytes"].as_u64().unwrap_or(0)
}

#[test]
fn a_frozen_towers_features_are_cached_and_change_no_bit() {
    let settings = "--set train.steps=6 --set train.global_batch=2 --set train.micro_batch=2 --set data.split=100";
    let stage_1 =
        format!("llava --input model=fixtures/families/llava-clip {CONVERSATIONS} --set stage=1");
    let deep_stack = format!(
        "llava --input model=fixtures/families/vision-qwen3_vl {CONVERSATIONS} --set train.precision=bf16"
    );
    for recipe in [stage_1, deep_stack] {
        let mut scratch = Scratch::new();
        let line = |out: &str| format!("run {recipe} {settings} --out {out}");
        scratch.ok(&line("whole"));
        let size = features_bytes(&scratch);
        scratch.ok(&line("warm"));
        assert!(size > 0 && features_bytes(&scratch) == size);

        scratch.ok(&format!("{} --stop-after 3", line("emptied")));
        scratch.ok("cache clear");
        scratch.ok(&line("emptied"));
        let folder = parse(scratch.ok("cache --json").stdout)["cache"].as_str().unwrap().to_owned();
        let entry =
            fs::read_dir(scratch.path(&folder).join("features")).unwrap().next().unwrap().unwrap();
        for file in fs::read_dir(entry.path()).unwrap().map(|it| it.unwrap().path()) {
            let mut bytes = fs::read(&file).unwrap();
            bytes.iter_mut().skip(50).take(4).for_each(|byte| *byte ^= 0x40);
            fs::write(file, &bytes[..bytes.len().saturating_sub(1)]).unwrap();
        }
        scratch.ok(&line("damaged"));

        scratch.ok("cache clear");
        scratch.variables.push(("RECIPEC_CACHE_LIMIT", "1KB".into()));
        scratch.ok(&line("without"));
        assert_eq!(features_bytes(&scratch), 0);
        for run in ["warm", "emptied", "damaged", "without"] {
            assert_eq!(
                scratch.metric(run, "grad_norm"),
                scratch.metric("whole", "grad_norm"),
                "{run}"
            );
        }
    }
}

#[test]
fn frozen_bf16_weights_stay_so() {
    let mut scratch = Scratch::new();
    // Each thread that multiplies keeps a megabyte, which must be small beside the weights.
    scratch.variables = vec![("RAYON_NUM_THREADS", "1".into())];
    scratch.ok(&format!("run gpt {SMALL} --set width=512 --set train.steps=1 --out base"));
    scratch.ok("export base -o model --dtype bf16");
    let line =
        "run gpt --input model=model --set lora_rank=2 --set train.steps=2 --set seq_len=16 --json";
    let live_bytes = |flags: &str| {
        let output = scratch.ok(&format!("{line} {flags}")).stderr;
        output.lines().find_map(|line| parse(line)["live_bytes"].as_u64()).unwrap()
    };
    let compact = live_bytes("--out compact");
    let saved = live_bytes("--out portable --kernels portable") - compact;
    assert!(saved > scratch.read("model/model.safetensors").len() as u64 * 3 / 4, "{saved}");
    let explained = parse(scratch.ok(&line.replace("run gpt", "explain gpt")).stdout);
    let weights = |device: &str| explained["memory_bytes"][device]["weights"].as_f64().unwrap();
    assert!(weights("cpu") < 1.1 * weights("gpu"));
    scratch.ok("export base -o wide --dtype f32");
    let with_teacher = |teacher: &str| {
        let line = format!("{} --input teacher={teacher}", line.replace("run gpt", "explain gpt"));
        let costs = parse(scratch.ok(&line).stdout);
        let added = costs["memory_bytes"]["cpu"]["weights"].as_f64().unwrap() - weights("cpu");
        added / costs["teacher_parameters"].as_f64().unwrap()
    };
    assert!(with_teacher("model") < 2.2 && with_teacher("wide") == 4.0);
    assert_eq!(with_teacher("base"), 4.0);

    scratch.ok("run gpt --input model=model --set train.steps=1 --set seq_len=16 --out tuned");
    let weights_from = |model: &str| {
        let line = line
            .replace("run gpt --input model=model", &format!("explain gpt --input model={model}"));
        parse(scratch.ok(&line).stdout)["memory_bytes"]["cpu"]["weights"].clone()
    };
    assert_eq!(weights_from("tuned"), weights_from("wide"));
    assert_close(
        &scratch.metric("compact", "grad_norm"),
        &scratch.metric("portable", "grad_norm"),
        1e-5,
    );
}

#[test]
fn between_steps_the_blocks_hold_no_gradient() {
    let mut scratch = Scratch::new();
    scratch.variables = vec![("RAYON_NUM_THREADS", "2".into())];
    let recipe = format!("gpt {SMALL} --set width=512 --set train.steps=2 --json");
    let output = scratch.ok(&format!("run {recipe} --out run")).stderr;
    let live_bytes = output.lines().find_map(|line| parse(line)["live_bytes"].as_f64()).unwrap();
    let parameters = parse(scratch.ok(&format!("explain {recipe}")).stdout)["parameters"].clone();
    let copies = live_bytes / 4.0 / parameters.as_f64().unwrap();
    assert!((3.0..3.5).contains(&copies), "{copies}");

    scratch.ok(&format!("run {recipe} --set train.micro_batch=2 --out accumulated"));
    scratch.ok(&format!("run {recipe} --devices cpu:2 --set parallel.shard=full --out kept"));
    for run in ["run", "accumulated"] {
        assert_close(&scratch.metric(run, "grad_norm"), &scratch.metric("kept", "grad_norm"), 1e-4);
    }
}

#[test]
fn in_f32_avx2_gives_the_bits_of_wider_vectors() {
    let mut scratch = Scratch::new();
    let line = |out: &str| {
        format!("run {} --set train.steps=2 --out {out}", arguments("qwen3_5_text", "qwen3_5_text"))
    };
    scratch.ok(&line("native"));
    for (isa, tolerance) in [("avx2", 0.0), ("baseline", 1e-4)] {
        scratch.variables = vec![("RECIPEC_MAX_ISA", isa.into())];
        scratch.ok(&line(isa));
        assert_close(
            &scratch.metric(isa, "grad_norm"),
            &scratch.metric("native", "grad_norm"),
            tolerance,
        );
    }
    scratch.variables = vec![("RECIPEC_MAX_ISA", "sse".into())];
    scratch.fails(&line("other"), &["not an instruction set", "`avx2`"]);
}
