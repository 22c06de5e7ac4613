//! A Hugging Face repository at one commit, kept in the cache that transformers uses.

mod client;
mod settings;
mod tree;

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use recipec_schema::{Code, Problem, Result};
use serde::Deserialize;

pub use self::client::tell_of_waits;
use self::client::{Request, USUAL_TRIES};
pub(crate) use self::settings::cache_folder;
use self::tree::{Entry, Tree};
use crate::files::inside;
use crate::files::{self, IoContext};
use crate::progress::Task;
use crate::{Progress, digest, layout};

const DATA_SETS: &str = "datasets/";

/// The part of a data set that the user has named.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub subset: Option<&'a str>,
    pub split: Option<&'a str>,
}

impl<'a> Selection<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let mut selection = Self::default();
        for choice in text.split(',').skip(1) {
            let earlier = match choice.split_once('=')? {
                ("subset", name) => selection.subset.replace(name),
                ("split", name) => selection.split.replace(name),
                _ => return None,
            };
            earlier.is_none().then_some(())?;
        }
        Some(selection)
    }
}

#[derive(Debug)]
pub struct Repository {
    pub(crate) name: String,
    pub(crate) commit: String,
    /// What follows a data set's name, as written.
    pub(crate) selection: String,
    /// Or why neither the cache nor the hub has it.
    tree: OnceLock<Result<Tree>>,
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Names go into URLs and cache paths.
fn is_plain(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    name.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.') && part.bytes().all(is_allowed))
}

impl Repository {
    /// Resolves `[datasets/]ORG/REPO[@REVISION]` to a commit. A commit needs no request.
    pub(crate) fn find(spec: &str) -> Result<Self> {
        let (named, selection) = spec.split_at(spec.find(',').unwrap_or(spec.len()));
        let (name, revision) = named.split_once('@').unwrap_or((named, "main"));
        let malformed = || {
            Problem::error(Code::Hub, format!("`hf:{spec}` names no repository"))
                .hint("write hf:ORG/REPO[@REVISION], or hf:datasets/ORG/NAME[@REVISION][,subset=NAME][,split=NAME]")
        };
        let own = name.strip_prefix(DATA_SETS);
        let is_selected = selection.is_empty() || own.and(Selection::parse(selection)).is_some();
        let is_named = is_plain(name) && own.unwrap_or(name).matches('/').count() <= 1;
        if !(is_named && is_plain(revision) && is_selected) {
            return Err(malformed().into());
        }
        let mut repository = Self {
            name: name.into(),
            commit: revision.into(),
            selection: selection.into(),
            tree: OnceLock::new(),
        };
        let is_commit = |text: &str| text.len() == 40 && is_hex(text);
        if is_commit(revision) {
            return Ok(repository);
        }
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let reference = repository.root().join("refs").join(revision);
        let known = fs::read_to_string(&reference).ok().map(|commit| commit.trim().to_owned());
        let url = repository.api(&format!("revision/{}", revision.replace('/', "%2F")));
        let answer = tree::get_json::<Revision>(&repository.request(&url, known.is_some()));
        repository.commit = match (answer, &known) {
            (Ok((revision, _)), _) => revision.sha,
            // As in `huggingface_hub`, the cache stands in for a hub that does not answer.
            (Err(_), Some(known)) => known.clone(),
            (Err(problems), None) => return Err(problems),
        };
        if !is_commit(&repository.commit) {
            return Err(malformed().into());
        }
        if known.as_ref() != Some(&repository.commit) {
            // The cache may be read-only.
            _ = files::write_atomically(&reference, repository.commit.as_bytes());
        }
        Ok(repository)
    }

    /// Present for a data set.
    pub fn selection(&self) -> Option<Selection<'_>> {
        Selection::parse(&self.selection).filter(|_| self.name.starts_with(DATA_SETS))
    }

    /// With its kind in front.
    fn full_name(&self) -> String {
        format!("{}{}", if self.selection().is_some() { "" } else { "models/" }, self.name)
    }

    fn api(&self, path: &str) -> String {
        format!("{}/api/{}/{path}", settings::endpoint(), self.full_name())
    }

    /// Where the cache `can_stand_in`, a failure is not waited out.
    fn request<'a>(&'a self, url: &'a str, can_stand_in: bool) -> Request<'a> {
        Request { repository: &self.name, url, tries: if can_stand_in { 1 } else { USUAL_TRIES } }
    }

    fn folder_name(&self) -> String {
        self.full_name().replace('/', "--")
    }

    fn root(&self) -> PathBuf {
        cache_folder().join(self.folder_name())
    }

    /// Holds the files that have been downloaded.
    pub(crate) fn snapshot(&self) -> PathBuf {
        self.root().join("snapshots").join(&self.commit)
    }

    pub(crate) fn cached(&self, file: &str) -> Result<Option<PathBuf>> {
        Ok(Some(inside(&self.snapshot(), file)?).filter(|path| path.is_file()))
    }

