//! Reads a WebDataset shard: consecutive tar members with one key are one sample.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use base64::Engine;
use recipec_plan::schema::Fields;
use recipec_plan::{Problem, Result, file_ending};
use serde_json::{Map, Value};

use super::record::unsupported_medium;
use super::{Picture, fault};
use crate::text::decompressed;
use recipec_store::files::IoContext;

/// Some cannot be decoded, and that is better reported than passed over.
const PICTURE_ENDINGS: [&str; 11] =
    ["jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic"];
const TEXT_ENDINGS: [&str; 5] = ["json", "jsn", "txt", "text", "cls"];
const MEDIA_ENDINGS: [&str; 10] =
    ["mp4", "mkv", "mov", "avi", "webm", "wav", "mp3", "flac", "ogg", "m4a"];
const MAX_PART_BYTES: u64 = 64 << 20;

pub(crate) fn is_shard(name: &str) -> bool {
    ["tar", "tgz"].contains(&&*file_ending(name))
}

#[derive(Default)]
pub(super) struct TarSample {
    pub key: String,
    /// Whether its key, or the name of one of its parts, occurs twice in the shard.
    is_repeated: bool,
    names: HashSet<String>,
    texts: Vec<(String, Vec<u8>)>,
    /// The other parts, which stay in the shard unless it is compressed.
    members: Vec<(String, Picture)>,
}

/// What a sample holds, and the names of its other parts.
pub(super) struct Parts {
    pub record: Map<String, Value>,
    pub pictures: Vec<Picture>,
    pub unread: Vec<String>,
}

fn ending(part: &str) -> &str {
    part.rsplit('.').next().unwrap_or(part)
}

/// `shard` is the name that its pictures are found by later.
pub(super) fn for_each_sample(
    path: &Path,
    shard: &str,
    take: impl FnMut(TarSample) -> Result<()>,
) -> Result<()> {
    let file = File::open(path).or_cannot("read", path)?;
    let size = file.metadata().or_cannot("read", path)?.len();
    let mut start = [0; 2];
    _ = file.read_at(&mut start, 0);
    if [[0x1f, 0x8b], [0x28, 0xb5]].contains(&start) {
        let mut archive = tar::Archive::new(decompressed(file).or_cannot("read", path)?);
        return for_each_in(archive.entries().or_cannot("read", path)?, path, None, take);
    }
    let mut archive = tar::Archive::new(file);
    for_each_in(
        archive.entries_with_seek().or_cannot("read", path)?,
        path,
        Some((shard, size)),
        take,
    )
}

/// `seekable` is the name and size of a shard that its parts can be read from again.
fn for_each_in<R: Read>(
    entries: tar::Entries<R>,
    path: &Path,
    seekable: Option<(&str, u64)>,
    mut take: impl FnMut(TarSample) -> Result<()>,
) -> Result<()> {
    let mut sample = TarSample::default();
    let mut keys = HashSet::new();
    for entry in entries {
        let mut entry = entry.or_cannot("read", path)?;
        let (offset, len) = (entry.raw_file_position(), entry.size());
        if seekable.is_some_and(|(_, size)| offset.saturating_add(len) > size) {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof)).or_cannot("read", path);
        }
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let base = name.rfind('/').map_or(0, |slash| slash + 1);
        let is_sample = entry.header().entry_type().is_file() && !name.starts_with("__");
        // A dot at the start marks a hidden file, such as those that macOS adds.
        let Some(dot) = name[base..].find('.').filter(|&dot| is_sample && dot > 0) else {
            continue;
        };
        let key = &name[..base + dot];
        let part = name[base + dot + 1..].to_lowercase();
        if key != sample.key {
            let next = TarSample {
                key: key.into(),
                is_repeated: !keys.insert(key.to_owned()),
                ..TarSample::default()
            };
            let done = std::mem::replace(&mut sample, next);
            Some(done).filter(|done| !done.key.is_empty()).map_or(Ok(()), &mut take)?;
        }
        sample.is_repeated |= !sample.names.insert(part.clone());
        let is_text = TEXT_ENDINGS.contains(&ending(&part)) && len <= MAX_PART_BYTES;
        if let Some((shard, _)) = seekable.filter(|_| !is_text) {
            sample.members.push((part, Picture::Member { shard: shard.into(), offset, len }));
            continue;
        }
        let mut bytes = Vec::new();
        if len <= MAX_PART_BYTES {
            entry.read_to_end(&mut bytes).or_cannot("read", path)?;
        }
        match is_text {
            true => sample.texts.push((part, bytes)),
            false => sample
                .members
                .push((part, Picture::Base64(base64::prelude::BASE64_STANDARD.encode(bytes)))),
        }
    }
    if sample.key.is_empty() { Ok(()) } else { take(sample) }
}

