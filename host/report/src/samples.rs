//! `samples.json`: what the report shows of the data, kept so that it needs no data later.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::codecs::jpeg::JpegEncoder;
use image::{Rgb, RgbImage, imageops};
use recipec_data::{HeldOut, Passage, Prepared, Sample, Tile};
use recipec_plan::schema::ImageProcessor;
use recipec_plan::{Code, Problem, Result};
use recipec_store::{files, layout};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const TRAINING_SAMPLES: usize = 4;
const ANSWERS: usize = 12;
const TILES: usize = 5;
const TILE_SIDE: u32 = 160;
const MOST_BYTES: u64 = 64 << 20;

/// An answer or a translation beside the data's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub place: String,
    /// The record's own.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub id: Value,
    /// The last thing asked, or the source.
    #[serde(default)]
    pub question: String,
    pub expected: String,
    pub given: String,
    /// Whether `given` ran out of room before it ended.
    #[serde(default, rename = "cut")]
    pub is_cut: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Samples {
    training: Vec<Pictured<Shown>>,
    answers: Vec<Pictured<Answer>>,
}

#[derive(Serialize, Deserialize)]
struct Shown {
    source: Option<String>,
    passages: Vec<Passage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    verdict: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Pictured<T> {
    /// JPEG files in base 64.
    pictures: Vec<String>,
    #[serde(flatten)]
    text: T,
}

impl Samples {
    pub fn of(Prepared { plan, dataset, .. }: &Prepared) -> Result<Self> {
        let processor = plan.processor()?;
        let show = |sample: Sample| {
            let preview = dataset.preview_of(plan, &sample)?.shortened();
            let text = Shown {
                source: preview.source,
                passages: preview.passages,
                verdict: preview.verdict.map(str::to_owned),
            };
            Ok(Pictured { pictures: pictures(&sample, processor), text })
        };
        let samples = dataset.first_samples().take(TRAINING_SAMPLES);
        let training = samples.map(|sample| show(sample?)).collect::<Result<_>>()?;
        // Training tells of bad samples when it meets them itself.
        dataset.forget_late_faults();
        Ok(Self { training, answers: Vec::new() })
    }

    /// `answers` are those to the plan's validation questions, in order.
    pub fn add_answers(
        &mut self,
        Prepared { plan, dataset, .. }: &Prepared,
        answers: &[Answer],
    ) -> Result<()> {
        let questions = dataset.questions(HeldOut::Validation, plan.eval.answers);
        for (answer, question) in answers.iter().zip(questions).take(ANSWERS) {
            let pictures = pictures(&question?.prompt, plan.processor()?);
            self.answers.push(Pictured { pictures, text: answer.clone() });
        }
        Ok(())
    }

    pub fn read(run: &Path) -> Result<Self> {
        let path = run.join(layout::SAMPLES);
        if !path.exists() {
            return Ok(Self::default());
        }
        serde_json::from_slice(&files::read_limited(&path, MOST_BYTES)?).map_err(|error| {
            let problem = Problem::error(Code::InvalidJson, error.to_string()).at(path.display());
            problem.hint("remove the file, for a report without samples").into()
        })
    }

    pub fn write(&self, run: &Path, prepared: &Prepared) -> Result<()> {
        let text = serde_json::json!(self).to_string();
        files::write_as_private_as(
            &run.join(layout::SAMPLES),
            text.as_bytes(),
            &prepared.data_paths(),
        )
    }
}

/// Replaces the answers of a run that has ended.
pub fn record_answers(run: &Path, prepared: &Prepared, answers: &[Answer]) -> Result<()> {
    let mut samples = Samples::of(prepared)?;
    samples.add_answers(prepared, answers)?;
    samples.write(run, prepared)
}

/// The tiles as the model gets them, with the normalisation undone.
fn pictures(sample: &Sample, processor: Option<&ImageProcessor>) -> Vec<String> {
    let picture = |Tile { width, height, numbers, .. }: &Tile| {
        let ImageProcessor { rescale, mean, std, .. } = processor?;
        let mut tile = RgbImage::from_fn(*width, *height, |x, y| {
            Rgb([0, 1, 2].map(|channel| {
                let number = numbers[channel * numbers.len() / 3 + (y * width + x) as usize];
                ((f64::from(number) * std[channel] + mean[channel]) / rescale).round() as u8
            }))
        });
        let longer = *width.max(height);
        if longer > TILE_SIDE {
            let [width, height] = [width, height].map(|side| (side * TILE_SIDE / longer).max(1));
            tile = imageops::thumbnail(&tile, width, height);
        }
        let mut file = Vec::new();
        JpegEncoder::new_with_quality(&mut file, 90).encode_image(&tile).ok()?;
        Some(BASE64_STANDARD.encode(file))
    };
    sample.tiles.iter().take(TILES).filter_map(picture).collect()
}
