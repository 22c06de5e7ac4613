//! TensorBoard's event file: protocol buffers in checksummed records.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use recipec_plan::Result;
use recipec_store::files::{self, IoContext};
use recipec_store::layout::TENSORBOARD;

use crate::StepMetrics;
use crate::curves::{QUANTITIES, VALIDATION_TAG, tag_of};
use crate::metrics::now;

const NAME: [&str; 2] = ["events.out.tfevents.", ".recipec"];

/// The fields that are used of `event.proto` and `summary.proto`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub(crate) struct Events {
    path: PathBuf,
    file: BufWriter<File>,
}

impl Events {
    /// Replaces the run's earlier files, which may hold steps that are to be taken again. A running
    /// TensorBoard goes on to a file only if its name sorts later.
    pub fn replace(run: &Path) -> Result<Self> {
        let folder = run.join(TENSORBOARD);
        fs::create_dir_all(&folder).or_cannot("write", &folder)?;
        for old in files::children(&folder)? {
            let name = files::name_of(&old);
            if name.starts_with(NAME[0]) && name.ends_with(NAME[1]) {
                fs::remove_file(&old).or_cannot("remove", &old)?;
            }
        }
        let path = folder.join(format!("{}{:.3}{}", NAME[0], now(), NAME[1]));
        let mut events =
            Self { file: BufWriter::new(File::create_new(&path).or_cannot("write", &path)?), path };
        let file_version = Some("brain.Event:2".to_owned());
        events.write(&Event { wall_time: now(), file_version, ..Event::default() })?;
        Ok(events)
    }

    pub fn append(&mut self, metrics: &StepMetrics) -> Result<()> {
        let curves = QUANTITIES.iter().map(|quantity| (quantity.tag, (quantity.value)(metrics)));
        let others =
            [("loss/test", metrics.test_loss), ("speed/flops_per_s", Some(metrics.flops_per_s))];
        let known = curves.chain(others).filter_map(|(tag, value)| Some((tag.to_owned(), value?)));
        let named = metrics.named.iter().map(|(name, &value)| (tag_of(name), value));
        let scalar = |(tag, value): (String, f64)| Scalar { tag, simple_value: Some(value as f32) };
        if let Some(loss) = metrics.initial_val_loss {
            let summary = Some(Summary { values: vec![scalar((VALIDATION_TAG.to_owned(), loss))] });
            self.write(&Event { wall_time: metrics.time, summary, ..Event::default() })?;
        }
        let summary = Some(Summary { values: known.chain(named).map(scalar).collect() });
        self.write(&Event {
            wall_time: metrics.time,
            step: metrics.step,
            file_version: None,
            summary,
        })
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().or_cannot("write", &self.path)
    }

    fn write(&mut self, event: &Event) -> Result<()> {
        let event = event.encode_to_vec();
        let length = (event.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&record).or_cannot("write", &self.path)
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
