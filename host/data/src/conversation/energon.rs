//! The metadata of an Energon folder: which shards are in which split, and what their parts mean.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use recipec_plan::schema::Fields;
use recipec_plan::{Code, Problem, Problems, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::files;

const DATASET: &str = ".nv-meta/dataset.yaml";
const SPLITS: [&str; 2] = [".nv-meta/split.yaml", ".nv-meta/split.json"];
const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_SHARDS: usize = 1 << 20;

pub(crate) struct Energon {
    /// For training, validation and test.
    pub shards: [Vec<String>; 3],
    /// Samples to leave out, as `shard.tar/key`.
    pub excluded: BTreeSet<String>,
    split_file: &'static str,
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = crate::text::decode(&files::read_limited(path, MAX_FILE_BYTES)?).unwrap_or_default();
    serde_yaml_ng::from_str(&text)
        .map_err(|error| unusable(path, error.to_string(), "run `energon prepare` again"))
}

fn unusable(path: &Path, cause: String, hint: &str) -> Problems {
    let message = format!("this Energon folder cannot be read: {cause}");
    Problem::error(Code::UnsupportedInput, message).at(path.display()).hint(hint).into()
}

impl Energon {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(DATASET).is_file()
    }

    pub fn is_among(files: &[String]) -> bool {
        files.iter().any(|file| file == DATASET)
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
        let expand_all = |patterns: Option<Vec<String>>| {
            let mut names = Vec::new();
            let fits = patterns.iter().flatten().all(|pattern| expand(pattern, &mut names));
            let too_many = || {
                unusable(
                    &path,
                    format!("it names more than {MAX_SHARDS} shards"),
                    "check its ranges",
                )
            };
            if fits { Ok(names) } else { Err(too_many()) }
        };
        let excluded: BTreeSet<_> = expand_all(exclude)?.into_iter().collect();
        let mut shards: [Vec<String>; 3] = Default::default();
        for (shards, part) in shards.iter_mut().zip(["train", "val", "test"]) {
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

    /// The folder's `field_map`, under the user's own fields.
    pub fn fields(folder: &Path, chosen: &Fields) -> Result<Fields> {
        #[derive(Deserialize)]
        struct Dataset {
            field_map: Option<BTreeMap<String, String>>,
            sample_loader: Option<String>,
        }
        let path = folder.join(DATASET);
        let Dataset { field_map, sample_loader } = read(&path)?;
        let (mut map, mut fields) = (field_map.unwrap_or_default(), chosen.clone());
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
        (fields.caption, fields.context) = (map.remove("caption"), map.remove("context"));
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

/// Expands `{000..012}` and `{a,b}`. Returns false once there are too many names.
fn expand(pattern: &str, names: &mut Vec<String>) -> bool {
    let braces =
        pattern.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    let Some((before, (choices, after))) = braces.filter(|_| pattern.len() < 4096) else {
        names.push(pattern.to_owned());
        return names.len() <= MAX_SHARDS;
    };
    let mut with = |choice: &str| expand(&format!("{before}{choice}{after}"), names);
    match choices
        .split_once("..")
        .map(|(from, to)| (from.len(), from.parse::<u64>(), to.parse::<u64>()))
    {
        Some((width, Ok(from), Ok(to))) => {
            (from..=to).all(|number| with(&format!("{number:0width$}")))
        }
        _ => choices.split(',').all(with),
    }
}
