//! Sources whose content has been hashed.

use std::collections::BTreeMap;
use std::path::Path;

use recipec_plan::schema::Source;
use recipec_plan::wording::suggestion;
use recipec_plan::{Code, Plan, Problem, Problems, Result};

use super::{Binding, Location, inside};
use crate::corpus::pair_of;
use crate::{Cache, Progress, digest, files};

/// A plan's source, and where its content was found to be.
#[derive(Clone, Debug)]
pub struct Pinned {
    source: Source,
    /// Absolute. An inline source has none.
    location: Option<Location>,
}

impl Pinned {
    pub fn inline(name: String, text: String) -> Self {
        Self { source: Source::Inline { name, text }, location: None }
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
            Location::Folder(folder) => {
                let digests = used.iter().map(|name| of_file(&inside(folder, name)?));
                let digests = digests.collect::<Result<Vec<_>>>()?;
                let named = used.iter().zip(&digests).map(|(name, digest)| (&**name, &**digest));
                Source::Folder { path, digest: digest::rolled_up(named), files: used }
            }
            Location::Megatron(prefix) => {
                let [bin, idx] = pair_of(prefix);
                let digest =
                    digest::rolled_up([("bin", &*of_file(&bin)?), ("idx", &*of_file(&idx)?)]);
                Source::Megatron { path, digest }
            }
        };
        Ok(Self { source, location: Some(location.absolute()?) })
    }

    pub(crate) fn source(&self) -> &Source {
        &self.source
    }

    /// The file, folder or prefix; for an inline source, its name.
    pub(crate) fn path(&self) -> &Path {
        match (&self.location, &self.source) {
            (Some(location), _) => location.path(),
            (None, Source::Inline { name, .. }) => Path::new(name),
            (None, _) => Path::new(""),
        }
    }

    pub(crate) fn digest(&self) -> String {
        digest_of(&self.source)
    }

    /// The source as a plan in `folder`, an absolute path, records it.
    fn relative_to(&self, folder: &Path) -> Result<Source> {
        let mut source = self.source.clone();
        if let Some(recorded) = source.path_mut() {
            let relative =
                pathdiff::diff_paths(self.path(), folder).unwrap_or_else(|| self.path().into());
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

    /// Finds `source` at `path`, and checks that its content is what the plan pins.
    fn verify(
        input: &str,
        source: &Source,
        path: &Path,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let rebind = format!("if it has moved, add `--input {input}=PATH`");
        let location = Location::find(path).map_err(|problems| {
            let mut reworded = Problems::default();
            reworded.extend(problems.into_iter().map(|problem| match problem.at {
                Some(_) => problem,
                None => problem.at(format!("inputs.{input}")).hint(&rebind),
            }));
            reworded
        })?;
        let used =
            if let Source::Folder { files, .. } = source { files.clone() } else { Vec::new() };
        let is_gone = |name: &&String| inside(path, name).is_ok_and(|file| !file.exists());
        if let Some(gone) = used.iter().find(is_gone) {
            let message = format!("`{}` does not exist", path.join(gone).display());
            let problem = Problem::error(Code::MissingInput, message).at(format!("inputs.{input}"));
            return Err(problem.hint("restore it, or build the plan again").into());
        }
        let found = Self::new(&location, used, cache, progress)?;
        let (now, pinned) = (found.digest(), digest_of(source));
        if now != pinned || std::mem::discriminant(source) != std::mem::discriminant(&found.source)
        {
            let message = format!(
                "`{}` has changed since the plan was built\npinned: {pinned}\n found: {now}",
                path.display()
            );
            let problem = Problem::error(Code::ChangedInput, message).at(format!("inputs.{input}"));
            return Err(problem
                .hint(format!("restore it, or build the plan again; {rebind}"))
                .into());
        }
        Ok(Self { source: source.clone(), ..found })
    }
}

fn digest_of(source: &Source) -> String {
    match source {
        Source::File { digest, .. }
        | Source::Folder { digest, .. }
        | Source::Megatron { digest, .. } => digest.clone(),
        Source::Inline { text, .. } => digest::of_bytes(text.as_bytes()),
    }
}

/// The sources of each input.
#[derive(Clone, Debug, Default)]
pub struct Inputs(pub BTreeMap<String, Vec<Pinned>>);

impl Inputs {
    /// Verifies every source of a plan that lies in `folder`. `copies` replace their paths.
    pub fn verify(
        plan: &Plan,
        folder: &Path,
        copies: &[Binding],
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut problems = Problems::default();
        for Binding { name, .. } in
            copies.iter().filter(|copy| !plan.inputs.contains_key(&copy.name))
        {
            let problem =
                Problem::error(Code::UnknownKey, format!("the plan has no input `{name}`"));
            problems.push(problem.hint(suggestion(name, plan.inputs.keys())));
        }
        let mut inputs = Self::default();
        for (input, sources) in &plan.inputs {
            let copies: Vec<_> = copies.iter().filter(|copy| copy.name == *input).collect();
            let mut sources = sources.clone();
            let on_disk = sources.iter_mut().filter_map(Source::path_mut).count();
            if !copies.is_empty() && copies.len() != on_disk {
                let message =
                    format!("`{input}` has {on_disk} sources on disk, not {}", copies.len());
                let hint = "give a copy of each, in order; for other data, build a new plan";
                problems.push(Problem::error(Code::Conflict, message).hint(hint));
                continue;
            }
            let mut copies = copies.into_iter();
            let verified = sources.into_iter().filter_map(|mut source| {
                let Some(path) = source.path_mut() else {
                    return Some(Pinned { source, location: None });
                };
                let path =
                    copies.next().map_or_else(|| folder.join(path), |copy| copy.source.clone());
                problems.recover(Pinned::verify(input, &source, &path, cache, progress))
            });
            inputs.0.insert(input.clone(), verified.collect());
        }
        problems.require(Some(inputs))
    }

    /// The `inputs` section of a plan that lies in `folder`.
    pub fn relative_to(&self, folder: &Path) -> Result<BTreeMap<String, Vec<Source>>> {
        let folder = files::resolved(folder)?;
        let relative = |sources: &[Pinned]| -> Result<Vec<_>> {
            sources.iter().map(|pinned| pinned.relative_to(&folder)).collect()
        };
        self.0.iter().map(|(name, sources)| Ok((name.clone(), relative(sources)?))).collect()
    }
}
