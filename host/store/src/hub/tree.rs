//! The files of a commit: as the hub lists them, and as `huggingface_hub` caches that list.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::Path;

use recipec_schema::{Code, Problem, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::client::{Request, header};
use crate::files;

const MAX_PAGE_BYTES: u64 = 64 << 20;
const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Tree {
    format_version: u32,
    pub files: BTreeMap<String, Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub size: u64,
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Listed {
    path: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<Large>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Large {
    oid: String,
}

/// With the query of the next page, if there is one.
pub(super) fn get_json<T: DeserializeOwned>(request: &Request) -> Result<(T, Option<String>)> {
    request.get(
        || None,
        |response| {
            let is_next = |link: &&str| link.replace(['"', ' '], "").contains(">;rel=next");
            let next = header(&response, "link").and_then(|links| links.split('<').find(is_next));
            let query = next.and_then(|link| Some(link.split_once('>')?.0.split_once('?')?.1));
            let query = query.map(str::to_owned);
            Ok((serde_json::from_reader(BufReader::new(response.take(MAX_PAGE_BYTES)))?, query))
        },
    )
}

impl Tree {
    pub fn read(path: &Path) -> Option<Self> {
        files::read_value(path).ok().filter(|tree: &Self| tree.format_version == FORMAT_VERSION)
    }

    /// A mirror's links lead to the hub behind it, so every page is asked of `request.url` itself.
    pub fn fetch(request: &Request) -> Result<Self> {
        let (mut files, mut asked) = (BTreeMap::new(), BTreeSet::new());
        let mut next = Some("recursive=true".to_owned());
        while let Some(query) = next {
            let url = format!("{}?{query}", request.url);
            if !asked.insert(query) {
                let problem =
                    Problem::error(Code::Hub, "the hub lists the same page of files again");
                return Err(problem
                    .at(url)
                    .hint("use another HF_ENDPOINT, or bind a local copy")
                    .into());
            }
            let page: Vec<Listed>;
            (page, next) = get_json(&Request { url: &url, ..*request })?;
            for Listed { path, size, oid, lfs, xet_hash, .. } in
                page.into_iter().filter(|it| it.kind == "file")
            {
                let (lfs_size, lfs_sha256) = lfs.map(|large| (size, large.oid)).unzip();
                files.insert(path, Entry { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash });
            }
        }
        Ok(Self { format_version: FORMAT_VERSION, files })
    }
}
