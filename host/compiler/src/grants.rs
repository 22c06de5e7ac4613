//! The sources that the user bound: all that a guest can read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use recipec_data::hub_data::files_of_split;
use recipec_data::listing::{DataKind, data_files};
use recipec_data::text::{TextInput, TextSettings};
use recipec_plan::exchange::{BoundSource, InputDeclaration, Manifest};
use recipec_plan::schema::Source;
use recipec_plan::split::part_named;
use recipec_plan::wording::suggestion;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_sandbox::{GuestFile, GuestRecords, Host, Reply};
use recipec_store::digest::{self, Stamp};
use recipec_store::files::inside;
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::{Binding, Folder, LinkPolicy, Location, changed};
use recipec_store::{Cache, Silent, layout};

use crate::{Arguments, records};

pub(crate) struct Grant {
    pub input: String,
    pub location: Location,
    pub links: LinkPolicy,
    bound: BoundSource,
    /// `data.encoding`, unless a guest names another, and `data.delimiter`.
    reading: (String, Option<String>),
    /// The paths that a guest has opened. They shaped the plan, so it pins them.
    opened: Mutex<BTreeSet<String>>,
    /// Each file, as it was when it was first looked at.
    stamps: Mutex<BTreeMap<PathBuf, Option<Stamp>>>,
}

