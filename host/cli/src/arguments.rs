//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum, value_parser};
use clap_complete::Shell;
use recipec_plan::overrides::Setting;
use recipec_plan::schema::Dtype;
use recipec_store::inputs::Binding;
use recipec_train::{Devices, Hardware, KernelChoice};

use crate::sandboxing::{Sandboxing, size};

pub const USUAL_MAX_TOKENS: usize = 400;
const FIRST_COMMANDS: [&str; 3] = [
    "build gpt.wasm --input data=corpus.txt",
    "run plan.json --out runs/first",
    "generate runs/first --prompt Once",
];

/// Compiles sandboxed training recipes to validated plans, and runs them.
#[derive(Parser)]
#[command(version, after_help = examples(&FIRST_COMMANDS))]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print results and diagnostics as JSON Lines
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compile a recipe to a plan
    #[command(after_help = examples(&["build tune.yaml", "build gpt --input data=corpus.txt --set layers=6 --set optimizer.lr=1e-3"]))]
    Build(Build),
    /// Validate a plan against its inputs
    #[command(after_help = examples(&["check plan.json --input data=/mnt/corpus.txt"]))]
    Check(Check),
    /// Show what a plan will cost, what a recipe asks for, or what an error's code means
    #[command(after_help = examples(&["explain plan.json", "explain finetune", "explain not-divisible"]))]
    Explain(Explain),
    /// Translate a config of Axolotl or LLaMA-Factory into a settings file
    #[command(after_help = examples(&["import qlora.yml -o tune.yaml", "import sft.yaml -o tune.yaml --gpus 8 --drop use_galore"]))]
    Import(Import),
    /// Show how two plans or runs differ
    #[command(after_help = examples(&["diff runs/first runs/second"]))]
    Diff(Diff),
    /// Train a plan or a recipe, or resume its run
    #[command(after_help = examples(&["run llava.wasm", "run plan.json --out runs/first --devices cuda:0,1", "run runs/first --set train.steps=3000"]))]
    Run(Run),
    /// Download and verify all that a plan needs, and fill the caches
    #[command(after_help = examples(&["fetch plan.json"]))]
    Fetch(Check),
    /// Measure a run or a pretrained model on held-out or other data
    #[command(after_help = examples(&["eval runs/first --best --input data=other.txt", "eval hf:ORG/REPO --input data=test.jsonl --answers 100"]))]
    Eval(Eval),
    /// Continue a prompt, answer, translate or write rows with a run or a pretrained model
    #[command(after_help = examples(&["generate runs/first --prompt Once --top-p 0.9", "generate runs/tune --prompts questions.jsonl --json", "generate runs/llava --image cat.jpg --prompt Describe"]))]
    Generate(Generate),
    /// Write a trained model as a folder that transformers loads
    #[command(after_help = examples(&["export runs/first --best -o my-model"]))]
    Export(Export),
    /// Write a page with the curves and samples of a run, or of several laid over each other
    #[command(after_help = examples(&["report runs/first runs/second -o both.html"]))]
    Report(Report),
    /// List the built-in recipes with their inputs and parameters; `explain` shows one
    #[command(after_help = examples(&["recipes --save components"]))]
    Recipes(Recipes),
    /// Start a recipe or plugin of your own
    #[command(after_help = examples(&["new my-recipe --lang python"]))]
    New(New),
    /// Turn a core WebAssembly module into a component
    #[command(after_help = examples(&["pack module.wasm -o my-recipe.wasm"]))]
    Pack(Pack),
    /// Show the devices and libraries, and test every kernel on them
    #[command(after_help = examples(&["doctor --devices cuda:0"]))]
    Doctor(Doctor),
    /// Show what the cache of prepared data holds, clear it, or share it
    #[command(after_help = examples(&["cache --json", "cache clear"]))]
    Cache { action: Option<CacheAction> },
    /// Print the JSON Schema of a plan
    #[command(after_help = examples(&["schema > plan.schema.json"]))]
    Schema,
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = examples(&["completions bash > ~/.local/share/bash-completion/completions/recipec"]))]
    Completions { shell: Shell },
}

#[derive(Args)]
pub struct Choices {
    /// Bind an input to a file, a folder, a Megatron prefix, a run or hf:ORG/REPO; for a plan, to a copy
    #[arg(long = "input", value_name = "NAME=SOURCE")]
    pub inputs: Vec<Binding>,
    /// Set a recipe parameter (layers=6) or a plan field (optimizer.lr=1e-3); for a plan, only an
    /// execution setting (train.micro_batch=4)
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub settings: Vec<Setting>,
    #[command(flatten)]
    pub links: Links,
}

