//! How ranks start, meet and end.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::Mutex;
use std::thread::{scope, sleep};
use std::time::Duration;

use recipec_plan::Problems;
use recipec_store::{Amount, Cache, Environment, Progress};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::{Scratch, assert_close, prose};
use crate::training::assert_same_run;

const ENDLESS: &str =
    "--set train.steps=100000000 --set checkpoint.every=2 --set checkpoint.keep=2";
const THREE_RANKS: &str = "run plan.json --devices cpu:3 --set parallel.shard=full";

fn spawn(command: &mut Command) -> Child {
    command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

fn signal(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

/// Three ranks that have saved a checkpoint.
struct Training {
    supervisor: Child,
    lines: Lines<BufReader<ChildStderr>>,
}

impl Training {
    fn start(scratch: &Scratch, extra: &str) -> Self {
        let mut supervisor =
            spawn(&mut scratch.command(&format!("{THREE_RANKS} --out run {extra}")));
        let mut lines = BufReader::new(supervisor.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("saved ")));
        Self { supervisor, lines }
    }

    fn process_of(&self, rank: usize) -> u32 {
        let marks =
            [format!("RECIPEC_JOB={}\0", self.supervisor.id()), format!("RECIPEC_RANK={rank}\0")];
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let mut numbers = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_it = |number: &u32| {
            let environment = fs::read(format!("/proc/{number}/environ")).unwrap_or_default();
            marks.iter().all(|mark| String::from_utf8_lossy(&environment).contains(mark))
        };
        numbers.find(is_it).unwrap()
    }

    /// Every rank holds the pipe, so its end shows that none is left.
    fn end(mut self) -> (Option<i32>, String) {
        let said: Vec<_> =
            self.lines.map(Result::unwrap).filter(|line| !line.starts_with("saved ")).collect();
        (self.supervisor.wait().unwrap().code(), said.join("\n"))
    }
}

fn assert_resumes_exactly(scratch: &Scratch) {
    let step = scratch.metric("run", "step").len() as u64 + 3;
    assert!(
        scratch
            .ok(&format!("{THREE_RANKS} --out run --stop-after {step}"))
            .stderr
            .contains("resuming after")
    );
    scratch
        .ok(&format!("{THREE_RANKS} --out whole --stop-after {step} --set checkpoint.every=null"));
    assert_same_run(scratch, "run", "whole", step);
}

#[test]
fn a_rank_that_dies_ends_the_run_which_then_resumes() {
    for (rank, cause, reason) in
        [(2, Signal::KILL, "`train.micro_batch`"), (0, Signal::ALARM, "ended by SIGALRM")]
    {
        let scratch = Scratch::new();
        scratch.build(ENDLESS);
        let training = Training::start(&scratch, "");
        signal(training.process_of(rank), cause);
        let (status, said) = training.end();
        assert_eq!(status, Some(1));
        assert!(
            said.contains(reason) && said.matches(&format!("rank {rank} died")).count() == 1,
            "{said}"
        );
        assert_resumes_exactly(&scratch);
    }
}

#[test]
fn a_rank_that_stalls_ends_the_run_which_then_resumes() {
    for rank in [1, 0] {
        let scratch = Scratch::new();
        scratch.build(ENDLESS);
        let training = Training::start(&scratch, "--set parallel.stall_seconds=4");
        signal(training.process_of(rank), Signal::STOP);
        let (status, said) = training.end();
        assert_eq!(status, Some(1));
        assert!(
            said.contains(&format!("error[stalled]: rank {rank} has not answered for 4 s")),
            "{said}"
        );
        assert_resumes_exactly(&scratch);
    }
}

#[test]
fn a_rank_that_is_alive_but_stuck_is_named() {
    let scratch = Scratch::new();
    scratch.build(ENDLESS);
    scratch.ok("run plan.json --out run --stop-after 2");
    // Reading a pipe that nobody writes to hangs, as a dead file server does.
    let state = scratch.path("run/checkpoints/step-2/state.json");
    fs::remove_file(&state).unwrap();
    assert!(Command::new("mkfifo").arg(state).status().unwrap().success());
    let line = format!("{THREE_RANKS} --out run --set parallel.stall_seconds=4");
    scratch.fails(&line, &["no rank has made progress for 4 s; the others wait for rank 0"]);
}

#[test]
fn ranks_do_not_outlive_their_supervisor() {
    let scratch = Scratch::new();
    scratch.build(ENDLESS);
    let training = Training::start(&scratch, "");
    signal(training.supervisor.id(), Signal::KILL);
    assert_eq!(training.end().0, None);
    assert_resumes_exactly(&scratch);
}

#[test]
fn a_signal_to_any_one_process_saves_a_step_that_all_agree_on() {
    for rank in [None, Some(2)] {
        let scratch = Scratch::new();
        scratch.build(ENDLESS);
        let training = Training::start(&scratch, "");
        signal(
            rank.map_or(training.supervisor.id(), |rank| training.process_of(rank)),
            Signal::USR1,
        );
        assert_eq!(training.end().0, Some(75));
        let steps = scratch.metric("run", "step").len();
        assert!(scratch.list("run/checkpoints").contains(&format!("step-{steps}")));
        assert_resumes_exactly(&scratch);
    }
}

#[test]
fn a_failure_of_all_ranks_is_told_once() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.start_diverging();
    let said = scratch.fails(&format!("{THREE_RANKS} --out run"), &["error[non-finite]"]);
    assert_eq!(said.matches("error[").count(), 1, "{said}");
    scratch.build("--set train.seed=1");
    let said = scratch.fails(&format!("{THREE_RANKS} --out run"), &["error[different-run]"]);
    assert_eq!(said.matches("error[").count(), 1, "{said}");
}

