//! TensorBoard's event file: protocol buffers in checksummed records.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use recipec_data::files::{self, IoContext};
use recipec_data::layout::TENSORBOARD;
use recipec_plan::Result;

use crate::StepMetrics;
use crate::curves::QUANTITIES;
use crate::metrics::now;

const NAME: [&str; 2] = ["events.out.tfevents.", ".recipec"];

/// A field's number and its wire type, as `event.proto` and `summary.proto` have them.
const WALL_TIME: u8 = 1 << 3 | 1;
const STEP: u8 = 2 << 3;
const FILE_VERSION: u8 = 3 << 3 | 2;
const SUMMARY: u8 = 5 << 3 | 2;
const VALUE: u8 = 1 << 3 | 2;
const TAG: u8 = 1 << 3 | 2;
const SIMPLE_VALUE: u8 = 2 << 3 | 5;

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
        events.write(now(), &nested(FILE_VERSION, b"brain.Event:2"))?;
        Ok(events)
    }

    pub fn append(&mut self, metrics: &StepMetrics) -> Result<()> {
        let curves = QUANTITIES.iter().map(|quantity| (quantity.tag, (quantity.value)(metrics)));
        let others =
            [("loss/test", metrics.test_loss), ("speed/flops_per_s", Some(metrics.flops_per_s))];
        let scalar = |(tag, value): (&str, Option<f64>)| {
            let number = (value? as f32).to_le_bytes();
            Some(nested(
                VALUE,
                &[&nested(TAG, tag.as_bytes())[..], &[SIMPLE_VALUE], &number].concat(),
            ))
        };
        let summary = Vec::from_iter(curves.chain(others).filter_map(scalar).flatten());
        self.write(
            metrics.time,
            &[vec![STEP], varint(metrics.step), nested(SUMMARY, &summary)].concat(),
        )
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().or_cannot("write", &self.path)
    }

    fn write(&mut self, time: f64, fields: &[u8]) -> Result<()> {
        let event = [&[WALL_TIME][..], &time.to_le_bytes(), fields].concat();
        let length = (event.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&record).or_cannot("write", &self.path)
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field][..], &varint(bytes.len() as u64), bytes].concat()
}

fn varint(number: u64) -> Vec<u8> {
    match number {
        ..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], varint(number >> 7)].concat(),
    }
}
