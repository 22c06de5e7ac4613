//! What a run tells its caller.

use std::path::Path;

use recipec_plan::Problem;
use recipec_plan::estimate::Execution;
use recipec_report::{Answer, StepMetrics};
use serde::Serialize;

use crate::ProfileRow;

/// Told of a run's progress.
pub trait Observer {
    fn problem(&self, problem: &Problem);
    fn started(&self, start: &Start);
    fn stepped(&self, metrics: &StepMetrics);
    fn saved(&self, checkpoint: &Path);
}

#[derive(Clone, Debug, Serialize)]
pub struct Start {
    /// Steps that were done before this process began.
    pub resumed_at: u64,
    pub last_step: u64,
    pub total_steps: u64,
    /// Of each rank.
    pub threads: usize,
    /// `CPU`, or the first rank's GPU.
    pub device: String,
    #[serde(flatten)]
    pub execution: Execution,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finished,
    /// By `eval.patience`.
    StoppedEarly,
    /// By `--stop-after`.
    Stopped,
    Interrupted,
}

#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub ending: Ending,
    /// Steps that were done before this process began.
    pub resumed_at: u64,
    pub step: u64,
    pub total_steps: u64,
    /// The path of that step's checkpoint, for display.
    pub checkpoint: String,
    /// The last step's metrics, unless their file is lost.
    pub metrics: Option<StepMetrics>,
    /// Before the first step, if the run began with pretrained weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_val_loss: Option<f64>,
    /// What `eval.answers` asks for, once the run is complete.
    #[serde(skip)]
    pub answers: Vec<Answer>,
    /// Of the steps that this process took, if it was asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<ProfileRow>,
}