#[derive(Args)]
pub struct Links {
    /// Let links inside a bound folder lead into this one
    #[arg(long, value_name = "DIR")]
    pub allow_read: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum CacheAction {
    /// Remove all that no command is using
    Clear,
    /// Empty it, and open it to its folder's group from now on
    Share,
}

#[derive(Args)]
pub struct Build {
    /// A settings file in YAML, a component file, or the name of a built-in recipe
    pub recipe: PathBuf,
    /// Where to write the plan
    #[arg(short, long, value_name = "FILE", value_parser = output(), default_value = "plan.json")]
    pub out: PathBuf,
    #[command(flatten)]
    pub choices: Choices,
    #[command(flatten)]
    pub sandboxing: Sandboxing,
}

#[derive(Args)]
pub struct Explain {
    /// A plan, run or settings file; a recipe, which `--input` or `--set` also builds; a model's folder or
    /// hf:ORG/REPO, which needs no weights; or a diagnostic's code
    #[arg(value_name = "PLAN|RECIPE|MODEL|CODE")]
    pub subject: PathBuf,
    /// Give the duration for this GPU, such as h100 or rtx4090 [default: this machine]
    #[arg(long, value_name = "NAME")]
    pub gpu: Option<String>,
    #[command(flatten)]
    pub choices: Choices,
    #[command(flatten)]
    pub sandboxing: Sandboxing,
}

#[derive(Args)]
pub struct Import {
    /// Its paths are relative to the current folder, as they are for that trainer
    #[arg(value_name = "PEER.yml")]
    pub config: PathBuf,
    /// A new settings file
    #[arg(short, long, value_name = "FILE", value_parser = output())]
    pub out: PathBuf,
    /// Do without this key, which cannot be translated
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    pub drop: Vec<String>,
    /// The GPUs that it was run on, since its batch sizes are for each of them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub gpus: u16,
}

#[derive(Args)]
pub struct Diff {
    /// A plan, a run folder or a checkpoint
    pub a: PathBuf,
    /// Another
    pub b: PathBuf,
}

#[derive(Args)]
pub struct New {
    /// A new or empty folder, whose name the project takes
    #[arg(value_name = "NAME")]
    pub folder: PathBuf,
    /// What it is written in
    #[arg(long)]
    pub lang: Language,
    /// Make a plugin instead of a recipe
    #[arg(long)]
    pub plugin: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Language {
    Rust,
    Python,
}

#[derive(Args)]
pub struct Check {
    /// A plan, or a run folder
    pub plan: PathBuf,
    #[command(flatten)]
    pub choices: Choices,
}

#[derive(Args)]
pub struct Run {
    /// A plan, a settings file or recipe to build first, or a run folder to resume
    #[arg(value_name = "PLAN|RECIPE")]
    pub target: PathBuf,
    /// The run folder [default: runs/ and the file's name]
    #[arg(short, long, value_name = "DIR", value_parser = output())]
    pub out: Option<PathBuf>,
    /// Save and exit after this step; the same command without it resumes
    #[arg(long, value_name = "STEP", value_parser = value_parser!(u64).range(1..))]
    pub stop_after: Option<u64>,
    /// Print the time that each op took, at the end; on a GPU this slows the run
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub engine: Engine,
    #[command(flatten)]
    pub choices: Choices,
    #[command(flatten)]
    pub sandboxing: Sandboxing,
}

#[derive(Args)]
pub struct Engine {
    /// Where to compute: auto (the GPUs, else the CPU), cpu, cuda or cuda:0; `run` also takes
    /// cuda:0,1, and cpu:N to rehearse on N ranks
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    devices: Devices,
    /// The fast kernels, or the plain ones that they are tested against
    #[arg(long, default_value = "tuned", value_parser = kernel_choice())]
    kernels: KernelChoice,
}

impl Engine {
    pub fn hardware(&self) -> Hardware {
        Hardware { devices: self.devices.clone(), kernels: self.kernels }
    }
}

#[derive(Args)]
pub struct Doctor {
    /// What to test: auto (the GPUs, else the CPU), cpu, cuda or cuda:0,1
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    pub devices: Devices,
}

#[derive(Args)]
pub struct Checkpoint {
    /// A run folder, for its last checkpoint, or one checkpoint; for `eval` and `generate`, also a
    /// model's folder or hf:ORG/REPO
    pub run: PathBuf,
    /// Take the run's checkpoint with the lowest validation loss
    #[arg(long)]
    pub best: bool,
    /// Where frozen pretrained weights have moved; for `eval`, also moved or other `data` and
    /// `images`, or `source` and `target`
    #[arg(long = "input", value_name = "NAME=SOURCE")]
    pub inputs: Vec<Binding>,
}

/// The model of `eval` and `generate`.
#[derive(Args)]
pub struct Subject {
    #[command(flatten)]
    pub checkpoint: Checkpoint,
    /// Change how data is read (data.fields.text=body); for a pretrained model, also set a
    /// parameter of its recipe (quantize=nf4, template=chatml)
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub settings: Vec<Setting>,
    /// The recipe that would train a pretrained model [default: by the model and the data]
    #[arg(long, value_name = "RECIPE")]
    pub recipe: Option<PathBuf>,
    /// Answer N prompts at once [default: up to 64, as their cache fits in about 2 GiB]
    #[arg(long, value_name = "N")]
    pub batch: Option<NonZeroUsize>,
    #[command(flatten)]
    pub links: Links,
    #[command(flatten)]
    pub engine: Engine,
}

#[derive(Args)]
pub struct Eval {
    #[command(flatten)]
    pub subject: Subject,
    /// Measure the run's test split instead of its validation split
    #[arg(long)]
    pub test: bool,
    /// Measure at most N samples, spread evenly
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub max_samples: Option<u64>,
    /// Also answer N conversations and count the exact answers, or translate only N sources
    #[arg(long, value_name = "N")]
    pub answers: Option<u64>,
    /// The width of the beam search [default: 4 for translations, and greedy for answers]
    #[arg(long, value_name = "N", value_parser = beams())]
    pub beams: Option<usize>,
    /// The most tokens in an answer [default: 400, and for a translation three times its source]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    #[command(flatten)]
    pub sandboxing: Sandboxing,
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    pub checkpoint: Checkpoint,
    /// Write only what LoRA trained, for the peft library, instead of merging it in
    #[arg(long)]
    pub adapter: bool,
    /// The weights' type [default: the source model's; f32 for a fresh model and an adapter]
    #[arg(long, value_parser = dtype())]
    pub dtype: Option<Dtype>,
    /// The most that one file of weights holds
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "5GB", conflicts_with = "adapter")]
    pub shard_size: u64,
    /// A new or empty folder
    #[arg(short, long, value_name = "DIR", value_parser = output())]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Generate {
    #[command(flatten)]
    pub subject: Subject,
    /// A picture to ask about; repeat it for several
    #[arg(long = "image", value_name = "FILE")]
    pub images: Vec<PathBuf>,
    /// The text to continue, the question to answer, or the source to translate
    #[arg(long, default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    pub prompt: String,
    /// Records to answer, or a text file with a prompt on each line; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub prompts: Option<PathBuf>,
    /// The system message, for each conversation that has none
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Hold a conversation, with a message on each line of standard input
    #[arg(long, conflicts_with_all = ["prompt", "prompts"])]
    pub chat: bool,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = USUAL_MAX_TOKENS)]
    pub max_tokens: usize,
    /// Write N rows of CSV, from a model that was trained on a table
    #[arg(long, value_name = "N", conflicts_with_all = ["prompt", "prompts", "system", "chat", "images", "max_tokens", "beams"])]
    pub rows: Option<u64>,
    /// Search with N beams [default: 4 for a translation, unless a way of sampling is given]
    #[arg(long, value_name = "N", value_parser = beams(), conflicts_with_all = ["greedy", "temperature", "top_k", "top_p", "seed"])]
    pub beams: Option<usize>,
    /// Always take the likeliest token
    #[arg(long, conflicts_with_all = ["temperature", "top_k", "top_p", "seed"])]
    pub greedy: bool,
    /// Divides the logits; 0 is greedy [default: 0.8, and 1 for rows]
    #[arg(long, value_name = "T", value_parser = temperature)]
    pub temperature: Option<f64>,
    /// Draw from the K likeliest tokens
    #[arg(long, value_name = "K")]
    pub top_k: Option<NonZeroUsize>,
    /// Draw from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P", value_parser = probability)]
    pub top_p: Option<f64>,
    /// The same seed gives the same text [default: 0]
    #[arg(long)]
    pub seed: Option<u64>,
    #[command(flatten)]
    pub sandboxing: Sandboxing,
}

