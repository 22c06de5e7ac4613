//! All the inputs of a plan.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use recipec_schema::schema::Source;
use recipec_schema::wording::suggestion;
use recipec_schema::{Code, Problem, Problems, Result};

use super::{Binding, Pinned};
use crate::{Environment, files, layout};

/// The sources of each input.
#[derive(Clone, Debug, Default)]
pub struct Inputs(pub BTreeMap<String, Vec<Pinned>>);

impl Inputs {
    /// Verifies the sources of a plan that lies in `folder`. `copies` replace their places.
    pub fn verify(
        sources: &BTreeMap<String, Vec<Source>>,
        folder: &Path,
        copies: &[Binding],
        environment: Environment,
    ) -> Result<Self> {
        let mut problems = Problems::default();
        // An earlier run takes the copies that this plan has no input for.
        let is_run = |source: &Source| matches!(source, Source::Folder { files, .. } if *files == layout::CHECKPOINT_FILES);
        let has_run = sources.values().flatten().any(is_run);
        let others: Vec<_> =
            copies.iter().filter(|copy| !sources.contains_key(&copy.name)).cloned().collect();
        for Binding { name, .. } in others.iter().filter(|_| !has_run) {
            let problem =
                Problem::error(Code::UnknownKey, format!("no input `{name}` is read here"));
            problems.push(problem.hint(suggestion(name, sources.keys())));
        }
        let mut inputs = Self::default();
        for (input, sources) in sources {
            let copies: Vec<_> = copies.iter().filter(|copy| copy.name == *input).collect();
            let outside =
                sources.iter().filter(|source| !matches!(source, Source::Inline { .. })).count();
            if !copies.is_empty() && (copies.len() != outside || outside != sources.len()) {
                let message = format!(
                    "`{input}` has {outside} sources outside the plan, not {}",
                    copies.len()
                );
                let hint = "give a copy of each, in order; for other data, build a new plan";
                problems.push(Problem::error(Code::Conflict, message).hint(hint));
                continue;
            }
            let verified = sources.iter().enumerate().filter_map(|(index, source)| {
                let copy = copies.get(index).map(|copy| &*copy.source);
                let mut pinned = problems.recover(Pinned::verify(
                    input,
                    source.clone(),
                    folder,
                    copy,
                    environment,
                ))?;
                pinned.copies.clone_from(&others);
                Some(pinned)
            });
            inputs.0.insert(input.clone(), verified.collect());
        }
        problems.require(Some(inputs))
    }

    /// The source of an input that has just one.
    pub fn only(&self, input: &str) -> Option<&Pinned> {
        self.0.get(input).filter(|sources| sources.len() == 1)?.first()
    }

    /// Marks the checkpoints among them, so that their own runs do not remove them.
    pub fn keep_checkpoints(&self) {
        for folder in self.0.values().flatten().filter_map(Pinned::checkpoint) {
            layout::keep(&folder, "A plan starts from this checkpoint.");
        }
    }

    /// The local files that it pins, besides pictures.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.0.values().flatten().filter_map(Pinned::watch).flat_map(|watch| watch.paths())
    }

    /// Whether each local source still lies where it was found.
    pub fn are_in_place(&self) -> bool {
        let is_local = |pinned: &&Pinned| {
            !matches!(pinned.source(), Source::Inline { .. } | Source::Hub { .. })
        };
        self.0.values().flatten().filter(is_local).all(|pinned| pinned.folder().exists())
    }

    /// Downloads and verifies every hub source.
    pub fn fetch(&self, environment: Environment) -> Result<()> {
        let mut sources = self
            .0
            .iter()
            .flat_map(|(input, sources)| sources.iter().map(move |pinned| (input, pinned)));
        sources.try_for_each(|(input, pinned)| {
            pinned.fetch(input, environment.cache, environment.progress)
        })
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