#[test]
fn running_out_of_memory_names_the_setting() {
    let scratch = Scratch::new();
    scratch.build(
        "--set width=256 --set seq_len=512 --set train.global_batch=80 --set train.micro_batch=80",
    );
    for devices in ["cpu", "cpu:2"] {
        let output = scratch
            .run_after("ulimit -d 400000", &format!("run plan.json --out run --devices {devices}"));
        let said = output.stderr;
        assert_eq!(output.status, Some(1), "{said}");
        assert!(
            said.contains("error[out-of-memory]") && said.contains("`train.micro_batch`"),
            "{said}"
        );
    }
}

/// One of two ranks, with the variables that `srun` sets.
fn launched(scratch: &Scratch, rank: usize, extra: &str) -> Child {
    let mut command = scratch.command(&format!("run plan.json --out run --devices cpu {extra}"));
    command.envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, rank.to_string())));
    spawn(
        command.envs(["SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"].map(|name| (name, "2"))),
    )
}

fn outcome(rank: Child) -> (Option<i32>, String) {
    let output = rank.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_rendezvous_is_on_loopback_and_ignores_strangers() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out alone");
    let first = launched(&scratch, 0, "");
    while !scratch.path("run/.rendezvous").exists() {
        sleep(Duration::from_millis(10));
    }
    assert_eq!(scratch.path("run/.rendezvous").metadata().unwrap().permissions().mode() & 0o077, 0);
    let port = scratch.json("run/.rendezvous")["port"].as_u64().unwrap() as u16;
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    assert!(sockets.contains(&format!("0100007F:{port:04X} 00000000:0000 0A")));

    let [_silent, mut guesser] = [(); 2].map(|()| TcpStream::connect(("127.0.0.1", port)).unwrap());
    writeln!(
        guesser,
        "{}",
        json!({ "secret": "0", "rank": 1, "connection": 0, "ranks": 2, "fingerprint": "" })
    )
    .unwrap();
    assert_eq!(guesser.read(&mut [0]).unwrap(), 0);
    assert_eq!(outcome(launched(&scratch, 1, "")), (Some(0), String::new()));
    assert_eq!(outcome(first).0, Some(0));
    assert_close(&scratch.metric("run", "loss"), &scratch.metric("alone", "loss"), 1e-5);
    assert!(!scratch.path("run/.rendezvous").exists());
}

