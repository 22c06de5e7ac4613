//! Reads a WebDataset shard: consecutive tar members with one key are one sample.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use recipec_plan::schema::Fields;
use recipec_plan::{Problem, Result};
use serde_json::{Map, Value};

use super::messages::{self, fault};
use super::{Conversation, Picture};
use crate::files::IoContext;

/// Some cannot be decoded, and that is better reported than passed over.
const PICTURE_ENDINGS: [&str; 11] =
    ["jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic"];
const TEXT_ENDINGS: [&str; 5] = ["json", "jsn", "txt", "text", "cls"];
const MAX_TEXT_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct TarSample {
    pub key: String,
    texts: Vec<(String, Vec<u8>)>,
    /// The other parts, which stay in the shard.
    members: Vec<(String, Picture)>,
}

fn ending(part: &str) -> &str {
    part.rsplit('.').next().unwrap_or(part)
}

/// `shard` is the name that its pictures are found by later.
pub(super) fn for_each_sample(
    path: &Path,
    shard: &str,
    mut take: impl FnMut(TarSample) -> Result<()>,
) -> Result<()> {
    let file = File::open(path).or_cannot("read", path)?;
    let size = file.metadata().or_cannot("read", path)?.len();
    let mut archive = tar::Archive::new(file);
    let mut sample = TarSample::default();
    for entry in archive.entries_with_seek().or_cannot("read", path)? {
        let mut entry = entry.or_cannot("read", path)?;
        let (offset, len) = (entry.raw_file_position(), entry.size());
        if offset.saturating_add(len) > size {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof)).or_cannot("read", path);
        }
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let base = name.rfind('/').map_or(0, |slash| slash + 1);
        let is_sample = entry.header().entry_type().is_file() && !name.starts_with("__");
        // A dot at the start marks a hidden file, such as those that macOS adds.
        let Some(dot) = name[base..].find('.').filter(|&dot| is_sample && dot > 0) else {
            continue;
        };
        let (key, part) = (&name[..base + dot], name[base + dot + 1..].to_lowercase());
        if key != sample.key {
            let done = std::mem::replace(
                &mut sample,
                TarSample { key: key.into(), ..TarSample::default() },
            );
            Some(done).filter(|done| !done.key.is_empty()).map_or(Ok(()), &mut take)?;
        }
        if TEXT_ENDINGS.contains(&ending(&part)) && len <= MAX_TEXT_BYTES {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes).or_cannot("read", path)?;
            sample.texts.push((part, bytes));
        } else {
            sample.members.push((part, Picture::Member { shard: shard.into(), offset, len }));
        }
    }
    if sample.key.is_empty() { Ok(()) } else { take(sample) }
}

impl TarSample {
    pub fn read(self, fields: &Fields, caption_prompt: &str) -> Result<Conversation, Problem> {
        let mut record = Map::new();
        for (part, bytes) in self.texts {
            let broken = |cause: String| {
                fault(format!("a part cannot be read: `{part}`: {cause}"), "write the sample again")
            };
            let text =
                crate::text::decode(&bytes).ok_or_else(|| broken("it is not UTF-8".into()))?;
            let value = match ending(&part).starts_with("js") {
                true => serde_json::from_str(&text).map_err(|error| broken(error.to_string()))?,
                false => Value::from(text),
            };
            record.insert(part, value);
        }
        let mut members = self.members;
        match &fields.image {
            None => members.retain(|(part, _)| PICTURE_ENDINGS.contains(&ending(part))),
            Some(choices) => {
                let chosen = choices
                    .split(',')
                    .map(str::trim)
                    .find(|choice| members.iter().any(|(part, _)| part == choice));
                let hint = "name the picture's part with `--set data.fields.image=jpg,png`";
                let chosen = chosen
                    .ok_or_else(|| fault(format!("the sample has no part `{choices}`"), hint))?;
                members.retain(|(part, _)| part == chosen);
            }
        }
        messages::read(
            &record.into(),
            members.into_iter().map(|(_, picture)| picture).collect(),
            fields,
            caption_prompt,
        )
    }
}
