//! Which files of a hub's data set make up one split, by the rules of the `datasets` library.

use std::collections::BTreeMap;

use glob::{MatchOptions, Pattern};
use recipec_plan::split::{PARTS, part_named};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::hub::Selection;
use recipec_store::inputs::Folder;
use recipec_store::{Silent, files};
use serde::Deserialize;
use serde_yaml_ng::Value;

use crate::listing::{DataKind, is_about_data};
use crate::text;

const CARD: &str = "README.md";
const MOST_CARD_BYTES: u64 = 16 << 20;
/// These describe the data, or only change how fast it is read.
const INERT: [&str; 6] =
    ["description", "version", "features", "batch_size", "chunksize", "block_size"];

type Splits = BTreeMap<String, Vec<String>>;

#[derive(Default, Deserialize)]
struct Card {
    #[serde(default)]
    configs: Vec<Subset>,
}

#[derive(Default, Deserialize)]
struct Subset {
    config_name: String,
    #[serde(default)]
    default: bool,
    data_dir: Option<String>,
    data_files: Option<OneOrMany<Files>>,
    /// Options of the `datasets` library's readers.
    #[serde(flatten)]
    options: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Files {
    Training(String),
    Split { split: String, path: OneOrMany<String> },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> OneOrMany<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::Many(all) => all,
            Self::One(only) => std::slice::from_ref(only),
        }
    }
}

fn read_card(folder: &Folder, names: &[String]) -> Result<Card> {
    if !names.iter().any(|name| name == CARD) {
        return Ok(Card::default());
    }
    let bytes = files::read_limited(&folder.local(CARD, &Silent)?, MOST_CARD_BYTES)?;
    let card = text::decode(&bytes).unwrap_or_default();
    let header = card.trim_start().strip_prefix("---").and_then(|rest| rest.split_once("\n---"));
    let card: Result<Option<Card>, _> = serde_yaml_ng::from_str(header.map_or("", |it| it.0));
    card.map(Option::unwrap_or_default).map_err(|error| {
        let problem =
            Problem::error(Code::Hub, format!("its list of subsets cannot be read: {error}"));
        problem
            .at(folder.describe(CARD).display())
            .hint("download the files, and bind those")
            .into()
    })
}

/// As in `data/train_sft-00000-of-00003.parquet`.
fn split_of_shard(name: &str) -> Option<&str> {
    let (split, number) = name.strip_prefix("data/")?.split_once("-of-")?.0.rsplit_once('-')?;
    (number.len() == 5 && number.parse::<u32>().is_ok() && !split.contains('/')).then_some(split)
}

impl Subset {
    /// The error is what about the subset cannot be followed.
    fn splits(&self, names: &[String], kind: DataKind) -> Result<Splits, String> {
        if let Some(option) = self.options.keys().find(|it| !INERT.contains(&it.as_str())) {
            return Err(format!("sets the option `{option}`"));
        }
        let folder = self
            .data_dir
            .as_ref()
            .map_or(String::new(), |it| format!("{}/", it.trim_end_matches('/')));
        let within = || names.iter().filter_map(|name| Some((name, name.strip_prefix(&folder)?)));
        let mut splits = Splits::new();
        let mut add =
            |split: &str, name: &String| splits.entry(split.into()).or_default().push(name.clone());

        let Some(listed) = &self.data_files else {
            let data = || within().filter(|(name, _)| kind.reads(name) && !is_about_data(name));
            let split_of = |own| split_of_shard(own).or(part_named(own).map(|part| PARTS[part]));
            let usual = data().all(|(_, own)| split_of(own).is_none()).then_some(PARTS[0]);
            data().for_each(|(name, own)| {
                split_of(own).or(usual).into_iter().for_each(|it| add(it, name))
            });
            return Ok(splits);
        };
        let options = MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            ..MatchOptions::new()
        };
        for files in listed.all() {
            let (split, patterns) = match files {
                Files::Training(pattern) => (PARTS[0], std::slice::from_ref(pattern)),
                Files::Split { split, path } => (&**split, path.all()),
            };
            let compile = |it: &String| {
                Pattern::new(it.trim_start_matches("./"))
                    .map_err(|_| format!("has the malformed pattern `{it}`"))
            };
            let patterns = patterns.iter().map(compile).collect::<Result<Vec<_>, _>>()?;
            let is_meant = |own: &str| patterns.iter().any(|it| it.matches_with(own, options));
            within()
                .filter(|(name, own)| is_meant(own) && !is_about_data(name))
                .for_each(|(name, _)| add(split, name));
        }
        Ok(splits)
    }
}

/// The sorted files of the split that is selected, or else of the one for `part`.
pub fn files_of_split(
    folder: &Folder,
    (names, selection): (&[String], Selection),
    (kind, part): (DataKind, usize),
    problems: &mut Problems,
) -> Result<Vec<String>> {
    let place = folder.describe("").display().to_string().trim_end_matches('/').to_owned();
    let choose = |what: &str, known: Vec<&String>| {
        let hint = known.first().map_or("leave that out".to_owned(), |first| {
            format!("choose among {}, as in `{place},{what}={first}`", listed(&known))
        });
        Problem::error(Code::MissingInput, format!("this names no one {what} of the data set"))
            .at(&place)
            .hint(hint)
    };
    let (subsets, whole) = (read_card(folder, names)?.configs, Subset::default());
    let named = |name: &str| subsets.iter().find(|it| it.config_name == name);
    let subset = match (selection.subset, &subsets[..]) {
        (None | Some("default"), []) => Some(&whole),
        (Some(name), _) => named(name),
        (None, [only]) => Some(only),
        (None, _) => subsets.iter().find(|it| it.default).or(named("default")),
    };
    let subset = subset
        .ok_or_else(|| choose("subset", subsets.iter().map(|it| &it.config_name).collect()))?;

    let mut splits = subset.splits(names, kind).map_err(|what| {
        Problem::error(Code::UnsupportedInput, format!("the data set's card {what}"))
            .at(&place)
            .hint("download the files and bind those, with the `data` settings that they need")
    })?;
    let unreadable = |message: String| {
        let hint = "bind a data set of JSON, CSV, Parquet or text files; its own code is never run";
        Err(Problem::error(Code::UnsupportedInput, message).at(&place).hint(hint).into())
    };
    if splits.is_empty() {
        return unreadable("the data set has no files that this recipe reads".to_owned());
    }
    let like = Vec::from_iter(splits.keys().filter(|name| part_named(name) == Some(part)).cloned());
    let usual = if let [only] = &like[..] { only } else { PARTS[part] };
    let split = selection.split.unwrap_or(usual);
    let Some(mut files) = splits.remove(split) else {
        return Err(choose("split", splits.keys().collect()).into());
    };
    if let Some(other) = files.iter().find(|name| !kind.reads(name)) {
        return unreadable(format!("this recipe cannot read `{other}`"));
    }
    if part == 0 && !splits.is_empty() {
        let message = format!("this takes the split `{split}`, and not {}", listed(splits.keys()));
        let hint = "to measure another, bind it as `validation` or `test`, with `,split=NAME`";
        problems.push(Problem::note(Code::SkippedFiles, message).at(&place).hint(hint));
    }
    files.sort();
    files.dedup();
    Ok(files)
}
