//! Kills, failed writes, the best checkpoint and early stopping.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use recipec_plan::random::Key;
use recipec_store::files::{TEMPORARY_PREFIX, children, name_of};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{SMALL, Scratch, assert_close, parse};
use crate::training::assert_same_run;

fn assert_whole(path: &Path, allows_temporaries: bool) {
    let name = name_of(path);
    if name.starts_with(TEMPORARY_PREFIX) {
        assert!(allows_temporaries, "{} is left", path.display());
    } else if path.is_dir() {
        assert!(!name.starts_with("damaged"));
        assert!(!name.starts_with("step-") || children(path).unwrap().len() >= 4);
        children(path).unwrap().iter().for_each(|child| assert_whole(child, allows_temporaries));
    } else if name.ends_with(".json") {
        parse(std::fs::read(path).unwrap());
    } else if name.ends_with(".safetensors") {
        safetensors::SafeTensors::deserialize(&std::fs::read(path).unwrap()).unwrap();
    } else if name.ends_with(".html") {
        assert!(std::fs::read_to_string(path).unwrap().ends_with("</html>"));
    }
}

/// Ranks end a moment after the process that started them.
fn wait_for_lock(run: &Path) {
    std::fs::File::open(run.join(".lock")).iter().for_each(|lock| lock.lock().unwrap());
}

/// `RECIPEC_KILLS` sets how many.
fn survives_kills(devices: &str) {
    let wanted: usize = std::env::var("RECIPEC_KILLS").map_or(12, |count| count.parse().unwrap());
    let adapted = "--input model=fixtures/families/llama --set lora_rank=2 --set lora_dropout=0.1";
    let pairs = "preference --input data=fixtures/objectives/pairs.jsonl --set data.split=3,2 --set template=molmo --set train.global_batch=2";
    let recipes = [
        format!("gpt --input data=corpus.txt {SMALL} --set dropout=0.1"),
        format!(
            "gpt {SMALL} --input teacher=fixtures/families/llama --set optimizer.kind=adamw8bit"
        ),
        format!("{pairs} {adapted} --set quantize=nf4 --set loss=kto"),
        format!("{pairs} --input model=fixtures/families/llama --set optimizer.kind=muon"),
    ];
    recipes.iter().for_each(|recipe| kill_runs_of(recipe, devices, wanted.div_ceil(recipes.len())));
}

fn kill_runs_of(recipe: &str, devices: &str, wanted: usize) {
    let scratch = Scratch::new();
    // Saving takes most of the time, so most kills fall within it.
    scratch.ok(&format!("build {recipe} --set train.steps=30 --set eval.every=4 --set eval.max_samples=8 --set checkpoint.every=1 --set checkpoint.keep=2"));
    let line = |out: &str| format!("run plan.json --devices {devices} --out {out}");
    let started = Instant::now();
    scratch.ok(&line("whole"));
    let (mut length, mut draws) = (
        started.elapsed(),
        (0..).map(|draw| Key::new(draw).named(devices).named(recipe).bits() % 1000),
    );
    let (mut kills, mut runs) = (0, 0);
    while kills < wanted {
        runs += 1;
        let run = format!("run-{runs}");
        for _ in 0..3.min(wanted - kills) {
            let mut child = scratch
                .command(&line(&run))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(Duration::from_secs_f64(
                length.as_secs_f64() * draws.next().unwrap() as f64 / 1000.0,
            ));
            child.kill().unwrap();
            let status = child.wait().unwrap().code();
            assert!(status.is_none_or(|status| status == 0));
            kills += usize::from(status.is_none());
            // It follows the machine's load, so that most kills still come before the end.
            length = length.mul_f64(if status.is_none() { 1.05 } else { 0.8 });
            wait_for_lock(&scratch.path(&run));
            assert_whole(&scratch.path(&run), true);
        }
        scratch.ok(&line(&run));
        assert_same_run(&scratch, &run, "whole", 30);
        assert_whole(&scratch.path(&run), false);
        for folder in ["", "/checkpoints"] {
            let [ours, theirs] =
                [&*run, "whole"].map(|run| scratch.list(&format!("{run}{folder}")));
            assert_eq!(ours, theirs);
        }
    }
    println!("{kills} kills of {runs} runs on {devices}");
}

#[test]
fn kills_of_one_rank_change_no_bit() {
    survives_kills("cpu");
}

#[test]
fn kills_of_two_ranks_change_no_bit() {
    survives_kills("cpu:2");
}

