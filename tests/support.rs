//! A scratch folder to run commands in.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use recipec_data::{HeldOut, Prepared};
use recipec_plan::Problems;
use recipec_store::{Cache, Environment, Silent};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A model and a run that take milliseconds.
pub const SMALL: &str = "--set layers=2 --set width=16 --set heads=2 --set seq_len=16 \
                         --set train.steps=8 --set train.global_batch=6";

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn parse(text: impl AsRef<[u8]>) -> Value {
    serde_json::from_slice(text.as_ref()).unwrap()
}

/// Numbered lines, so that no two windows are alike.
pub fn prose(lines: usize) -> String {
    (0..lines).map(|line| format!("Line {line} of the tale, née {}.\n", line * line % 97)).collect()
}

/// Checks a property on so many cases, the same ones each time, and shrinks one that fails.
#[track_caller]
pub fn for_all<S: Strategy>(cases: u32, strategy: S, check: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        max_shrink_iters: 100,
        failure_persistence: None,
        ..Config::default()
    };
    let passes = |case| {
        check(case);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, passes).unwrap_or_else(|failure| panic!("{failure}"));
}

pub struct Scratch {
    folder: TempDir,
    /// Environment variables for its commands. A later one wins.
    pub variables: Vec<(&'static str, String)>,
}

pub struct Output {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Scratch {
    /// It starts with `corpus.txt`, and with `fixtures` as a link to the committed ones.
    pub fn new() -> Self {
        let scratch = Self {
            folder: tempfile::tempdir().unwrap(),
            variables: vec![("HF_HUB_OFFLINE", "1".into())],
        };
        scratch.write("corpus.txt", prose(100));
        std::os::unix::fs::symlink(repository().join("tests/fixtures"), scratch.path("fixtures"))
            .unwrap();
        scratch.share_compiled_components();
        scratch
    }

    /// Compiling the built-ins for each test would take longer than all else that it does.
    fn share_compiled_components(&self) {
        let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compiled-components");
        let own = self.path(&format!(".cache/components-{}", rustix::process::geteuid().as_raw()));
        fs::create_dir_all(&shared).unwrap();
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&own).unwrap();
        std::os::unix::fs::symlink(shared, own.join("modules")).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Makes `name` a symbolic link to `target`. Both are relative to the scratch folder.
    pub fn link(&self, name: &str, target: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(self.path(target), self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Copies the files of a folder, without its subfolders.
    pub fn copy_folder(&self, from: &str, to: &str) {
        for name in self.list(from).iter().filter(|name| self.path(from).join(name).is_file()) {
            self.write(&format!("{to}/{name}"), self.read(&format!("{from}/{name}")));
        }
    }

    pub fn json(&self, name: &str) -> Value {
        parse(self.read(name))
    }

    /// Changes a JSON file in place.
    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        change(&mut value);
        self.write(name, recipec_plan::json::pretty(&value));
    }

    /// Compares all that a command prints with `tests/snapshots/NAME.txt`. `UPDATE_EXPECT=1` rewrites it.
    #[track_caller]
    pub fn snapshot(&self, name: &str, line: &str) {
        let Output { status, stdout, stderr } = self.run(line);
        let built_in = |line: &&str| line.starts_with("note[built-in]");
        let stderr: String = stderr.split_inclusive('\n').filter(|line| !built_in(line)).collect();
        // These go by the machine's speed.
        let is_timed =
            |line: &&str| line.contains("this machine's CPU") || line.contains("GFLOP/s");
        let stdout: String = stdout.split_inclusive('\n').filter(|line| !is_timed(line)).collect();
        let line = Vec::from_iter(line.split_whitespace()).join(" ");
        let text = format!("$ recipec {line}\n{stderr}{stdout}exit status {}\n", status.unwrap());
        expect_test::expect_file![repository().join(format!("tests/snapshots/{name}.txt"))]
            .assert_eq(&text);
    }

    /// Trains `plan.json` in `run` up to step 2, and gives it a rate that no plan builds with.
    pub fn start_diverging(&self) {
        self.ok("run plan.json --out run --stop-after 2");
        self.edit("run/checkpoints/step-2/state.json", |state| {
            state["position"]["schedule"]["peak"] = 1e30.into();
            state["digests"]["position"] =
                recipec_store::digest::of_bytes(state["position"].to_string().as_bytes()).into();
        });
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let children = recipec_store::files::children(&self.path(folder)).unwrap();
        children.iter().map(|child| recipec_store::files::name_of(child)).collect()
    }

    /// Arguments are split at spaces. `␣` is a space within one.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_recipec"));
        command.args(line.split_whitespace().map(|argument| argument.replace('␣', " ")));
        command.current_dir(self.path("")).env("RECIPEC_CACHE", self.path(".cache"));
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            let starts = ["HF_", "HUGGING", "TRANSFORMERS_", "RECIPEC_CACHE_"];
            if starts.iter().any(|start| upper.starts_with(start)) || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.path(".hf"));
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn run(&self, line: &str) -> Output {
        Self::finish(self.command(line))
    }

