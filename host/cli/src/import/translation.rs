//! The settings file that is being written, and what both peers take from transformers' `Trainer`.

use std::path::{Path, PathBuf};

use recipec_plan::wording::counted;
use recipec_plan::{Code, Problem, Result};
use recipec_store::files;
use serde_json::{Value, json};

use super::config::Config;
use crate::settings_file::{Contents, relative};

const PROJECTIONS: [&str; 9] = [
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "qkv_proj",
    "gate_up_proj",
];
/// The fields that recipec reads without being told.
pub(super) const MESSAGES: [&str; 3] = ["messages", "conversations", "conversation"];

pub(super) struct Translation {
    contents: Contents,
    /// Of the new file.
    folder: PathBuf,
    gpus: u64,
    /// As the peer names it.
    model: String,
}

/// Both peers take a name that is no path for a repository.
pub(super) fn is_local(name: &str) -> bool {
    name.starts_with(['.', '/'])
        || name.ends_with('/')
        || name.matches('/').count() > 1
        || Path::new(name).exists()
}

/// For `input`, which has a split of its own unless one is named.
pub(super) fn hub_data(
    input: &str,
    name: &str,
    [revision, subset]: [Option<String>; 2],
    split: &str,
) -> String {
    let split = (input != "data" || split != "train").then(|| split.to_owned());
    let parts = [("@", revision), (",subset=", subset), (",split=", split)];
    let parts = parts.into_iter().filter_map(|(lead, part)| Some(format!("{lead}{}", part?)));
    format!("hf:datasets/{name}{}", String::from_iter(parts))
}

impl Translation {
    pub fn new(folder: &Path, gpus: u64) -> Self {
        Self {
            contents: Contents::default(),
            folder: folder.to_owned(),
            gpus,
            model: String::new(),
        }
    }

    pub fn recipe(&self) -> &str {
        &self.contents.recipe
    }

    pub fn use_recipe(&mut self, name: &str) {
        self.contents.recipe = name.to_owned();
    }

    /// `source` is an `hf:` name, or a path from the current folder.
    pub fn bind(&mut self, input: &str, source: impl Into<String>) {
        self.contents.inputs.push((input.to_owned(), source.into()));
    }

