//! Sources whose content has been hashed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use recipec_schema::schema::Source;
use recipec_schema::{Code, Problem, Problems, Result};

use super::{Binding, Folder, LinkPolicy, Location, Watch};
use crate::files::inside;
use crate::{Cache, Environment, Progress, digest, files};

/// A plan's source, and where its content was found to be.
#[derive(Clone, Debug)]
pub struct Pinned {
    source: Source,
    /// Absolute. An inline source has none.
    location: Option<Location>,
    /// For local files.
    watch: Option<Arc<Watch>>,
    /// For a picture folder that a build has just bound: its records decide its digest.
    awaits_digest: Option<LinkPolicy>,
    /// For an earlier run: where the weights that it refers to have moved.
    pub(super) copies: Vec<Binding>,
}

impl Pinned {
    fn at(source: Source, location: Option<Location>) -> Self {
        Self { source, location, watch: None, awaits_digest: None, copies: Vec::new() }
    }

    pub fn inline(name: String, text: String) -> Self {
        Self::at(Source::Inline { name, text }, None)
    }

    /// Hashes a location. Of a folder, only the files in `used` count.
    pub fn new(
        location: &Location,
        used: Vec<String>,
        links: &LinkPolicy,
        Environment { cache, progress }: Environment,
    ) -> Result<Self> {
        if let Location::Folder(Folder::Local(folder))
        | Location::Checkpoint(Folder::Local(folder), _) = location
        {
            links.check(folder, &used)?;
        }
        let absolute = location.absolute()?;
        let watch = absolute.local_files(&used).map(|(folder, names)| {
            let location = location.clone();
            let used = used.clone();
            let cache = cache.clone();
            Watch::new(folder, names, progress, move |_, progress| {
                location.digest(&used, &cache, progress)
            })
        });
        let watch = watch.transpose()?.map(Arc::new);
        let digest = match &watch {
            Some(watch) => watch.digest().to_owned(),
            None => location.digest(&used, cache, progress)?,
        };
        let path = String::new();
        let source = match location {
            Location::File(file) => Source::File { path, name: files::name_of(file), digest },
            Location::Folder(Folder::Hub(hub)) => {
                let repository = hub.name.clone();
                let commit = hub.commit.clone();
                Source::Hub {
                    repository,
                    selection: hub.selection.clone(),
                    commit,
                    digest,
                    files: used,
                }
            }
            Location::Folder(_) | Location::Checkpoint(..) => {
                Source::Folder { path, digest, files: used }
            }
            Location::Megatron(_) => Source::Megatron { path, digest },
        };
        Ok(Self { watch, ..Self::at(source, Some(absolute)) })
    }

    /// A folder of the pictures that records name. Opening the data pins it.
    pub fn pictures(location: &Location, links: &LinkPolicy) -> Result<Self> {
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
            awaits_digest: Some(links.clone()),
            ..Self::at(source, Some(location.absolute()?))
        })
    }

    /// Hashes the pictures that the records name, for the plan or against it.
    pub fn settle_pictures(
        &mut self,
        input: &str,
        names: Vec<String>,
        Environment { cache, progress }: Environment,
    ) -> Result<Arc<Watch>> {
        let folder = self.path();
        let cache = cache.clone();
        let links = self.awaits_digest.take();
        links.iter().try_for_each(|links| links.check(&folder, &names))?;
        let watch = Watch::new(folder.clone(), names, progress, move |names, progress| {
            digest::of_many_files(&folder, names, &cache, progress)
        })?;
        if let (Source::Images { digest, .. }, Some(_)) = (&mut self.source, links) {
            watch.digest().clone_into(digest);
        }
        self.require_digest(input, watch.digest()).map(|()| watch.into())
    }

    /// It has one unless it is inline or on a hub.
    pub fn watch(&self) -> Option<&Arc<Watch>> {
        self.watch.as_ref()
    }

    /// Refuses files that have been written to since they were hashed.
    pub fn require_untouched(&self) -> Result<()> {
        self.watch.iter().try_for_each(|watch| watch.require_untouched())
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn location(&self) -> Option<&Location> {
        self.location.as_ref()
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
        matches!(self.location, Some(Location::Checkpoint(..))).then(|| self.path())
    }

    /// What the names of its files are relative to.
    pub fn folder(&self) -> PathBuf {
        match &self.location {
            Some(Location::Folder(folder) | Location::Checkpoint(folder, _)) => folder.path(),
            Some(location) => files::parent(&location.path()).to_owned(),
            None => PathBuf::new(),
        }
    }

    /// Its content and its name, which decides how it is read and is in the places of its faults.
    pub fn cache_identity(&self) -> String {
        match &self.source {
            Source::File { name, .. } | Source::Inline { name, .. } => {
                format!("{} {name}", self.digest())
            }
            _ => self.digest(),
        }
    }

    /// The files of a folder that the digest covers.
    pub fn files(&self) -> &[String] {
        match &self.source {
            Source::Folder { files, .. } | Source::Hub { files, .. } => files,
            _ => &[],
        }
    }

    /// The folder, if the digest covers each of `names`: a plan reads nothing that it does not pin.
    pub fn folder_with(&self, names: &[impl AsRef<str>]) -> Result<&Folder> {
        let is_pinned = |name: &str| self.files().iter().any(|file| file == name);
        match &self.location {
            Some(Location::Folder(folder) | Location::Checkpoint(folder, _))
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

    pub fn digest(&self) -> String {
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
        source: Source,
        folder: &Path,
        copy: Option<&Path>,
        environment: Environment,
    ) -> Result<Self> {
        let recorded = Location::recorded(&source, folder);
        let mut pinned = Self::at(source, None);
        let links = LinkPolicy::anywhere();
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
            (Source::Images { .. }, _) => return Self::pictures(&location, &links).map(|_| pinned),
            (Source::Hub { .. }, Location::Folder(Folder::Hub(_))) if copy.is_none() => {
                return Ok(pinned);
            }
            (
                _,
                Location::Folder(Folder::Local(folder))
                | Location::Checkpoint(Folder::Local(folder), _),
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
        let mut found = Self::new(&location, pinned.files().to_vec(), &links, environment)?;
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
