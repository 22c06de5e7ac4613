//! Which files of a folder are its data. Each other file is named, or else refused.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use recipec_plan::wording::{counted, listed};
use recipec_plan::{Code, Problem, Problems, Result, file_ending};

use crate::conversation::{energon, is_shard};
use crate::text::Layout;
use recipec_store::inputs::{LinkPolicy, Location};
use recipec_store::layout::names_below;

/// What tools write about a data set, beside it.
const METADATA: [&str; 8] = [
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset-metadata.json",
    "datapackage.json",
    "sizes.json",
    "state.json",
    "stats.json",
];
const DOCUMENTS: [&str; 6] = ["readme", "license", "licence", "citation", "notice", "changelog"];
/// These hold records, which leaving out would lose.
const UNSUPPORTED: [&str; 14] = [
    "7z", "arrow", "avro", "bz2", "feather", "ods", "orc", "pickle", "pkl", "tfrecord", "xls",
    "xlsx", "xz", "zip",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DataKind {
    Text,
    Conversations,
    Table,
}

impl DataKind {
    /// As a plan's `data.reader.kind` names it.
    pub fn named(reader: &str) -> Option<Self> {
        match reader {
            "text" => Some(Self::Text),
            "conversations" => Some(Self::Conversations),
            "table" => Some(Self::Table),
            _ => None,
        }
    }

    pub(crate) fn reads(self, name: &str) -> bool {
        match (self, Layout::of_name(name)) {
            (_, Some(Layout::Records | Layout::Table)) | (Self::Text, Some(Layout::Plain)) => true,
            (Self::Text, _) => is_megatron(name),
            (Self::Conversations, _) => is_shard(name),
            (Self::Table, _) => false,
        }
    }

    /// What the folder lacks, and what it could hold.
    fn wording(self) -> [&'static str; 2] {
        match self {
            Self::Text => ["corpus", ".txt, .md, JSON, CSV, Parquet, or .bin and .idx files"],
            Self::Conversations => [
                "conversations",
                "JSON, CSV, Parquet or WebDataset shards; pictures go to `images`",
            ],
            Self::Table => ["table", "CSV, Parquet or JSON files"],
        }
    }
}

fn is_megatron(name: &str) -> bool {
    name.ends_with(".bin") || name.ends_with(".idx")
}

fn stem(name: &str) -> &str {
    let base = name.rfind('/').map_or(0, |slash| slash + 1);
    &name[..name[base..].find('.').map_or(name.len(), |dot| base + dot)]
}

pub(crate) fn is_about_data(name: &str) -> bool {
    let base = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    METADATA.contains(&&*base) || DOCUMENTS.contains(&stem(&base))
}

/// The sorted relative names of the data files at any depth.
pub fn data_files(
    folder: &Path,
    kind: DataKind,
    links: &LinkPolicy,
    problems: &mut Problems,
) -> Result<Vec<String>> {
    let names = names_below(folder, |subfolder| links.check(folder, &[subfolder]))?;
    if kind == DataKind::Conversations
        && let Some(own) = energon::files_of(folder, &names)?
    {
        return Ok(own);
    }
    // img2dataset describes `00000.tar` in `00000.parquet` and `00000_stats.json`.
    let shards =
        HashSet::<_>::from_iter(names.iter().filter(|name| is_shard(name)).map(|it| stem(it)));
    let is_about_data = |name: &str| {
        let is_of_shard = shards.contains(stem(name).trim_end_matches("_stats"))
            && (name.ends_with(".parquet") || name.ends_with("_stats.json"));
        is_of_shard || is_about_data(name)
    };
    let (used, others): (Vec<_>, Vec<_>) =
        names.iter().cloned().partition(|name| kind.reads(name) && !is_about_data(name));
    for half in used.iter().filter(|name| is_megatron(name)) {
        Location::find(&folder.join(half))?;
    }

    let [what, formats] = kind.wording();
    let is_lost = |name: &&String| UNSUPPORTED.contains(&&*file_ending(name)) || is_shard(name);
    let lost = Vec::from_iter(others.iter().filter(is_lost));
    let problem = match (&lost[..], &used[..]) {
        ([_, ..], _) => {
            let message = format!("these may hold data, and cannot be read: {}", listed(lost));
            Problem::error(Code::UnsupportedInput, message)
                .hint(format!("move them away, or turn them into {formats}"))
        }
        (_, []) => Problem::error(Code::EmptyData, format!("the folder holds no {what}"))
            .hint(format!("bind {formats}")),
        _ => {
            problems.extend(unread(folder, &others, &format!("the data is {formats}")));
            return Ok(used);
        }
    };
    Err(problem.at(folder.display()).into())
}

/// Names a few files, and counts many by their endings.
pub fn unread(folder: &Path, names: &[String], why: &str) -> Option<Problem> {
    const NAMED: usize = 5;
    let mut by_ending = BTreeMap::<_, Vec<_>>::new();
    names.iter().for_each(|name| by_ending.entry(file_ending(name)).or_default().push(name));
    let groups = by_ending.iter().map(|(ending, names)| match names.len() {
        ..=NAMED => listed(names),
        count => counted(count as u64, &format!(".{ending} file")),
    });
    let message = format!("not read: {}", Vec::from_iter(groups).join(", "));
    (!names.is_empty())
        .then(|| Problem::note(Code::SkippedFiles, message).at(folder.display()).hint(why))
}
