//! Inputs and folders that change under a build or a run.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use recipec_data::HeldOut;
use recipec_plan::Problems;
use recipec_store::inputs::Location;
use recipec_store::{Amount, Cache, Environment, Progress};
use serde_json::json;

use crate::conversations::shard;
use crate::corpora::megatron;
use crate::support::{SMALL, Scratch, chat, json_lines, parse, prose, tokens_of};
use crate::training::assert_same_run;

/// More steps than a pipe holds lines, so a run cannot end before its reader goes on.
const STEPS: u64 = 600;

/// Calls `change` after the third step. Returns the exit status and the codes of the errors.
fn while_running(
    scratch: &Scratch,
    line: &str,
    change: impl FnOnce(),
) -> (Option<i32>, Vec<String>) {
    let mut command = scratch.command(&format!("{line} --json"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut events =
        BufReader::new(child.stderr.take().unwrap()).lines().map(|line| parse(line.unwrap()));
    events.find(|event| event["step"] == 3).expect("the run starts");
    change();
    let errors = events.filter(|event| event["severity"] == "error");
    let mut codes = Vec::from_iter(errors.map(|event| event["code"].as_str().unwrap().to_owned()));
    codes.dedup();
    (child.wait().unwrap().code(), codes)
}

/// `plan.json` reads `file`. It saves and stops on each change, and then resumes bit for bit.
fn survives(scratch: &Scratch, file: &str, devices: &str, changes: &[&dyn Fn()]) {
    let (line, content) =
        (|out: &str| format!("run plan.json --devices {devices} --out {out}"), scratch.read(file));
    scratch.ok(&line("whole"));
    for (number, change) in changes.iter().enumerate() {
        let run = format!("run-{number}");
        assert_eq!(
            while_running(scratch, &line(&run), change),
            (Some(1), vec!["changed-input".into()])
        );
        let done = scratch.metric(&run, "step").len();
        assert!(scratch.list(&format!("{run}/checkpoints")).contains(&format!("step-{done}")));
        scratch.write(file, &content);
        scratch.ok(&line(&run));
        assert_same_run(scratch, &run, "whole", STEPS);
        let best = |run: &str| {
            scratch.json(&format!("{run}/checkpoints/step-{STEPS}/state.json"))["position"].clone()
        };
        assert_eq!(best(&run), best("whole"));
    }
}

fn with_tokens(settings: &str) -> Scratch {
    let scratch = Scratch::new();
    for (prefix, lines) in [("tokens", 100), ("held", 4)] {
        megatron(&scratch, prefix, 8, 2, &[prose(lines).bytes().map(i64::from).collect()]);
    }
    scratch.ok(&format!("build gpt --input data=tokens --input validation=held {SMALL} --set train.steps={STEPS} {settings}"));
    scratch
}

#[test]
fn token_files_that_shrink_change_or_vanish_stop_a_run() {
    for devices in ["cpu", "cpu:2"] {
        let scratch = with_tokens("");
        let other = vec![0; scratch.read("tokens.bin").len()];
        let changes: [&dyn Fn(); 3] =
            [&|| scratch.write("tokens.bin", ""), &|| scratch.write("tokens.bin", &other), &|| {
                fs::remove_file(scratch.path("tokens.bin")).unwrap()
            }];
        survives(&scratch, "tokens.bin", devices, &changes[..if devices == "cpu" { 3 } else { 1 }]);
    }
}

#[test]
fn a_measurement_that_was_cut_short_is_made_on_resuming() {
    for (every, devices) in [("null", "cpu"), ("50", "cpu:2")] {
        let scratch = with_tokens(&format!("--set eval.every={every}"));
        survives(&scratch, "held.bin", devices, &[&|| scratch.write("held.bin", "")]);
    }
}

#[test]
fn new_times_or_an_index_that_shrinks_do_not_change_what_is_trained() {
    let scratch = with_tokens("");
    scratch.ok("run plan.json --out whole");
    let touch = || {
        fs::File::open(scratch.path("tokens.bin"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap()
    };
    assert_eq!(while_running(&scratch, "run plan.json --out touched", touch), (Some(0), vec![]));
    assert_same_run(&scratch, "touched", "whole", STEPS);
    let cut = || scratch.write("tokens.idx", "");
    assert_eq!(while_running(&scratch, "run plan.json --out cut", cut), (Some(0), vec![]));
    assert_same_run(&scratch, "cut", "whole", STEPS);
}

fn build_llava(scratch: &Scratch, inputs: &str) {
    scratch.ok(&format!(
        "build llava {inputs} --set layers=1 --set width=8 --set heads=2 --set template=plain --set data.split=100 \
         --set train.global_batch=1 --set train.steps={STEPS}"
    ));
}

#[test]
fn pictures_that_change_or_vanish_stop_a_run_after_a_sampled_scan_too() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/images", "images");
    scratch.write(
        "chats.jsonl",
        json_lines(["wide.png", "tall.png"].map(|name| chat("<image>", name, &[name]))),
    );
    build_llava(
        &scratch,
        "--input data=chats.jsonl --input images=images --set data.scan_samples=1",
    );
    let replace = || scratch.write("images/tall.png", scratch.read("images/plump.png"));
    let remove = || fs::remove_file(scratch.path("images/tall.png")).unwrap();
    survives(&scratch, "images/tall.png", "cpu", &[&replace, &remove]);
}

#[test]
fn a_shard_that_changes_stops_a_run() {
    let scratch = Scratch::new();
    let picture = scratch.read("fixtures/families/images/wide.png");
    let write = |caption: &[u8]| {
        shard(&scratch, "shards/0.tar", &[("a.png", &picture), ("a.txt", caption)])
    };
    write(b"the sea");
    build_llava(&scratch, "--input data=shards");
    survives(&scratch, "shards/0.tar", "cpu", &[&|| write(b"the sky")]);
}

/// Writes a file when a task begins, and again when it ends.
struct Editor<'a> {
    scratch: &'a Scratch,
    file: &'a str,
    contents: [&'a [u8]; 2],
}

impl Progress for Editor<'_> {
    fn begin(&self, _: &str, _: Amount) {
        self.scratch.write(self.file, self.contents[0]);
    }
    fn advance(&self, _: u64) {}
    fn end(&self) {
        self.scratch.write(self.file, self.contents[1]);
    }
}

#[test]
fn a_file_that_is_edited_and_restored_while_it_is_read_is_not_cached() {
    let chats = |word: &str| {
        json_lines((0..30).map(|number| chat(&format!("{word} {number}?"), word, &[])))
    };
    let texts = |word: &str| {
        json_lines((0..30).map(|number| json!({ "text": format!("{word} {number}") })))
    };
    let rows = |shift: u32| {
        String::from_iter(
            ["a,b\n".into()]
                .into_iter()
                .chain((0..30).map(|it| format!("{},{}\n", it % 5, (it + shift) % 3))),
        )
    };
    for (recipe, file, [right, wrong]) in [
        ("gpt --set seq_len=4", "data.jsonl", ["Right", "Wrong"].map(texts)),
        ("finetune", "data.jsonl", ["Right", "Wrong"].map(chats)),
        ("tabular", "data.csv", [0, 1].map(rows)),
    ] {
        let scratch = Scratch::new();
        scratch.write(file, &right);
        let expected = tokens_of(
            &scratch.prepare(&format!("{recipe} --input data={file}")),
            HeldOut::Validation,
        );
        scratch.ok("cache clear");
        let editor =
            Editor { scratch: &scratch, file, contents: [wrong.as_bytes(), right.as_bytes()] };
        let environment =
            Environment { cache: &Cache::at(scratch.path(".cache")), progress: &editor };
        let opened = recipec_compiler::verify(
            &scratch.path("plan.json"),
            &[],
            &[],
            environment,
            recipec_train::open_pickle,
            &mut Problems::default(),
        );
        assert!(
            opened.err().unwrap().iter().any(|problem| problem.code == "changed-input"),
            "{recipe}"
        );
        assert_eq!(tokens_of(&scratch.open_plan(), HeldOut::Validation), expected);
    }
}

#[test]
fn a_renamed_run_goes_on_in_its_folder() {
    let scratch = Scratch::new();
    scratch.build(&format!("--set train.steps={STEPS} --set checkpoint.every=100"));
    scratch.ok("run plan.json --out whole");
    scratch.write("deeper/down/notes.txt", "");
    let rename = || fs::rename(scratch.path("run"), scratch.path("deeper/down/moved")).unwrap();
    assert_eq!(while_running(&scratch, "run plan.json --out run", rename), (Some(0), vec![]));
    assert!(!scratch.path("run").exists());
    assert_same_run(&scratch, "deeper/down/moved", "whole", STEPS);
    scratch.ok("eval deeper/down/moved");
    scratch.ok("run deeper/down/moved --set train.steps=601");

    let remove = || while fs::remove_dir_all(scratch.path("run")).is_err() {};
    assert_eq!(
        while_running(&scratch, "run plan.json --out run", remove),
        (Some(1), vec!["io".into()])
    );
    assert!(!scratch.path("run").exists());
}

#[test]
fn a_checkpoint_stays_while_it_is_read_and_if_it_holds_a_file_of_the_users() {
    let scratch = Scratch::new();
    scratch
        .build("--set checkpoint.every=1 --set checkpoint.keep=1 --set checkpoint.keep_best=false");
    scratch.ok("run plan.json --out run --stop-after 2");
    scratch.ok("export run -o run/checkpoints/step-2/exported");
    scratch.ok("run run --stop-after 4");
    let reading = Location::find(&scratch.path("run")).unwrap();
    scratch.ok("run run --stop-after 6");
    assert_eq!(scratch.list("run/checkpoints"), ["step-2", "step-4", "step-6"]);
    drop(reading);
    scratch.ok("run run");
    assert_eq!(scratch.list("run/checkpoints"), ["step-2", "step-8"]);
}