/// After each 2,000 steps of a long run: the KiB that it has allocated, and its peak resident KiB.
fn memory_over_20_000_steps(variables: &[(&str, &str)]) -> Vec<[u64; 2]> {
    let scratch = Scratch::new();
    scratch.build(
        "--set dropout=0.1 --set train.steps=25000 --set eval.every=100 --set checkpoint.every=100",
    );
    // From here on the report has its full size.
    scratch.ok("run plan.json --out run --stop-after 2400");
    let mut command = scratch.command("run plan.json --out run --json");
    command.envs(variables.iter().copied()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let status = format!("/proc/{}/status", child.id());
    let measured = |event: serde_json::Value| {
        let step: u64 = event["checkpoint"].as_str()?.rsplit_once("step-")?.1.parse().ok()?;
        step.is_multiple_of(2000).then(|| {
            let text = std::fs::read_to_string(&status).unwrap();
            let peak = text.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
            [event["live_bytes"].as_u64().unwrap() / 1024, peak.parse().unwrap()]
        })
    };
    let events =
        BufReader::new(child.stderr.take().unwrap()).lines().map(|line| parse(line.unwrap()));
    let sizes = Vec::from_iter(events.filter_map(measured));
    assert!(child.wait().unwrap().success() && sizes.len() == 11, "{sizes:?}");
    println!("live and peak KiB after each 2,000 steps: {sizes:?}");
    sizes
}

#[test]
#[ignore = "it needs Linux, and half a minute"]
fn live_memory_stays_flat_under_the_defaults() {
    let sizes = memory_over_20_000_steps(&[]);
    // A leak of 60 bytes a step would exceed it.
    assert!(sizes[0][0] > 0 && sizes[10][0] <= sizes[0][0] + 1024, "{sizes:?}");
}

#[test]
#[ignore = "it needs Linux, and half a minute"]
fn resident_memory_stays_flat_on_one_thread() {
    // Huge pages, and work that moves between threads' heaps, add megabytes of free memory at any moment.
    let sizes =
        memory_over_20_000_steps(&[("MIMALLOC_ALLOW_THP", "0"), ("RAYON_NUM_THREADS", "1")]);
    // A leak of 250 bytes a step would exceed it.
    assert!(sizes[10][1] <= sizes[0][1] + 4096, "{sizes:?}");
}

#[test]
fn a_failed_write_leaves_what_was_there_and_nothing_else() {
    let scratch = Scratch::new();
    scratch.build("--set width=64");
    scratch.ok("run plan.json --out whole");
    scratch.ok("run plan.json --out run --stop-after 3");
    let plan = scratch.read("plan.json");
    scratch.write("other.txt", crate::support::prose(9000));
    for (blocks, line) in [
        (1, "build gpt --input data=corpus.txt"),
        (100, "build gpt --input data=other.txt"),
        (1, "run plan.json --out run"),
        (400, "run plan.json --out run"),
        (400, "export run -o exported"),
        (1, "report run"),
    ] {
        let failed = scratch.run_after(&format!("ulimit -f {blocks}"), line);
        assert!(
            failed.status == Some(1) && failed.stderr.contains("error[io]"),
            "{line}\n{}",
            failed.stderr
        );
        assert!(scratch.read("plan.json") == plan && !scratch.path("exported").exists());
        assert!(!scratch.list("").concat().contains(TEMPORARY_PREFIX));
        assert_whole(&scratch.path("run"), false);
    }
    scratch.ok("run plan.json --out run");
    assert_same_run(&scratch, "run", "whole", 8);
    scratch.ok("build gpt --input data=other.txt");
}

#[test]
#[allow(unsafe_code)]
fn each_stopping_signal_saves_but_a_hang_up_under_nohup_does_not() {
    let scratch = Scratch::new();
    scratch.build("--set train.steps=100000000");
    let usual = [Signal::INT, Signal::TERM, Signal::USR1, Signal::HUP]
        .map(|signal| (signal, libc::SIG_DFL));
    for (signal, on_hang_up) in usual.into_iter().chain([(Signal::HUP, libc::SIG_IGN)]) {
        let mut command = scratch.command("run plan.json --out run --json");
        // SAFETY: `signal` may be called between a fork and an exec.
        unsafe {
            command.pre_exec(move || {
                libc::signal(libc::SIGHUP, on_hang_up);
                Ok(())
            })
        };
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let events =
            BufReader::new(child.stderr.take().unwrap()).lines().map(|line| parse(line.unwrap()));
        let mut steps = events.filter_map(|event| event["step"].as_u64());
        let mut last = steps.next();
        kill_process(Pid::from_child(&child), signal).unwrap();
        if on_hang_up == libc::SIG_IGN {
            // More than the pipe can have held.
            last = Some(steps.nth(1000).expect("the run goes on"));
            kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        }
        let last = steps.last().or(last).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(75));
        assert!(scratch.list("run/checkpoints").contains(&format!("step-{last}")));
    }
}

#[test]
fn an_export_clears_what_a_killed_one_left_and_nothing_else() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out run");
    let [dead, live] = ["dead", "live"].map(|name| format!("{TEMPORARY_PREFIX}{name}"));
    for folder in [&*dead, &live, ".tmp-notes"] {
        scratch.write(&format!("models/{folder}/model.safetensors"), "half");
    }
    let lock = std::fs::File::open(scratch.path("models").join(&live)).unwrap();
    lock.lock().unwrap();
    scratch.ok("export run -o models/whole");
    assert_eq!(scratch.list("models"), [&*live, ".tmp-notes", "whole"]);
}

