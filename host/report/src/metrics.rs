//! `metrics.jsonl`: a line for each optimizer step.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use recipec_plan::Result;
use recipec_store::files::{self, IoContext};
use recipec_store::layout::METRICS;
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
    /// In the first step of a run from pretrained weights: before its update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_val_loss: Option<f64>,
    /// After this step's update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_loss: Option<f64>,
    /// What the objective and the model report besides, by name.
    #[serde(flatten)]
    pub named: BTreeMap<String, f64>,
    /// For each router, each expert's share of the selections.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expert_load: Vec<Vec<f64>>,
}

impl StepMetrics {
    /// Takes what was measured on the validation and on the test split, by name.
    pub fn add_held_out(&mut self, measured: [BTreeMap<String, f64>; 2]) {
        let parts = [("val", &mut self.val_loss), ("test", &mut self.test_loss)];
        for ((part, loss), mut metrics) in parts.into_iter().zip(measured) {
            *loss = metrics.remove("loss");
            self.named
                .extend(metrics.into_iter().map(|(name, value)| (format!("{part}_{name}"), value)));
        }
    }
}

/// From the rows that each expert of each router got.
pub fn expert_load(selections: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let shares = |counts: &Vec<f64>| {
        let all = counts.iter().sum::<f64>().max(1.0);
        counts.iter().map(|count| (1e4 * count / all).round() / 1e4).collect()
    };
    selections.iter().map(shares).collect()
}

/// Seconds since 1970, to the millisecond.
pub fn now() -> f64 {
    UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_millis() as f64 / 1e3)
}

/// The steps that a run has logged. A line that is damaged, or still being written, is left out.
pub fn read_metrics(run: &Path) -> Result<impl Iterator<Item = StepMetrics> + use<>> {
    let path = run.join(METRICS);
    let file = path.is_file().then(|| File::open(&path)).transpose().or_cannot("read", &path)?;
    let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    Ok(lines.map_while(io::Result::ok).filter_map(|line| serde_json::from_slice(&line).ok()))
}

/// Adds the held-out measurements to the line of the last step.
pub fn record_held_out(run: &Path, step: u64, measured: [BTreeMap<String, f64>; 2]) -> Result<()> {
    let Some(mut metrics) = read_metrics(run)?.find(|metrics| metrics.step == step) else {
        return Ok(());
    };
    metrics.add_held_out(measured);
    MetricsLog::resume(run, step - 1)?.append(&metrics)
}

pub(crate) struct MetricsLog {
    path: PathBuf,
    file: File,
}

impl MetricsLog {
    /// Drops the lines after step `done`, which are about to be computed again. The file is
    /// written anew, since the old one may be a hard link to another run's.
    pub fn resume(run: &Path, done: u64) -> Result<Self> {
        let path = run.join(METRICS);
        let old = path.is_file().then(|| File::open(&path)).transpose().or_cannot("read", &path)?;
        let is_later =
            |line: &[u8]| serde_json::from_slice(line).is_ok_and(|m: StepMetrics| m.step > done);
        let file = files::replace_file(&path, |new| {
            let Some(old) = old else { return Ok(()) };
            let (mut old, mut new, mut line) =
                (BufReader::new(old), BufWriter::new(new), Vec::new());
            while old.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") && !is_later(&line)
            {
                new.write_all(&line)?;
                line.clear();
            }
            new.flush()
        })?;
        Ok(Self { file, path })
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
