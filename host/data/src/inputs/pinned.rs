//! Sources whose content has been hashed.

use std::path::{Path, PathBuf};

use recipec_plan::schema::Source;
use recipec_plan::{Code, Problem, Problems, Result};

use super::{Binding, Folder, Location, inside};
use crate::corpus::pair_of;
use crate::{Cache, Progress, digest, files};

/// A plan's source, and where its content was found to be.
#[derive(Clone, Debug)]
pub struct Pinned {
    source: Source,
    /// Absolute. An inline source has none.
    location: Option<Location>,
    /// A picture folder that a build has just bound: its records decide its digest.
    awaits_digest: bool,
    /// For an earlier run: where the weights that it refers to have moved.
    pub(super) copies: Vec<Binding>,
}

impl Pinned {
    pub fn inline(name: String, text: String) -> Self {
        Self {
            source: Source::Inline { name, text },
            location: None,
            awaits_digest: false,
            copies: Vec::new(),
        }
    }

    /// Hashes a location. Of a folder, only the files in `used` count.
    pub fn new(
        location: &Location,
        used: Vec<String>,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let of_file = |path: &Path| digest::of_file(path, cache, progress);
        let path = String::new();
        let source = match location {
            Location::File(file) => {
                Source::File { path, name: files::name_of(file), digest: of_file(file)? }
            }
            Location::Folder(folder @ Folder::Hub(hub)) => Source::Hub {
                repository: hub.name.clone(),
                commit: hub.commit.clone(),
                digest: folder.digest(&used, cache, progress)?,
                files: used,
            },
            Location::Folder(folder) | Location::Checkpoint(folder) => {
                Source::Folder { path, digest: folder.digest(&used, cache, progress)?, files: used }
            }
            Location::Megatron(prefix) => {
                let [bin, idx] = pair_of(prefix);
                let digest =
                    digest::rolled_up([("bin", &*of_file(&bin)?), ("idx", &*of_file(&idx)?)]);
                Source::Megatron { path, digest }
            }
        };
        Ok(Self {
            source,
            location: Some(location.absolute()?),
            awaits_digest: false,
            copies: Vec::new(),
        })
    }

    /// A folder of the pictures that records name. Opening the data pins it.
    pub fn pictures(location: &Location) -> Result<Self> {
        let Location::Folder(Folder::Local(_)) = location else {
            let problem =
                Problem::error(Code::UnsupportedInput, "pictures must be in a local folder");
            return Err(problem
                .at(location.path().display())
                .hint("bind the folder that holds them")
                .into());
        };
        let source = Source::Images { path: String::new(), digest: String::new() };
        Ok(Self {
            source,
            location: Some(location.absolute()?),
            awaits_digest: true,
            copies: Vec::new(),
        })
    }

    /// Records the digest of a picture folder, or checks it against the plan's.
    pub(crate) fn settle_pictures(&mut self, input: &str, found: String) -> Result<()> {
        if let (Source::Images { digest, .. }, true) =
            (&mut self.source, std::mem::take(&mut self.awaits_digest))
        {
            digest.clone_from(&found);
        }
        self.require_digest(input, &found)
    }

    pub(crate) fn source(&self) -> &Source {
        &self.source
    }

    pub fn copies(&self) -> &[Binding] {
        &self.copies
    }

    /// The file, folder or prefix; for an inline source, its name.
    pub fn path(&self) -> PathBuf {
        match (&self.location, &self.source) {
            (Some(location), _) => location.path(),
            (None, Source::Inline { name, .. }) => name.into(),
            (None, _) => PathBuf::new(),
        }
    }

    pub(super) fn checkpoint(&self) -> Option<PathBuf> {
        matches!(self.location, Some(Location::Checkpoint(_))).then(|| self.path())
    }

    /// What the names of its files are relative to.
    pub(crate) fn folder(&self) -> PathBuf {
        match &self.location {
            Some(Location::Folder(folder) | Location::Checkpoint(folder)) => folder.path(),
            Some(location) => files::parent(&location.path()).to_owned(),
            None => PathBuf::new(),
        }
    }

    /// Its content and its name, which decides how it is read and is in the places of its faults.
    pub(crate) fn cache_identity(&self) -> String {
        match &self.source {
            Source::File { name, .. } | Source::Inline { name, .. } => {
                format!("{} {name}", self.digest())
            }
            _ => self.digest(),
        }
    }

    /// The files of a folder that the digest covers.
    pub(crate) fn files(&self) -> &[String] {
        match &self.source {
            Source::Folder { files, .. } | Source::Hub { files, .. } => files,
            _ => &[],
        }
    }