    /// A commit's files never change, so the hub is asked once.
    fn tree(&self) -> Result<&Tree> {
        let load = || {
            let path = self.root().join("trees").join(format!("{}.json", self.commit));
            if let Some(tree) = Tree::read(&path) {
                return Ok(tree);
            }
            let url = self.api(&format!("tree/{}", self.commit));
            let tree = Tree::fetch(&self.request(&url, false))?;
            _ = files::write_atomically(&path, serde_json::json!(tree).to_string().as_bytes());
            Ok(tree)
        };
        self.tree.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Every file's path; offline, or if the hub cannot list them, those in the cache.
    pub fn files(&self) -> Result<Vec<String>> {
        if self.snapshot().is_dir() && (settings::is_offline() || self.tree().is_err()) {
            return layout::names_below(&self.snapshot(), |_| Ok(()));
        }
        Ok(self.tree()?.files.keys().cloned().collect())
    }

    fn entry(&self, file: &str) -> Result<&Entry> {
        self.tree()?.files.get(file).ok_or_else(|| {
            let problem = Problem::error(
                Code::MissingInput,
                format!("`hf:{}` has no file `{file}`", self.name),
            );
            problem.hint("check that it is a model for transformers").into()
        })
    }

    fn url(&self, file: &str) -> String {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let file: String = file.bytes().map(escape).collect();
        format!("{}/{}/resolve/{}/{file}", settings::endpoint(), self.name, self.commit)
    }

    pub(crate) fn size(&self, file: &str) -> Result<u64> {
        Ok(self.entry(file)?.size)
    }

    /// The digest of a large file, which the hub knows without a download.
    pub(crate) fn listed_digest(&self, file: &str) -> Result<Option<String>> {
        if self.tree().is_err() {
            return Ok(None);
        }
        Ok(self.entry(file)?.lfs_sha256.as_ref().map(|hash| format!("sha256:{hash}")))
    }

    pub(crate) fn read_range(&self, file: &str, offset: u64, len: u64) -> Result<Vec<u8>> {
        let range = || Some(format!("{offset}-{}", offset + len.max(1) - 1));
        self.request(&self.url(file), false).get(range, |response| {
            let mut bytes = Vec::new();
            client::body_from(response, offset)?.take(len).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
    }

    /// The file's place in the cache, after a download if it is not there.
    pub(crate) fn download(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        if let Some(path) = self.cached(file)? {
            return Ok(path);
        }
        let entry = self.entry(file)?;
        let id = entry.lfs_sha256.as_ref().unwrap_or(&entry.blob_id);
        if !is_hex(id) {
            return Err(self.corrupt(file));
        }
        let link = inside(&self.snapshot(), file)?;
        let blob = self.root().join("blobs").join(id);
        let lock =
            cache_folder().join(".locks").join(self.folder_name()).join(format!("{id}.lock"));
        let _lock = [&link, &blob, &lock]
            .into_iter()
            .try_for_each(|path| fs::create_dir_all(files::parent(path)))
            .and_then(|()| files::unlinked().write(true).create(true).open(&lock))
            .and_then(|lock| lock.lock().map(|()| lock))
            .or_cannot("write", &self.root())?;
        if !blob.is_file() {
            self.fetch_blob(file, entry, &blob, progress)?;
        }
        if !link.is_file() {
            _ = fs::remove_file(&link);
            let target =
                Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(id);
            std::os::unix::fs::symlink(target, &link).or_cannot("write", &link)?;
        }
        Ok(link)
    }

    fn fetch_blob(
        &self,
        file: &str,
        entry: &Entry,
        blob: &Path,
        progress: &dyn Progress,
    ) -> Result<()> {
        let partial = blob.with_added_extension("incomplete");
        let mut out = files::unlinked()
            .append(true)
            .create(true)
            .open(&partial)
            .or_cannot("write", &partial)?;
        let done = || partial.metadata().map_or(0, |metadata| metadata.len());
        let task = Task::begin(progress, &format!("downloading {}/{file}", self.name), entry.size);
        task.advance(done());
        if done() < entry.size {
            let range = || (done() > 0).then(|| format!("{}-", done()));
            self.request(&self.url(file), false).get(range, |response| {
                let mut body = client::body_from(response, done())?;
                let mut buffer = vec![0; 1 << 18];
                while done() < entry.size {
                    let count = Some(body.read(&mut buffer)?).filter(|&count| count > 0);
                    let count = count.ok_or(io::ErrorKind::UnexpectedEof)?;
                    out.write_all(&buffer[..count])?;
                    task.advance(count as u64);
                }
                out.sync_all()
            })?;
        }
        let is_whole = match &entry.lfs_sha256 {
            Some(hash) => digest::of_file_uncached(&partial)? == format!("sha256:{hash}"),
            None => done() == entry.size,
        };
        if !is_whole {
            _ = fs::remove_file(&partial);
            return Err(self.corrupt(file));
        }
        fs::rename(&partial, blob).or_cannot("write", blob)
    }

    fn corrupt(&self, file: &str) -> recipec_schema::Problems {
        Problem::error(
            Code::Hub,
            format!("the download of `{file}` does not have the digest that the hub lists"),
        )
        .at(format!("hf:{}", self.name))
        .hint("try again, and check any proxy or mirror")
        .into()
    }
}
