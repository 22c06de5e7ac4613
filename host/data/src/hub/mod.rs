//! A Hugging Face repository at one commit, kept in the cache that transformers uses.

mod client;

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use recipec_plan::{Code, Problem, Result};
use serde::Deserialize;

use crate::files::{self, IoContext};
use crate::inputs::inside;
use crate::progress::Task;
use crate::{Progress, digest};

const MAX_LISTING_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub struct Repository {
    pub(crate) name: String,
    pub(crate) commit: String,
    listing: OnceLock<BTreeMap<String, Entry>>,
}

#[derive(Debug, Deserialize)]
struct Entry {
    path: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<Large>,
}

#[derive(Debug, Deserialize)]
struct Large {
    /// The file's SHA-256.
    oid: String,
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

fn get_json<T: serde::de::DeserializeOwned>(
    repository: &str,
    url: &str,
) -> Result<(T, Option<String>)> {
    client::get(
        repository,
        url,
        || None,
        |response| {
            let link = response.headers().get("link").and_then(|link| link.to_str().ok());
            let next = link.and_then(|link| {
                Some(link.strip_suffix(">; rel=\"next\"")?.strip_prefix('<')?.to_owned())
            });
            let body = io::BufReader::new(client::body_from(response, 0)?.take(MAX_LISTING_BYTES));
            Ok((serde_json::from_reader(body)?, next))
        },
    )
}

impl Repository {
    /// Resolves `ORG/REPO[@REVISION]` to a commit. A commit needs no request.
    pub(crate) fn find(spec: &str) -> Result<Self> {
        let (name, revision) = spec.split_once('@').unwrap_or((spec, "main"));
        let malformed = || {
            Problem::error(Code::Hub, format!("`hf:{spec}` names no repository"))
                .hint("write hf:ORG/REPO or hf:ORG/REPO@REVISION")
        };
        if !is_plain(name) || name.matches('/').count() > 1 || !is_plain(revision) {
            return Err(malformed().into());
        }
        let mut repository =
            Self { name: name.into(), commit: revision.into(), listing: OnceLock::new() };
        let is_commit = |text: &str| text.len() == 40 && is_hex(text);
        if !is_commit(revision) {
            #[derive(Deserialize)]
            struct Revision {
                sha: String,
            }
            let reference = repository.root().join("refs").join(revision);
            let url = format!(
                "{}/api/models/{name}/revision/{}",
                client::endpoint(),
                revision.replace('/', "%2F")
            );
            repository.commit = match fs::read_to_string(&reference) {
                Ok(commit) if client::is_offline() => commit.trim().to_owned(),
                _ => get_json::<Revision>(name, &url)?.0.sha,
            };
            if !is_commit(&repository.commit) {
                return Err(malformed().into());
            }
            if !client::is_offline() {
                files::write_atomically(&reference, repository.commit.as_bytes())?;
            }
        }
        Ok(repository)
    }

    fn folder_name(&self) -> String {
        format!("models--{}", self.name.replace('/', "--"))
    }

    fn root(&self) -> PathBuf {
        client::cache_folder().join(self.folder_name())
    }

    /// Holds the files that have been downloaded.
    pub(crate) fn snapshot(&self) -> PathBuf {
        self.root().join("snapshots").join(&self.commit)
    }

    pub(crate) fn cached(&self, file: &str) -> Result<Option<PathBuf>> {
        Ok(Some(inside(&self.snapshot(), file)?).filter(|path| path.is_file()))
    }