    /// The folder, if the digest covers each of `names`: a plan reads nothing that it does not pin.
    pub fn folder_with(&self, names: &[impl AsRef<str>]) -> Result<&Folder> {
        let is_pinned = |name: &str| self.files().iter().any(|file| file == name);
        match &self.location {
            Some(Location::Folder(folder) | Location::Checkpoint(folder))
                if names.iter().all(|name| is_pinned(name.as_ref())) =>
            {
                Ok(folder)
            }
            _ => Err(Problem::error(
                Code::AccessDenied,
                "the weights are not among this input's pinned files",
            )
            .at(self.path().display())
            .hint("bind a model's folder, and build the plan again")
            .into()),
        }
    }

    /// Downloads and verifies what a hub source pins. Other sources are verified already.
    pub fn fetch(&self, input: &str, cache: &Cache, progress: &dyn Progress) -> Result<()> {
        let Some(Location::Folder(folder @ Folder::Hub(_))) = &self.location else { return Ok(()) };
        self.files().iter().try_for_each(|file| folder.local(file, progress).map(drop))?;
        self.require_digest(
            input,
            &Folder::Local(folder.path()).digest(self.files(), cache, progress)?,
        )
    }

    pub(crate) fn digest(&self) -> String {
        match &self.source {
            Source::File { digest, .. }
            | Source::Folder { digest, .. }
            | Source::Megatron { digest, .. }
            | Source::Images { digest, .. }
            | Source::Hub { digest, .. } => digest.clone(),
            Source::Inline { text, .. } => digest::of_bytes(text.as_bytes()),
        }
    }

    fn require_digest(&self, input: &str, found: &str) -> Result<()> {
        let (path, pinned) = (self.path(), self.digest());
        if found == pinned {
            return Ok(());
        }
        let message = format!(
            "`{}` has changed since the plan was built\npinned: {pinned}\n found: {found}",
            path.display()
        );
        let hint = format!("restore it, or build the plan again; {}", rebind_hint(input));
        Err(Problem::error(Code::ChangedInput, message)
            .at(format!("inputs.{input}"))
            .hint(hint)
            .into())
    }

    /// The source as a plan in `folder`, an absolute path, records it.
    pub(super) fn relative_to(&self, folder: &Path) -> Result<Source> {
        let mut source = self.source.clone();
        if let Some(recorded) = source.path_mut() {
            let relative = pathdiff::diff_paths(self.path(), folder).unwrap_or_else(|| self.path());
            let text = relative.to_str().ok_or_else(|| {
                Problem::error(
                    Code::UnsupportedInput,
                    "a plan cannot hold a path that is not UTF-8",
                )
                .at(relative.display())
                .hint("rename it")
            })?;
            *recorded = if text.is_empty() { "." } else { text }.to_owned();
        }
        Ok(source)
    }

    /// Finds a source of a plan in `folder`, or its `copy`, and checks that its content is what
    /// the plan pins. A hub's files are checked by `fetch`, and pictures when the data is opened.
    pub(super) fn verify(
        input: &str,
        mut source: Source,
        folder: &Path,
        copy: Option<&Path>,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let recorded = match &mut source {
            Source::Hub { repository, commit, .. } => {
                Some(format!("hf:{repository}@{commit}").into())
            }
            other => other.path_mut().map(|path| folder.join(path)),
        };
        let mut pinned = Self { source, location: None, awaits_digest: false, copies: Vec::new() };
        let Some(path) = copy.map(Path::to_owned).or(recorded) else { return Ok(pinned) };
        let location = Location::find(&path).map_err(|problems| {
            let mut reworded = Problems::default();
            reworded.extend(problems.into_iter().map(|problem| match problem.at {
                Some(_) => problem,
                None => problem.at(format!("inputs.{input}")).hint(rebind_hint(input)),
            }));
            reworded
        })?;
        pinned.location = Some(location.absolute()?);
        match (&pinned.source, &location) {
            (Source::Images { .. }, _) => return Self::pictures(&location).map(|_| pinned),
            (Source::Hub { .. }, Location::Folder(Folder::Hub(_))) if copy.is_none() => {
                return Ok(pinned);
            }
            (
                _,
                Location::Folder(Folder::Local(folder))
                | Location::Checkpoint(Folder::Local(folder)),
            ) => {
                let is_gone =
                    |name: &&String| inside(folder, name).is_ok_and(|file| !file.exists());
                if let Some(gone) = pinned.files().iter().find(is_gone) {
                    let message = format!("`{}` does not exist", folder.join(gone).display());
                    let problem =
                        Problem::error(Code::MissingInput, message).at(format!("inputs.{input}"));
                    return Err(problem.hint("restore it, or build the plan again").into());
                }
            }
            _ => {}
        }
        let mut found = Self::new(&location, pinned.files().to_vec(), cache, progress)?;
        pinned.require_digest(input, &found.digest())?;
        if let (Source::File { name, .. }, Source::File { name: first_name, .. }) =
            (&mut found.source, pinned.source)
        {
            *name = first_name;
        }
        Ok(found)
    }
}

fn rebind_hint(input: &str) -> String {
    format!("if it has moved, add `--input {input}=PATH`")
}
