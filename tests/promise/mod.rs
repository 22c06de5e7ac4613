//! A plan that builds, runs: random recipes, settings and data, valid and not.
//!
//! `RECIPEC_CASES=5000` draws more, and `RECIPEC_CASES=17..18` repeats one.

mod data;
mod graphs;
mod settings;

use std::ops::Range;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rayon::prelude::*;
use recipec_plan::Code;

use crate::support::{Output, Scratch, parse};

fn seeds() -> Range<u64> {
    let text = std::env::var("RECIPEC_CASES").unwrap_or("300".into());
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    first.parse().unwrap()..end.parse().unwrap()
}

fn require(holds: bool, what: &str, Output { status, stderr, .. }: &Output) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{what}, with status {status:?}:\n{stderr}")) }
}

/// Whether the case builds, or how it breaks the promise.
fn try_out(scratch: &Scratch, arguments: &str, seed: u64) -> Result<bool, String> {
    let built = scratch.run(&format!("build {arguments} --json"));
    if built.status != Some(0) {
        let errors: Vec<_> = built
            .stderr
            .lines()
            .filter(|line| line.contains(r#""severity":"error""#))
            .map(parse)
            .collect();
        let is_clear = |error: &serde_json::Value| {
            let code = Code::named(error["code"].as_str().unwrap());
            code.is_some_and(|code| {
                ![Code::Internal, Code::GuestFailed, Code::GuestLimit].contains(&code)
            }) && error["hint"].is_string()
        };
        let is_refusal =
            built.status == Some(1) && !errors.is_empty() && !scratch.path("plan.json").exists();
        return require(is_refusal && errors.iter().all(is_clear), "an unclear refusal", &built)
            .map(|()| false);
    }
    let succeed = |line: &str| {
        let output = scratch.run(line);
        require(output.status == Some(0), &format!("`{line}` failed"), &output)
    };
    let devices = if seed.is_multiple_of(10) { "cpu:2" } else { "cpu" };
    succeed(&format!("run plan.json --out run --stop-after 1 --devices {devices}"))?;
    succeed(&format!("run run --devices {devices}"))?;
    let steps = parse(&built.stdout)["total_steps"].as_u64().unwrap();
    let weights =
        |run: &str| scratch.read(&format!("{run}/checkpoints/step-{steps}/model.safetensors"));
    require(
        scratch.metric("run", "loss").len() as u64 == steps && !weights("run").is_empty(),
        "steps are missing",
        &built,
    )?;
    if seed % 4 == 1 {
        succeed("run plan.json --out unbroken --devices cpu")?;
        require(weights("run") == weights("unbroken"), "resuming changed the weights", &built)?;
    } else if seed % 4 == 2 {
        succeed("explain plan.json")?;
    }
    Ok(true)
}

#[test]
fn what_builds_trains_saves_and_resumes_and_what_does_not_has_a_code() {
    let cache = tempfile::tempdir().unwrap();
    let case = |seed| {
        let (mut scratch, random) = (Scratch::new(), &mut StdRng::seed_from_u64(seed));
        scratch.variables.extend([
            ("RECIPEC_CACHE", cache.path().display().to_string()),
            ("RAYON_NUM_THREADS", "1".into()),
        ]);
        let arguments = settings::draw(&scratch, random);
        try_out(&scratch, &arguments, seed)
            .map_err(|fault| format!("case {seed}: {arguments}\n{fault}"))
    };
    let outcomes: Vec<_> = seeds().into_par_iter().map(case).collect();
    let faults: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.clone().err()).collect();
    let (built, all) =
        (outcomes.iter().filter(|outcome| **outcome == Ok(true)).count(), outcomes.len());
    println!("of {all} cases, {built} built and ran, and {} broke the promise", faults.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(all < 100 || (all / 4..all * 3 / 4).contains(&built), "the cases are lopsided");
}
