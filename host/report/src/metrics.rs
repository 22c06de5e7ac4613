//! `metrics.jsonl`: a line for each optimizer step.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use recipec_data::files::IoContext;
use recipec_plan::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepMetrics {
    /// Counted from 1.
    pub step: u64,
    /// Before this step's update.
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    pub lr: f64,
    /// Trained on so far.
    pub tokens: u64,
    /// Of this step, with its wait for data and without validation or saving.
    pub tokens_per_s: f64,
    /// Over all ranks, of the matrix products and attention, without any recomputation.
    pub flops_per_s: f64,
    /// The seconds that the first rank waited for this step's samples.
    pub data_wait_s: f64,
    /// When the step ended, in seconds since 1970.
    pub time: f64,
    /// After this step's update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_loss: Option<f64>,
    #[serde(flatten)]
    pub routing: Option<Routing>,
}

/// How evenly the experts were used in a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    /// Before it is weighted. An even load gives `top_k`.
    pub balance_loss: f64,
    /// For each block, each expert's share of the selections.
    pub expert_load: Vec<Vec<f64>>,
}

impl Routing {
    pub fn new<'a>(balance_loss: f64, selections: impl Iterator<Item = &'a [f64]>) -> Self {
        let shares = |counts: &[f64]| {
            counts
                .iter()
                .map(|count| (1e4 * count / counts.iter().sum::<f64>().max(1.0)).round() / 1e4)
                .collect()
        };
        Self { balance_loss, expert_load: selections.map(shares).collect() }
    }
}

/// Seconds since 1970, to the millisecond.
pub fn now() -> f64 {
    UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_millis() as f64 / 1e3)
}

/// The steps that a run has logged. A line that is damaged, or still being written, is left out.
pub fn read_metrics(run: &Path) -> Result<impl Iterator<Item = StepMetrics> + use<>> {
    let path = run.join(recipec_data::layout::METRICS);
    let file = path.is_file().then(|| File::open(&path)).transpose().or_cannot("read", &path)?;
    let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    Ok(lines.map_while(io::Result::ok).filter_map(|line| serde_json::from_slice(&line).ok()))
}

pub(crate) struct MetricsLog {
    path: PathBuf,
    file: File,
}

impl MetricsLog {
    /// Drops the lines after step `done`, which are about to be computed again.
    pub fn resume(path: PathBuf, done: u64) -> Result<Self> {
        let open = || -> io::Result<File> {
            let file = OpenOptions::new().read(true).append(true).create(true).open(&path)?;
            let (mut reader, mut line, mut kept) = (BufReader::new(&file), Vec::new(), 0);
            let is_later = |line: &[u8]| {
                serde_json::from_slice(line).is_ok_and(|m: StepMetrics| m.step > done)
            };
            while reader.read_until(b'\n', &mut line)? > 0
                && line.ends_with(b"\n")
                && !is_later(&line)
            {
                kept += line.len() as u64;
                line.clear();
            }
            file.set_len(kept)?;
            Ok(file)
        };
        Ok(Self { file: open().or_cannot("write", &path)?, path })
    }

    pub fn append(&mut self, metrics: &StepMetrics) -> Result<()> {
        let line = format!("{}\n", serde_json::json!(metrics));
        self.file.write_all(line.as_bytes()).or_cannot("write", &self.path)
    }

    /// A checkpoint must not reach the disk before the lines that lead up to it.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().or_cannot("write", &self.path)
    }
}