/// The parts that a sample's JSON names as its pictures, in its order.
fn listed_parts(
    record: &Map<String, Value>,
    key: &str,
    members: &[(String, Picture)],
) -> Result<Vec<String>, Problem> {
    let json = record.get("json").unwrap_or(&Value::Null);
    let names = ["images", "image"].iter().find_map(|field| json[field].as_array());
    let stem = format!("{}.", key.rsplit('/').next().unwrap_or(key).to_lowercase());
    let part = |name: &Value| {
        let base = name.as_str()?.rsplit('/').next()?.to_lowercase();
        let is_it = |part: &&String| **part == base || Some(&***part) == base.strip_prefix(&stem);
        members.iter().map(|(part, _)| part).find(is_it).cloned()
    };
    let found = Vec::from_iter(names.into_iter().flatten().map(part));
    // Names that are all foreign are those of the files that the shard was made from.
    if found.iter().all(Option::is_none) {
        return Ok(Vec::new());
    }
    let missing = || {
        fault("a picture that the sample lists is not among its parts", "write the sample again")
    };
    found.into_iter().map(|part| part.ok_or_else(missing)).collect()
}

/// So that `2.jpg` comes before `10.jpg`.
fn number_in(part: &str) -> Option<u64> {
    part.split('.').next()?.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().ok()
}

impl TarSample {
    pub fn into_parts(self, fields: &Fields, has_first_rules: bool) -> Result<Parts, Problem> {
        let Self { key, is_repeated, texts, mut members, .. } = self;
        if is_repeated && !has_first_rules {
            let hint = "give each sample a name of its own before the first dot, and keep its parts together";
            return Err(fault("a key is repeated in its shard", hint));
        }
        let mut record = Map::new();
        for (part, bytes) in texts {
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
        members.retain(|(part, _)| !fields.ignore.contains(part));
        let names = || members.iter().map(|(part, _)| part.clone());
        if let Some(part) =
            names().find(|part| MEDIA_ENDINGS.contains(&ending(part)) && !has_first_rules)
        {
            return Err(unsupported_medium(&part));
        }
        let mut usual =
            Vec::from_iter(names().filter(|part| PICTURE_ENDINGS.contains(&ending(part))));
        let chosen =
            match &fields.image {
                Some(choices) => {
                    let chosen = choices
                        .split(',')
                        .find_map(|choice| names().find(|part| part == choice.trim()));
                    let hint = "name the picture's part with `--set data.fields.image=jpg,png`";
                    vec![chosen.ok_or_else(|| {
                        fault(format!("the sample has no part `{choices}`"), hint)
                    })?]
                }
                None if has_first_rules => usual,
                None => {
                    if usual.iter().all(|part| number_in(part).is_some()) {
                        usual.sort_by_key(|part| number_in(part));
                    }
                    Some(listed_parts(&record, &key, &members)?)
                        .filter(|parts| !parts.is_empty())
                        .unwrap_or(usual)
                }
            };
        let picture = |name: &String| {
            members.iter().find(|(part, _)| part == name).map(|(_, picture)| picture.clone())
        };
        let pictures = match has_first_rules {
            true => members
                .iter()
                .filter(|(part, _)| chosen.contains(part))
                .map(|(_, picture)| picture.clone())
                .collect(),
            false => chosen.iter().filter_map(picture).collect(),
        };
        Ok(Parts {
            record,
            pictures,
            unread: names().filter(|part| !chosen.contains(part)).collect(),
        })
    }
}