    pub fn bind_model(&mut self, input: &str, name: &str, revision: Option<String>) {
        let revision = revision.map_or(String::new(), |it| format!("@{it}"));
        self.bind(
            input,
            if is_local(name) { name.to_owned() } else { format!("hf:{name}{revision}") },
        );
        if input == "model" {
            self.model = name.to_lowercase();
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.contents.settings.insert(key.to_owned(), value.into());
    }

    pub fn set_some(&mut self, key: &str, value: Option<impl Into<Value>>) {
        value.into_iter().for_each(|value| self.set(key, value));
    }

    /// For what all data sets share. False if another has said otherwise.
    pub fn agree(&mut self, key: &str, value: impl Into<Value>) -> bool {
        let value = value.into();
        *self.contents.settings.entry(key).or_insert(value.clone()) == value
    }

    pub fn remark(&mut self, text: impl Into<String>) {
        self.contents.comments.push(text.into());
    }

    pub fn output(&mut self, config: &mut Config) {
        if let Some(folder) = config.text("output_dir") {
            self.remark(format!("Its `output_dir` is a flag here: --out {folder}"));
        }
    }

    /// The peers keep copies of the families' templates, under names such as `llama3`.
    pub fn template(&mut self, config: &Config, key: &str, name: &str) {
        let family =
            name.split(|letter: char| !letter.is_ascii_alphabetic()).next().unwrap_or(name);
        match name {
            "chatml" | "alpaca" => self.set("template", name),
            "vicuna" | "llava" => self.set("template", "v1"),
            _ if !family.is_empty() && self.model.contains(family) => {
                self.set("template", "model");
                self.remark(format!(
                    "The model's own template stands for `{name}`. If it has none, bind its instruct model as `template`."
                ));
            }
            _ => config
                .refuse(key, format!("`{name}` is not built in, and may not be the model's own")),
        }
    }

    pub fn lora_targets(&mut self, config: &Config, key: &str, names: &[String]) {
        let own = |name: &String| {
            let name = name.trim_start_matches("self_attn.").trim_start_matches("mlp.");
            PROJECTIONS.into_iter().find(|known| *known == name)
        };
        match names.iter().find(|name| own(name).is_none()) {
            Some(other) => config.refuse(key, format!("`{other}` is no usual projection")),
            None => self.set("lora_targets", Value::from_iter(names.iter().filter_map(own))),
        }
    }

    pub fn held_out_share(&mut self, config: &mut Config, key: &str) {
        let share = config.number(key).unwrap_or(0.0);
        let percent = (share * 1e8).round() / 1e6;
        match share {
            0.0 => self.set("data.split", 100),
            0.0..1.0 => self.set("data.split", format!("{},{percent}", 100.0 - percent)),
            _ => config.refuse(key, "recipec holds out a share, not a number of records"),
        }
    }

    /// A peer's batch is for each device.
    pub fn batches(&mut self, micro: u64, for_each_device: u64) {
        self.set("train.global_batch", for_each_device.saturating_mul(self.gpus));
        self.set("train.micro_batch", micro);
        self.remark(format!(
            "The global batch is that of {}; `--gpus` changes this.",
            counted(self.gpus, "GPU")
        ));
    }

    pub fn length(&mut self, config: &mut Config, epochs_key: &str, usual_epochs: f64) {
        let epochs = config.number(epochs_key).unwrap_or(usual_epochs);
        match config.number("max_steps").filter(|&steps| steps > 0.0) {
            Some(steps) => self.set("train.steps", steps as u64),
            None => self.set("train.epochs", epochs),
        }
    }

    /// With `Trainer`'s defaults.
    pub fn optimizer(&mut self, config: &mut Config, kind_key: &str) {
        let kinds = [
            ("adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit", "adamw"),
            ("adamw_8bit adamw_bnb_8bit adamw_torch_8bit paged_adamw_8bit", "adamw8bit"),
            ("muon", "muon"),
        ];
        self.set_some(
            "optimizer.kind",
            config.choice(kind_key, &kinds).filter(|it| *it != "adamw"),
        );
        let mut number = |key, usual| config.number(key).unwrap_or(usual);
        self.set("optimizer.lr", number("learning_rate", 5e-5));
        self.set(
            "optimizer.betas",
            json!([number("adam_beta1", 0.9), number("adam_beta2", 0.999)]),
        );
        self.set("optimizer.eps", number("adam_epsilon", 1e-8));
        self.set("optimizer.weight_decay", number("weight_decay", 0.0));
        self.set("optimizer.clip", Some(number("max_grad_norm", 1.0)).filter(|&norm| norm > 0.0));
        self.set_some("train.seed", config.count("seed"));
    }

    pub fn schedule(
        &mut self,
        config: &mut Config,
        kind_key: &str,
        (usual, usual_warmup): (&str, f64),
    ) {
        let kinds = ["cosine", "linear", "constant", "constant_with_warmup", "inverse_sqrt"]
            .map(|it| (it, it));
        let kind = config.choice(kind_key, &kinds).unwrap_or(usual);
        self.set("optimizer.schedule.kind", kind.trim_end_matches("_with_warmup"));
        match (config.number("warmup_steps"), config.number("warmup_ratio")) {
            _ if kind == "constant" => self.set("optimizer.schedule.warmup_steps", 0),
            (Some(steps @ 1.0..), _) => self.set("optimizer.schedule.warmup_steps", steps as u64),
            (steps, ratio) => {
                let ratio =
                    steps.filter(|&it| it > 0.0).or(ratio).or(steps).unwrap_or(usual_warmup);
                self.set("optimizer.schedule.warmup_ratio", ratio);
            }
        }
        let least = config.number("cosine_min_lr_ratio").filter(|_| kind == "cosine");
        // Of the recipes, only `gpt` has a least rate of its own.
        if least.is_some() || self.recipe() == "gpt" {
            self.set("optimizer.schedule.min_lr_ratio", least);
        }
    }

    /// A share of the run, which they also take there, leaves the recipe's own interval.
    pub fn intervals(&mut self, config: &mut Config) {
        let pairs = [
            ("save_steps", "checkpoint.every"),
            ("eval_steps", "eval.every"),
            ("save_total_limit", "checkpoint.keep"),
        ];
        for (key, own) in pairs {
            self.set_some(own, config.number(key).filter(|&it| it >= 1.0).map(|it| it as u64));
        }
    }

    /// On a GPU, recipec's default is bf16.
    pub fn precision(&mut self, config: &mut Config, is_bf16: bool) {
        match config.flag("fp16") {
            Some(true) if !is_bf16 => config.refuse("fp16", "recipec trains in bf16 or f32"),
            _ if is_bf16 => {}
            _ => self.set("train.precision", "f32"),
        }
    }

    pub fn finish(mut self, peer: &Path, dropped: &[String]) -> Result<Contents> {
        if !self.contents.inputs.iter().any(|(input, _)| input == "data") {
            let problem =
                Problem::error(Code::MissingKey, "the config leaves no data set to train on");
            return Err(problem.at(peer.display()).hint("name one that recipec reads").into());
        }
        for (_, source) in self.contents.inputs.iter_mut().filter(|it| !it.1.starts_with("hf:")) {
            *source = relative(Path::new(source), &self.folder)?;
        }
        self.contents.comments.insert(0, format!("Imported from {}.", files::name_of(peer)));
        self.contents
            .comments
            .extend((!dropped.is_empty()).then(|| format!("Dropped: {}", dropped.join(", "))));
        Ok(self.contents)
    }
}
