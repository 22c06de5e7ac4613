//! A file of records for a model to answer.

use std::path::Path;

use recipec_plan::{Code, Plan, Problem, Problems, Result, file_ending};
use recipec_store::inputs::Pinned;
use recipec_store::{Environment, files};
use serde_json::Value;

use super::indexing::drop_nulls;
use super::pictures::Pictures;
use super::record::Reader;
use super::{Chat, Conversation};
use crate::text::{Layout, Records, TextFile, TextSettings};
use crate::{Sample, TextCodec};

pub struct Prompts {
    conversations: Vec<Conversation>,
    pictures: Pictures,
}

pub struct Prompt {
    pub place: String,
    /// The record's own.
    pub id: Value,
    /// The last thing asked.
    pub text: String,
    pub sample: Sample,
}

impl Prompts {
    /// `None` if the file is plain text. `name` is what messages call it.
    pub fn read(
        (path, name): (&Path, &Path),
        plan: &Plan,
        images: Option<Pinned>,
        environment: Environment,
    ) -> Result<Option<Self>> {
        let own_name = files::name_of(name);
        let file = TextFile::open(path, &own_name, TextSettings::of(&plan.data)?, |_| {});
        let holds_records = file.as_ref().is_ok_and(|file| file.starts_with_record);
        let reader = plan.data.reader.conversations();
        // A model that continues text may be meant to continue JSON.
        let is_text = match Layout::of_name(&own_name) {
            Some(Layout::Plain) => reader.is_none() || !holds_records,
            Some(_) => false,
            None => !holds_records,
        };
        if is_text {
            return Ok(None);
        }
        let reader = reader.ok_or_else(|| {
            Problem::error(Code::UnsupportedInput, "this model takes text, not records")
                .at(name.display())
                .hint("give it a .txt file with a prompt on each line")
        })?;

        let reader = Reader {
            fields: &plan.data.fields,
            caption_prompt: &reader.caption_prompt,
            sees: reader.processor.is_some(),
            preference: None,
            only_asks: true,
        };
        let (mut records, mut faults) = (Records::new(file?)?, Problems::default());
        let mut conversations = Vec::new();
        while let Some(record) = records.next_record()? {
            let place = format!("{}:{} (record {})", name.display(), record.line, record.number);
            let read = record.parse().and_then(|mut fields| {
                fields
                    .values_mut()
                    .filter(|_| file_ending(&own_name) == "parquet")
                    .for_each(drop_nulls);
                reader.read(fields, Vec::new())
            });
            match read {
                Ok((conversation, _)) => conversations.push(Conversation { place, ..conversation }),
                Err(fault) => faults.push(record.with_excerpt(fault).at(place)),
            }
        }
        faults.stop_on_error()?;
        if conversations.is_empty() {
            let problem = Problem::error(Code::EmptyData, "the file holds no record");
            return Err(problem.at(name.display()).hint("write one for each question").into());
        }

        let watch = images.map(|mut pinned| {
            let folder = pinned.path();
            let names =
                conversations.iter().flat_map(|it| Pictures::named_by(it, &folder)).collect();
            pinned.settle_pictures("images", Pictures::present(names, &folder), environment)
        });
        Ok(Some(Self { pictures: Pictures(watch.transpose()?), conversations }))
    }

    pub fn each(
        &self,
        (chat, codec): (&Chat, &TextCodec),
        system: Option<&str>,
    ) -> impl Iterator<Item = Result<Prompt>> {
        self.conversations.iter().map(move |asked| {
            let files = self.pictures.load(asked, None);
            let sample = files.and_then(|files| chat.ask(codec, (system, asked.clone()), &files));
            Ok(Prompt {
                sample: sample.map_err(|fault| fault.at(&asked.place))?,
                place: asked.place.clone(),
                id: asked.id.clone(),
                text: asked.last_question(),
            })
        })
    }
}
