//! The metadata of an Energon folder: which shards are in which split, and what their parts mean.

mod metadataset;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use recipec_plan::schema::Fields;
use recipec_plan::{Code, Problem, Problems, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use recipec_store::files;

const DATASET: &str = ".nv-meta/dataset.yaml";
const SPLITS: [&str; 2] = [".nv-meta/split.yaml", ".nv-meta/split.json"];
pub(super) const SPLIT_NAMES: [&str; 3] = ["train", "val", "test"];
const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_SHARDS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 128 << 20;

pub(crate) struct Energon {
    /// For training, validation and test.
    pub shards: [Vec<String>; 3],
    /// Samples to leave out, as `shard.tar/key`.
    pub excluded: BTreeSet<String>,
    split_file: &'static str,
}

/// One split of one prepared folder, as it serves a part of the data.
pub(super) struct Member {
    /// What its files' names start with.
    pub prefix: String,
    pub own_part: usize,
    pub part: usize,
    pub weight: f64,
}

/// The members that a source's pinned files make up, by part.
pub(super) fn members(root: &Path, files: &[String]) -> Result<Vec<Member>> {
    match files.iter().find(|name| !name.contains('/') && is_metadataset(&root.join(name))) {
        Some(name) => metadataset::members(root, name),
        None => Ok((0..3)
            .map(|part| Member { prefix: String::new(), own_part: part, part, weight: 1.0 })
            .collect()),
    }
}

pub fn is_among(files: &[String]) -> bool {
    files.iter().any(|file| file.ends_with(DATASET))
}

pub fn is_metadataset(file: &Path) -> bool {
    #[derive(Deserialize)]
    struct Class {
        #[serde(rename = "__class__")]
        name: String,
    }
    file.extension().is_some_and(|ending| ending == "yaml" || ending == "yml")
        && read(file).is_ok_and(|Class { name }| name.starts_with("Metadataset"))
}

/// Every file that reading depends on.
pub fn files_of_metadataset(root: &Path, name: &str) -> Result<Vec<String>> {
    let mut files = BTreeSet::from([name.to_owned()]);
    for Member { prefix, own_part, .. } in metadataset::members(root, name)? {
        let own = Energon::open(&root.join(&prefix))?.files_for(own_part);
        files.extend(own.iter().map(|file| format!("{prefix}{file}")));
    }
    Ok(files.into_iter().collect())
}

/// Nothing, if Energon's metadata has no say in the folder, which holds `names`.
pub(crate) fn files_of(folder: &Path, names: &[String]) -> Result<Option<Vec<String>>> {
    if Energon::is_in(folder) {
        return Ok(Some(Energon::open(folder)?.files()));
    }
    let blends = Vec::from_iter(
        names.iter().filter(|name| !name.contains('/') && is_metadataset(&folder.join(name))),
    );
    let folders =
        BTreeSet::from_iter(names.iter().flat_map(|name| Path::new(name).ancestors().skip(1)));
    let cause =
        match (&blends[..], folders.iter().find(|inner| Energon::is_in(&folder.join(inner)))) {
            ([blend], _) => return files_of_metadataset(folder, blend).map(Some),
            ([], None) => return Ok(None),
            ([], Some(inner)) => format!("`{}` in it has splits of its own", inner.display()),
            _ => "it has several metadatasets".to_owned(),
        };
    Err(unusable(folder, cause, "bind each prepared folder, or one metadataset's YAML file"))
}

pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = crate::text::decode(&files::read_limited(path, MAX_FILE_BYTES)?).unwrap_or_default();
    serde_yaml_ng::from_str(&text)
        .map_err(|error| unusable(path, error.to_string(), "run `energon prepare` again"))
}

pub(super) fn unusable(path: &Path, cause: String, hint: &str) -> Problems {
    let message = format!("this Energon folder cannot be read: {cause}");
    Problem::error(Code::UnsupportedInput, message).at(path.display()).hint(hint).into()
}