    /// After some shell commands, such as `ulimit -d 1000`.
    pub fn run_after(&self, preamble: &str, line: &str) -> Output {
        let (recipec, mut shell) = (self.command(line), Command::new("sh"));
        shell
            .args(["-c", &format!(r#"{preamble} && exec "$0" "$@""#)])
            .arg(recipec.get_program())
            .args(recipec.get_args());
        shell
            .current_dir(self.path(""))
            .envs(recipec.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Self::finish(shell)
    }

    fn finish(mut command: Command) -> Output {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Output { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Output {
        let output = self.run(line);
        assert_eq!(output.status, Some(0), "recipec {line}\n{}", output.stderr);
        output
    }

    /// Checks that the command exits with 1, a hint, and each of `expected` on stderr.
    #[track_caller]
    pub fn fails(&self, line: &str, expected: &[&str]) -> String {
        let Output { status, stderr, .. } = self.run(line);
        assert_eq!(status, Some(1), "recipec {line}\n{stderr}");
        for text in expected.iter().chain(&["= hint: "]) {
            assert!(stderr.contains(text), "recipec {line}\nlacks `{text}`:\n{stderr}");
        }
        stderr
    }

    /// Builds `plan.json` for a small model on `corpus.txt`.
    #[track_caller]
    pub fn build(&self, extra: &str) {
        self.ok(&format!("build gpt --input data=corpus.txt {SMALL} {extra}"));
    }

    /// Builds a plan from `arguments`, and opens it as `run` does.
    #[track_caller]
    pub fn prepare(&self, arguments: &str) -> Prepared {
        self.ok(&format!("build {arguments}"));
        self.open_plan()
    }

    #[track_caller]
    pub fn open_plan(&self) -> Prepared {
        let plan = self.path("plan.json");
        self.with_environment(|environment| {
            recipec_compiler::verify(
                &plan,
                &[],
                &[],
                environment,
                recipec_train::open_pickle,
                &mut Problems::default(),
            )
        })
        .unwrap()
    }

    pub fn with_environment<T>(&self, work: impl FnOnce(Environment) -> T) -> T {
        work(Environment { cache: &Cache::at(self.path(".cache")), progress: &Silent })
    }

    /// One field of each line of a run's metrics.
    pub fn metric(&self, run: &str, field: &str) -> Vec<f64> {
        let text = String::from_utf8(self.read(&format!("{run}/metrics.jsonl"))).unwrap();
        text.lines().filter_map(|line| parse(line)[field].as_f64()).collect()
    }
}

pub fn json_lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// A question and its answer, with any pictures.
pub fn chat(question: &str, answer: &str, images: &[&str]) -> Value {
    let messages = [("user", question), ("assistant", answer)]
        .map(|(role, content)| json!({ "role": role, "content": content }));
    json!({ "messages": messages, "images": images })
}

/// All the tokens of a held-out split, in order.
pub fn tokens_of(prepared: &Prepared, part: HeldOut) -> Vec<u32> {
    let samples: Vec<_> = prepared.dataset.held_out(part, None).map(Result::unwrap).collect();
    let labels = samples.iter().flat_map(|sample| sample.labels.iter().flatten());
    samples[0].tokens[..1].iter().chain(labels).copied().collect()
}

#[track_caller]
pub fn assert_close(ours: &[f64], theirs: &[f64], tolerance: f64) {
    assert!(ours.len() == theirs.len() && !ours.is_empty(), "{ours:?} against {theirs:?}");
    for (a, b) in ours.iter().zip(theirs) {
        assert!((a - b).abs() <= tolerance * b.abs(), "{ours:?} against {theirs:?}");
    }
}