    fn listing(&self) -> Result<&BTreeMap<String, Entry>> {
        if let Some(listing) = self.listing.get() {
            return Ok(listing);
        }
        let (Self { name, commit, .. }, endpoint) = (self, client::endpoint());
        let mut next = Some(format!("{endpoint}/api/models/{name}/tree/{commit}?recursive=true"));
        let mut listing = BTreeMap::new();
        // The token goes only to the hub itself.
        while let Some(url) = next.filter(|url| url.starts_with(&format!("{endpoint}/"))) {
            let page: Vec<Entry>;
            (page, next) = get_json(name, &url)?;
            let page = page.into_iter().filter(|entry| entry.kind == "file");
            listing.extend(page.map(|entry| (entry.path.clone(), entry)));
        }
        Ok(self.listing.get_or_init(|| listing))
    }

    /// Every file's path; offline, those in the cache.
    pub(crate) fn files(&self) -> Result<Vec<String>> {
        if client::is_offline() && self.snapshot().is_dir() {
            return files::names_below(&self.snapshot());
        }
        Ok(self.listing()?.keys().cloned().collect())
    }

    fn entry(&self, file: &str) -> Result<&Entry> {
        self.listing()?.get(file).ok_or_else(|| {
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
        format!("{}/{}/resolve/{}/{file}", client::endpoint(), self.name, self.commit)
    }

    pub(crate) fn size(&self, file: &str) -> Result<u64> {
        Ok(self.entry(file)?.size)
    }

    /// The digest of a large file, which the hub knows without a download.
    pub(crate) fn listed_digest(&self, file: &str) -> Result<Option<String>> {
        if client::is_offline() {
            return Ok(None);
        }
        Ok(self.entry(file)?.lfs.as_ref().map(|large| format!("sha256:{}", large.oid)))
    }

    pub(crate) fn read_range(&self, file: &str, offset: u64, len: u64) -> Result<Vec<u8>> {
        let range = || Some(format!("{offset}-{}", offset + len.max(1) - 1));
        client::get(&self.name, &self.url(file), range, |response| {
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
        let id = entry.lfs.as_ref().map_or(&entry.oid, |large| &large.oid);
        if !is_hex(id) {
            return Err(self.corrupt(file));
        }
        let (link, blob) = (inside(&self.snapshot(), file)?, self.root().join("blobs").join(id));
        let lock = client::cache_folder()
            .join(".locks")
            .join(self.folder_name())
            .join(format!("{id}.lock"));
        let _lock = [&link, &blob, &lock]
            .into_iter()
            .try_for_each(|path| fs::create_dir_all(files::parent(path)))
            .and_then(|()| File::create(&lock))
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
        let mut out = OpenOptions::new()
            .append(true)
            .create(true)
            .open(&partial)
            .or_cannot("write", &partial)?;
        let done = || partial.metadata().map_or(0, |metadata| metadata.len());
        let task = Task::begin(progress, &format!("downloading {}/{file}", self.name), entry.size);
        task.advance(done());
        if done() < entry.size {
            let range = || (done() > 0).then(|| format!("{}-", done()));
            client::get(&self.name, &self.url(file), range, |response| {
                let (mut body, mut buffer) =
                    (client::body_from(response, done())?, vec![0; 1 << 18]);
                while done() < entry.size {
                    let count = Some(body.read(&mut buffer)?).filter(|&count| count > 0);
                    let count = count.ok_or(io::ErrorKind::UnexpectedEof)?;
                    out.write_all(&buffer[..count])?;
                    task.advance(count as u64);
                }
                out.sync_all()
            })?;
        }
        let is_whole = match &entry.lfs {
            Some(large) => digest::of_file_uncached(&partial)? == format!("sha256:{}", large.oid),
            None => done() == entry.size,
        };
        if !is_whole {
            _ = fs::remove_file(&partial);
            return Err(self.corrupt(file));
        }
        fs::rename(&partial, blob).or_cannot("write", blob)
    }

    fn corrupt(&self, file: &str) -> recipec_plan::Problems {
        Problem::error(
            Code::Hub,
            format!("the download of `{file}` does not have the digest that the hub lists"),
        )
        .at(format!("hf:{}", self.name))
        .hint("try again, and check any proxy or mirror")
        .into()
    }
}