impl Energon {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(DATASET).is_file()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Splits {
            split_parts: BTreeMap<String, Option<Vec<String>>>,
            exclude: Option<Vec<String>>,
        }
        let split_file =
            SPLITS.into_iter().find(|name| folder.join(name).exists()).unwrap_or(SPLITS[0]);
        let path = folder.join(split_file);
        let Splits { mut split_parts, exclude } = read(&path)?;
        let mut room = [MAX_SHARDS, MAX_NAME_BYTES];
        let mut expand_all = |patterns: Option<Vec<String>>| {
            let lists = patterns.iter().flatten().map(|pattern| expand(pattern, &mut room));
            lists.collect::<Option<Vec<_>>>().map(|lists| lists.concat()).ok_or_else(|| {
                let cause = format!("it names more than {MAX_SHARDS} shards, or 128 MiB of names");
                unusable(&path, cause, "check its ranges")
            })
        };
        let excluded: BTreeSet<_> = expand_all(exclude)?.into_iter().collect();
        let mut shards: [Vec<String>; 3] = Default::default();
        for (shards, part) in shards.iter_mut().zip(SPLIT_NAMES) {
            *shards = expand_all(split_parts.remove(part).flatten())?;
            shards.retain(|shard| !excluded.contains(shard));
        }
        Ok(Self { shards, excluded, split_file })
    }

    /// Every file that reading depends on.
    pub fn files(&self) -> Vec<String> {
        [DATASET, self.split_file]
            .map(str::to_owned)
            .into_iter()
            .chain(self.shards.concat())
            .collect()
    }

    pub fn files_for(&self, part: usize) -> Vec<String> {
        [&[DATASET, self.split_file].map(str::to_owned), &self.shards[part][..]].concat()
    }

    /// The folder's `field_map`, under the user's own fields.
    pub fn fields(folder: &Path, chosen: &Fields) -> Result<Fields> {
        #[derive(Deserialize)]
        struct Dataset {
            field_map: Option<BTreeMap<String, String>>,
            sample_loader: Option<String>,
        }
        let path = folder.join(DATASET);
        let Dataset { field_map, sample_loader } = read(&path)?;
        // A crude folder leaves its samples to the reader, as a shard alone does.
        if field_map.is_none() && sample_loader.is_none() {
            return Ok(chosen.clone());
        }
        let mut map = field_map.unwrap_or_default();
        let mut fields = chosen.clone();
        fields.image = fields.image.or(map.remove("image"));
        if fields.caption.is_some() || fields.context.is_some() {
            return Ok(fields);
        }
        let hint = "name the parts yourself, as in `--set data.fields.image=jpg --set data.fields.caption=txt`, \
                    or `data.fields.context=json[question]` with `data.fields.answers=json[answer]`";
        if let Some(loader) = sample_loader {
            return Err(unusable(
                &path,
                format!("its `sample_loader`, {loader}, is Python, which is never run"),
                hint,
            ));
        }
        fields.caption = map.remove("caption");
        fields.context = map.remove("context");
        fields.answers = fields.answers.or(map.remove("answers"));
        if fields.caption.is_none() && (fields.context.is_none() || fields.answers.is_none()) {
            return Err(unusable(
                &path,
                "its `field_map` is not for captioning or VQA samples".into(),
                hint,
            ));
        }
        Ok(fields)
    }
}

/// Expands `{000..012}` and `{a,b}`, unless that would take more names or bytes than `room` has left.
fn expand(pattern: &str, room: &mut [usize; 2]) -> Option<Vec<String>> {
    let mut groups = Vec::new();
    let mut rest = pattern;
    let mut count = 1_usize;
    while let Some((before, (choices, after))) =
        rest.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        let choices = Choices::of(choices);
        count = count.checked_mul(choices.count())?;
        groups.push((before, choices));
        rest = after;
    }
    // No name is longer than its pattern.
    let bytes = count.checked_mul(pattern.len())?;
    *room = [room[0].checked_sub(count)?, room[1].checked_sub(bytes)?];
    let name = |number: usize| {
        let (mut name, mut later) = (String::new(), count);
        for (before, choices) in &groups {
            later /= choices.count();
            name += before;
            name += &choices.nth(number / later % choices.count());
        }
        name + rest
    };
    Some((0..count).map(name).collect())
}

enum Choices<'a> {
    Numbers { first: usize, count: usize, width: usize },
    Words(Vec<&'a str>),
}

impl<'a> Choices<'a> {
    fn of(text: &'a str) -> Self {
        let numbers = text.split_once("..").and_then(|(from, to)| {
            let (first, last): (usize, usize) = (from.parse().ok()?, to.parse().ok()?);
            let count = last.checked_sub(first).map_or(0, |span| span.saturating_add(1));
            Some(Self::Numbers { first, count, width: from.len() })
        });
        numbers.unwrap_or_else(|| Self::Words(text.split(',').collect()))
    }

    fn count(&self) -> usize {
        match self {
            Self::Numbers { count, .. } => *count,
            Self::Words(words) => words.len(),
        }
    }

    fn nth(&self, index: usize) -> String {
        match *self {
            Self::Numbers { first, width, .. } => {
                let digits = (first + index).to_string();
                "0".repeat(width.saturating_sub(digits.len())) + &digits
            }
            Self::Words(ref words) => words[index].to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_expand_in_order_and_are_counted_first() {
        let mut room = [10, 1000];
        assert_eq!(
            expand("{a,b}-{09..10}.tar", &mut room).unwrap().join(" "),
            "a-09.tar a-10.tar b-09.tar b-10.tar"
        );
        assert_eq!(expand("{1..7}", &mut room), None);
        assert_eq!(expand(&format!("{{1..2}}{}", "x".repeat(500)), &mut room), None);
    }
}