impl Grant {
    pub fn opened(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.opened.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stamps(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Option<Stamp>>> {
        self.stamps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn files_read(&self) -> Vec<PathBuf> {
        self.stamps().keys().cloned().collect()
    }

    /// Refuses a file that has been written to since a guest read it.
    pub fn require_untouched(&self) -> Result<()> {
        let stamps = self.stamps();
        let touched = stamps.iter().find(|(file, stamp)| Stamp::of(file) != **stamp);
        touched.map_or(Ok(()), |(file, _)| Err(changed(file)))
    }

    /// The folder that holds a path of this source, and its name there.
    pub fn resolve(&self, path: &str) -> Result<(Folder, String)> {
        match &self.location {
            Location::Folder(folder) => {
                inside(&folder.path(), path)?;
                self.links.check(&folder.path(), &[path])?;
                Ok((folder.clone(), path.to_owned()))
            }
            Location::File(file) if path.is_empty() => {
                Ok((Folder::Local(files::parent(file).into()), files::name_of(file)))
            }
            Location::File(_) => {
                Err(denied(format!("`{}` is a file, and has no `{path}` inside", self.bound.id)))
            }
            Location::Megatron(_) | Location::Checkpoint(..) => {
                let message =
                    format!("a {} source cannot serve as `{}`", self.location.kind(), self.input);
                let problem = Problem::error(Code::UnsupportedInput, message)
                    .at(self.location.path().display());
                Err(problem.hint("`recipec recipes` says what each input takes").into())
            }
        }
    }

    /// The file on disk. From now on the plan pins it.
    fn resolve_file(&self, path: &str) -> Result<PathBuf> {
        self.find_file(path).inspect(|_| _ = self.opened().insert(path.to_owned()))
    }

    /// The paths that reading `path` as records opens: a folder itself stands for its tables.
    pub fn record_files(&self, path: &str) -> Result<Vec<String>> {
        match &self.location {
            Location::Folder(Folder::Local(folder)) if path.is_empty() => {
                data_files(folder, DataKind::Table, &self.links, &mut Problems::default())
            }
            Location::Folder(folder @ Folder::Hub(hub))
                if let Some(selection) = hub.selection().filter(|_| path.is_empty()) =>
            {
                let wanted = (DataKind::Table, part_named(&self.input).unwrap_or(0));
                files_of_split(folder, (&hub.files()?, selection), wanted, &mut Problems::default())
            }
            _ => Ok(vec![path.to_owned()]),
        }
    }

    fn find_file(&self, path: &str) -> Result<PathBuf> {
        let (folder, name) = self.resolve(path)?;
        let file = folder.local(&name, &Silent)?;
        if !file.is_file() {
            let message = format!("`{}` has no file `{path}`", self.input);
            return Err(Problem::error(Code::MissingInput, message)
                .hint("bind a folder that holds it")
                .into());
        }
        self.stamps().entry(file.clone()).or_insert_with(|| Stamp::of(&file));
        Ok(file)
    }
}

fn denied(message: String) -> Problems {
    let hint = "a component can read only the sources that its request lists";
    Problem::error(Code::AccessDenied, message).hint(hint).into()
}

/// The hub repositories that the manifest names, for inputs that the user left unbound.
fn defaults(manifest: &Manifest, bindings: &[Binding], problems: &mut Problems) -> Vec<Binding> {
    let unbound = manifest
        .inputs
        .iter()
        .filter(|input| !bindings.iter().any(|bound| bound.name == input.name));
    let bind = |InputDeclaration { name, default, .. }: &InputDeclaration| {
        let source = default.as_ref()?;
        let note = Problem::note(
            Code::DefaultInput,
            format!("`{name}` is not bound, so the recipe's `{source}` is used"),
        );
        problems.push(note.hint(format!("choose another with `--input {name}=SOURCE`")));
        Some(Binding { name: name.clone(), source: source.into() })
    };
    unbound.filter_map(bind).collect()
}

/// A run resumes from the commit or the checkpoint that it began with, whatever has come since.
fn as_first_bound(Binding { name, source }: &Binding, arguments: &Arguments) -> Option<PathBuf> {
    let named = source.to_str().and_then(|it| it.strip_prefix("hf:"));
    arguments.resumed?.inputs.get(name)?.iter().find_map(|pinned| {
        let place = Location::recorded(pinned, arguments.folder)?;
        let is_meant = match pinned {
            Source::Hub { repository, selection, .. } => {
                named == Some(&format!("{repository}{selection}"))
            }
            _ => layout::is_run(source) && files::is_same_file(&place.join("../.."), source),
        };
        is_meant.then_some(place)
    })
}

fn find(source: &Path, links: &LinkPolicy) -> Result<Location> {
    let location = Location::find(source)?;
    if let (Location::Checkpoint(..), Ok(within)) =
        (&location, location.path().strip_prefix(source))
    {
        links.check(source, &[within.to_string_lossy()])?;
    }
    Ok(location)
}

#[derive(Default)]
pub(crate) struct Grants(pub Vec<Arc<Grant>>);

impl Grants {
    /// The sources that exist, and whether that is all of them.
    pub fn bind(
        manifest: &Manifest,
        arguments @ Arguments { inputs: bindings, settings, links, .. }: &Arguments,
        problems: &mut Problems,
    ) -> (Self, bool) {
        let declared = || manifest.inputs.iter().map(|input| &input.name);
        let setting = |key| Some(settings.iter().rfind(|it| it.key == key)?.text.clone());
        let reading =
            (setting("data.encoding").unwrap_or("utf-8".into()), setting("data.delimiter"));
        let mut grants = Self::default();
        let bindings = [bindings, &defaults(manifest, bindings, problems)[..]].concat();
        for binding @ Binding { name, source } in &bindings {
            if !declared().any(|input| input == name) {
                let message = format!("the recipe has no input `{name}`");
                problems.push(
                    Problem::error(Code::UnknownKey, message)
                        .at(format!("inputs.{name}"))
                        .hint(suggestion(name, declared())),
                );
                continue;
            }
            let source = as_first_bound(binding, arguments).unwrap_or(source.clone());
            let Some(location) = problems.recover(find(&source, links)) else { continue };
            let mut bound = BoundSource::default();
            bound.id =
                format!("{name}/{}", grants.0.iter().filter(|grant| grant.input == *name).count());
            bound.input.clone_from(name);
            bound.kind = location.kind().to_owned();
            if let Location::File(file) = &location {
                bound.name = files::name_of(file);
            }
            grants.0.push(Arc::new(Grant {
                input: name.clone(),
                location,
                bound,
                reading: reading.clone(),
                links: (*links).clone(),
                opened: Mutex::default(),
                stamps: Mutex::default(),
            }));
        }
        let all_found = grants.0.len() == bindings.len();
        (grants, all_found)
    }

    pub fn by_input(&self) -> BTreeMap<String, Vec<BoundSource>> {
        let mut inputs: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for grant in &self.0 {
            inputs.entry(grant.input.clone()).or_default().push(grant.bound.clone());
        }
        inputs
    }

    /// Where the sources lie, and how their text is read.
    pub fn identity(&self) -> String {
        let place = |grant: &Arc<Grant>| {
            (files::resolved(&grant.location.path()).ok(), grant.reading.clone())
        };
        format!("{:?}", Vec::from_iter(self.0.iter().map(place)))
    }

    pub fn digest_of(&self, source: &str, path: &str, cache: &Cache) -> Result<String> {
        digest::of_file(&self.find(source)?.find_file(path)?, cache, &Silent)
    }

    /// What a plugin may read, when a recipe passes it `sources`.
    pub fn narrowed_to(&self, sources: &[BoundSource]) -> Result<Self> {
        sources.iter().map(|source| self.find(&source.id).cloned()).collect::<Result<_>>().map(Self)
    }

    pub fn find(&self, id: &str) -> Result<&Arc<Grant>> {
        let grant = self.0.iter().find(|grant| grant.bound.id == id);
        grant.ok_or_else(|| denied(format!("no source `{id}` was granted")))
    }
}

impl Host for Grants {
    fn entries(&self, source: &str, path: &str) -> Result<Vec<String>> {
        let (folder, path) = self.find(source)?.resolve(path)?;
        folder.entries(&path)
    }

    fn open(&self, source: &str, path: &str) -> Result<Box<dyn GuestFile>> {
        let path = self.find(source)?.resolve_file(path)?;
        let file = File::open(&path).or_cannot("read", &path)?;
        let size = file.metadata().or_cannot("read", &path)?.len();
        Ok(Box::new(OpenFile { file, size, path }))
    }

    fn open_records(
        &self,
        source: &str,
        path: &str,
        options: &str,
    ) -> Result<Box<dyn GuestRecords>> {
        let grant = self.find(source)?;
        let input = |name: &String| {
            let file = grant.resolve_file(name)?;
            let name = if name.is_empty() { files::name_of(&file) } else { name.clone() };
            Ok(TextInput::on_disk(file, &name))
        };
        let inputs = grant.record_files(path)?.iter().map(input).collect::<Result<_>>()?;
        let (encoding, delimiter) = &grant.reading;
        records::open(inputs, options, TextSettings::new(encoding, delimiter.as_deref())?)
    }

    fn size_of_records(&self, source: &str, path: &str) -> u64 {
        let names = self.find(source).and_then(|grant| grant.record_files(path));
        names
            .iter()
            .flatten()
            .flat_map(|name| self.open(source, name))
            .map(|file| file.size())
            .sum()
    }

    fn describe(&self, _: &str, _: &str) -> Reply {
        Reply { value: None, problems: denied("only a recipe's `build` may call a plugin".into()) }
    }
}

struct OpenFile {
    file: File,
    size: u64,
    path: PathBuf,
}

impl GuestFile for OpenFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&mut self, offset: u64, len: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size.saturating_sub(offset).min(len.into()) as usize];
        self.file.read_exact_at(&mut bytes, offset).or_cannot("read", &self.path)?;
        Ok(bytes)
    }
}