#[test]
fn a_run_keeps_the_checkpoint_that_another_starts_from() {
    let scratch = Scratch::new();
    scratch
        .build("--set checkpoint.every=1 --set checkpoint.keep=1 --set checkpoint.keep_best=false");
    let tuning =
        "gpt --input model=base --input data=corpus.txt --set lora_rank=2 --set train.steps=2";
    scratch.ok("run plan.json --out base --stop-after 2");
    scratch.ok(&format!("run {tuning} --out tuned"));
    scratch.ok("run base --stop-after 4");
    scratch.ok(&format!("build {tuning} -o later.json"));
    scratch.ok("run base --stop-after 6");
    scratch.ok(&format!("explain {tuning}"));
    scratch.ok("run base");
    assert_eq!(scratch.list("base/checkpoints"), ["step-2", "step-4", "step-8"]);
    scratch.ok("generate tuned --max-tokens 2");
    scratch.ok("run later.json");
    assert!(
        scratch.ok(&format!("run {tuning} --out tuned")).stdout.starts_with("already finished")
    );
}

#[test]
fn a_damaged_line_of_metrics_hides_no_other() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out run");
    let mut metrics = scratch.read("run/metrics.jsonl");
    metrics[3] = 0xff;
    scratch.write("run/metrics.jsonl", metrics);
    assert_eq!(parse(scratch.ok("run run --json").stdout)["metrics"]["step"], 8);
}

#[test]
fn a_changed_position_is_damage() {
    let scratch = Scratch::new();
    scratch.build("--set checkpoint.every=2");
    scratch.ok("run plan.json --out run --stop-after 4");
    scratch.edit("run/checkpoints/step-4/state.json", |state| {
        state["position"]["samples"] = 25.into()
    });
    let said = scratch.ok("run run").stderr;
    assert!(said.contains("step-4/state.json") && said.contains("resuming after step 2"), "{said}");
}

/// Its validation text is unlike its training text, so the loss soon rises.
fn overfitting(extra: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("other.txt", "The quick brown fox; JUMPS over a lazy dog!\n".repeat(3));
    scratch.build(&format!(
        "--input validation=other.txt --input test=other.txt --set optimizer.lr=0.02 --set train.steps=60 \
         --set eval.every=2 --set checkpoint.keep=1 {extra}"
    ));
    scratch
}

fn best_of(scratch: &Scratch, run: &str) -> (usize, f64) {
    let losses = scratch.metric(run, "val_loss").into_iter().enumerate();
    losses.map(|(index, loss)| (2 * index + 2, loss)).min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
}

#[test]
fn the_best_checkpoint_stays_and_can_be_asked_for() {
    let scratch = overfitting("");
    scratch.ok("run plan.json --out run --stop-after 41");
    scratch.ok("run run");
    let (step, loss) = best_of(&scratch, "run");
    let mut expected = [format!("step-{step}"), "step-60".to_owned()];
    expected.sort();
    assert!(step < 41 && scratch.list("run/checkpoints") == expected);
    assert_eq!(parse(scratch.ok("eval run --best --json").stdout)["loss"], loss);
    assert!(parse(scratch.ok("eval run --json").stdout)["loss"].as_f64().unwrap() > loss);

    scratch.ok("run plan.json --out latest --set checkpoint.keep_best=false");
    assert_eq!(scratch.list("latest/checkpoints"), ["step-60"]);
    scratch
        .fails("generate latest --best", &[&format!("the best step, {step}, has no checkpoint")]);
}

#[test]
fn the_best_checkpoint_is_measured_again_on_other_samples() {
    for devices in ["cpu", "cpu:2"] {
        let scratch = overfitting("");
        scratch.ok(&format!("run plan.json --out run --devices {devices}"));
        let best = || {
            parse(scratch.ok("eval run --best --max-samples 5 --json").stdout)["loss"]
                .as_f64()
                .unwrap()
        };
        let loss = best();
        for length in ["", "--set train.steps=62"] {
            scratch.ok(&format!("run run --devices {devices} --set eval.max_samples=5 {length}"));
            assert_eq!(best(), loss);
        }
        let stated = scratch.json("run/checkpoints/step-62/state.json")["position"]["best"].clone();
        assert_close(&[stated["val_loss"].as_f64().unwrap()], &[loss], 1e-6);
        assert!(scratch.path(&format!("run/checkpoints/step-{}/keep", stated["step"])).exists());
    }
}

#[test]
fn a_run_stops_when_its_patience_ends_wherever_it_was_interrupted() {
    let scratch = overfitting("--set eval.patience=3");
    let said = scratch.ok("run plan.json --out whole").stdout;
    let last = best_of(&scratch, "whole").0 + 6;
    assert!(
        said.starts_with(&format!("stopped early at step {last} of 60"))
            && said.contains("test loss"),
        "{said}"
    );
    scratch.ok(&format!("run plan.json --out parts --stop-after {}", last - 3));
    scratch.ok("run parts");
    assert_same_run(&scratch, "parts", "whole", last as u64);
    assert!(scratch.ok("run parts").stdout.starts_with("already stopped early"));
    assert!(
        scratch.ok("run parts --set eval.patience=null").stdout.starts_with("finished at step 60")
    );
    scratch.fails("check plan.json --set eval.every=null", &["error[no-effect]", "eval.patience"]);
}
