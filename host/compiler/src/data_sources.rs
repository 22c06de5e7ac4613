//! Which files of a bound source are read as data, given what else is bound.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use recipec_data::energon;
use recipec_data::hub_data::files_of_split;
use recipec_data::listing::{DataKind, data_files, unread};
use recipec_plan::split::{PARTS, part_named};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::inputs::{Folder, LinkPolicy, Location};
use recipec_store::{Environment, digest, files};

/// A source of data, and the files in it that are read, if it is a folder.
pub(crate) struct DataSource {
    pub location: Location,
    pub files: Vec<String>,
    /// Data that this input does not read, whoever has opened it.
    pub withheld: Vec<String>,
    /// Whether metadata of its own says what its files are for, and not their names.
    has_own_splits: bool,
}

impl DataSource {
    /// `reader` is a plan's `data.reader.kind`, and `part` the split that it is bound for.
    pub fn open(
        location: &Location,
        (reader, part): (&str, usize),
        links: &LinkPolicy,
        problems: &mut Problems,
    ) -> Result<Self> {
        let mut location = location.clone();
        let files = match (&location, DataKind::named(reader)) {
            (Location::File(file), Some(DataKind::Conversations))
                if energon::is_metadataset(file) =>
            {
                let folder = files::parent(file).to_owned();
                let name = files::name_of(file);
                let files = energon::files_of_metadataset(&folder, &name)?;
                location = Location::Folder(Folder::Local(folder));
                files
            }
            (Location::File(_), _) => Vec::new(),
            (Location::Megatron(_), _) if ["text", "pairs"].contains(&reader) => Vec::new(),
            (Location::Folder(Folder::Local(folder)), Some(kind)) => {
                data_files(folder, kind, links, problems)?
            }
            (Location::Folder(folder @ Folder::Hub(hub)), Some(kind))
                if let Some(selection) = hub.selection() =>
            {
                files_of_split(folder, (&hub.files()?, selection), (kind, part), problems)?
            }
            _ => {
                let message = "this kind of source cannot be this recipe's data";
                let problem = Problem::error(Code::UnsupportedInput, message);
                let hint = "bind local files or hf:datasets/ORG/NAME; `recipec recipes` says which";
                return Err(problem.at(location.path().display()).hint(hint).into());
            }
        };
        Ok(Self {
            has_own_splits: energon::is_among(&files),
            location,
            files,
            withheld: Vec::new(),
        })
    }

    /// Of a hub's data set, one split has been chosen.
    fn goes_by_names(&self) -> bool {
        !self.has_own_splits && !matches!(self.location, Location::Folder(Folder::Hub(_)))
    }

    pub fn has_part(&self, part: usize) -> bool {
        self.has_own_splits
            || (self.goes_by_names()
                && self.files.iter().any(|name| part_named(name) == Some(part)))
    }

    fn withhold(
        &mut self,
        why: &str,
        problems: &mut Problems,
        is_meant: impl Fn(&Path, &str) -> bool,
    ) {
        let (folder, goes_by_names) = (self.location.path(), self.goes_by_names());
        let meant = self.files.extract_if(.., |name| goes_by_names && is_meant(&folder, name));
        let meant = Vec::from_iter(meant);
        problems.extend(unread(&folder, &meant, why));
        self.withheld.extend(meant);
    }

    /// A folder that has files for `part` gives only those.
    pub fn keep_to(&mut self, part: usize, problems: &mut Problems) {
        if self.has_part(part) {
            let why = "they are not named for the split that this input is bound for";
            self.withhold(why, problems, |_, name| part_named(name) != Some(part));
        }
    }

    /// Leaves out what is held out, under any name, and the splits that other inputs supply.
    pub fn keep_from(
        &mut self,
        held_out: &[(usize, &Self)],
        environment: Environment,
        problems: &mut Problems,
    ) {
        let Environment { cache, progress } = environment;
        let digest = |path: &Path| digest::of_file(path, cache, progress).ok();
        let paths = held_out.iter().flat_map(|(_, source)| source.paths());
        let digests = BTreeSet::from_iter(paths.filter_map(|path| digest(&path)));
        let is_held_out = |folder: &Path, name: &str| {
            held_out.iter().any(|(part, _)| part_named(name) == Some(*part))
                || (!digests.is_empty()
                    && digest(&folder.join(name)).is_some_and(|own| digests.contains(&own)))
        };
        self.withhold(
            "other inputs are bound to hold these out, or in their place",
            problems,
            is_held_out,
        );
    }

    /// Names the files of a training folder that are not trained on.
    pub fn held_out_by_name(&self) -> Option<Problem> {
        let named = |part: usize| {
            let names =
                Vec::from_iter(self.files.iter().filter(|name| part_named(name) == Some(part)));
            (!names.is_empty() && self.goes_by_names())
                .then(|| format!("{} for {}", listed(names), PARTS[part]))
        };
        let parts = Vec::from_iter((1..PARTS.len()).filter_map(named));
        let note =
            Problem::note(Code::SkippedFiles, format!("held out by name: {}", parts.join("; ")));
        (!parts.is_empty()).then(|| {
            note.at(self.location.path().display()).hint("rename what is to be trained on")
        })
    }

    fn paths(&self) -> Vec<PathBuf> {
        match &self.location {
            Location::File(file) => vec![file.clone()],
            other => self.files.iter().map(|name| other.path().join(name)).collect(),
        }
    }
}