#[test]
fn ranks_without_a_local_rank_join_and_half_a_rank_is_refused() {
    let mut scratch = Scratch::new();
    scratch.build("");
    let line = "run plan.json --out run --devices cpu --json";
    let ranks = ["1", "0"]
        .map(|rank| spawn(scratch.command(line).envs([("RANK", rank), ("WORLD_SIZE", "2")])));
    let [second, first] = ranks.map(outcome);
    assert!(first.0 == Some(0) && first.1.contains(r#""ranks":2"#), "{first:?}");
    assert_eq!(second, (Some(0), String::new()));

    scratch.variables.push(("RANK", "1".into()));
    scratch.fails("run plan.json --out other", &["RANK=1", "but not WORLD_SIZE"]);
    assert!(!scratch.path("other").exists());
}

#[test]
fn a_signal_before_the_first_step_gives_the_status_of_an_interruption() {
    let scratch = Scratch::new();
    scratch.build("");
    let first = launched(&scratch, 0, "");
    while !scratch.path("run/.rendezvous").exists() {
        sleep(Duration::from_millis(10));
    }
    kill_process(Pid::from_child(&first), Signal::USR1).unwrap();
    assert_eq!(outcome(first).0, Some(75));
}

#[test]
fn a_rank_of_another_plan_is_refused_and_an_absent_one_is_named() {
    let scratch = Scratch::new();
    scratch.build("");
    for rank in [launched(&scratch, 0, ""), launched(&scratch, 1, "--set train.steps=9")] {
        let (status, said) = outcome(rank);
        assert!(status == Some(1) && said.contains("rank 1 was refused"), "{said}");
    }
    let (status, said) = outcome(launched(&scratch, 0, "--set parallel.stall_seconds=2"));
    assert!(status == Some(1) && said.contains("of the 2 ranks did not join: 1"), "{said}");
}

#[test]
fn ranks_on_a_cold_cache_do_its_work_once() {
    #[derive(Default)]
    struct Tasks(Mutex<Vec<String>>);

    impl Progress for Tasks {
        fn begin(&self, task: &str, _: Amount) {
            self.0.lock().unwrap().push(task.to_owned());
        }
        fn advance(&self, _: u64) {}
        fn end(&self) {}
    }

    let scratch = Scratch::new();
    // Large and old enough for its digest to be remembered.
    scratch.write("corpus.txt", prose(150_000));
    fs::File::open(scratch.path("corpus.txt"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    scratch.build("");
    let (cache, tasks, plan) =
        (Cache::at(scratch.path("cold")), Tasks::default(), scratch.path("plan.json"));
    let environment = Environment { cache: &cache, progress: &tasks };
    let verify = || {
        recipec_compiler::verify(
            &plan,
            &[],
            &[],
            environment,
            recipec_train::open_pickle,
            &mut Problems::default(),
        )
        .map(drop)
        .unwrap()
    };
    scope(|scope| (0..4).for_each(|_| _ = scope.spawn(verify)));
    assert_eq!(*tasks.0.lock().unwrap(), ["verifying corpus.txt", "tokenizing"]);
}

#[test]
fn doctor_compares_every_kernel() {
    let found = crate::support::parse(Scratch::new().ok("doctor --devices cpu --json").stdout);
    let checks = found["devices"][0]["checks"].as_array().unwrap();
    assert!(checks.len() > 30 && checks.iter().all(|check| check["passed"] == true));
    assert!(checks.iter().any(|check| check["disagreement"].as_f64().unwrap() > 0.0));
}