#[derive(Args)]
pub struct Report {
    /// Run folders
    #[arg(required = true, value_name = "RUN")]
    pub runs: Vec<PathBuf>,
    /// Where to write it [default: report.html in a single run's folder, and otherwise here]
    #[arg(short, long, value_name = "FILE", value_parser = output())]
    pub out: Option<PathBuf>,
}

#[derive(Args)]
pub struct Recipes {
    /// Write their component files to this folder
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
}

#[derive(Args)]
pub struct Pack {
    /// A module built for wasm32-unknown-unknown against recipec's WIT
    pub module: PathBuf,
    /// Where to write the component
    #[arg(short, long, value_name = "FILE", value_parser = output())]
    pub out: PathBuf,
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "recipec", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

fn examples(lines: &[&str]) -> String {
    lines.iter().fold("Examples:".to_owned(), |text, line| format!("{text}\n  recipec {line}"))
}

fn kernel_choice() -> impl TypedValueParser<Value = KernelChoice> {
    PossibleValuesParser::new(["tuned", "portable"])
        .map(|name| if name == "tuned" { KernelChoice::Tuned } else { KernelChoice::Portable })
}

fn dtype() -> impl TypedValueParser<Value = Dtype> {
    PossibleValuesParser::new(["f32", "bf16", "f16"]).map(|name| match &*name {
        "f32" => Dtype::F32,
        "bf16" => Dtype::Bf16,
        _ => Dtype::F16,
    })
}

fn output() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.as_os_str() == "-" {
        true => Err("this cannot go to standard output; write ./- for a file of that name"),
        false => Ok(path),
    })
}

fn beams() -> impl TypedValueParser<Value = usize> {
    value_parser!(u16).range(1..=256).map(usize::from)
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|t: &f64| t.is_finite() && *t >= 0.0)
        .ok_or("expected a number of 0 or more")
}

fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|p| *p > 0.0 && *p <= 1.0)
        .ok_or("expected a number above 0 and at most 1")
}
