//! A user's `.bin` and `.idx` pair. The index is copied into the cache, and the tokens stay.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rayon::prelude::*;
use recipec_plan::{Code, Problem, Result};

use super::TokenFile;
use super::indexed::Bin;
use crate::Reading;
use recipec_store::Area;
use recipec_store::Task;
use recipec_store::cache_key;
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::Pinned;
use recipec_store::inputs::pair_of;

const INDEX: &str = "index";
const RANGE: &str = "range.json";

/// Refuses a pair that the plan's tokenizer cannot have made. `prefix` lies within `source`.
pub(crate) fn open(prefix: &Path, source: &Pinned, reading: &Reading) -> Result<TokenFile> {
    let remote = || Problem::error(Code::UnsupportedInput, "token files must be local");
    let watch = source.watch().ok_or_else(|| remote().at(prefix.display()).hint("bind a copy"))?;
    let [bin, idx] = pair_of(prefix);
    let name = bin.strip_prefix(watch.folder()).unwrap_or(&bin).to_string_lossy().into_owned();
    let len = watch.reading(&name, |bin| Ok(fs::metadata(bin).or_cannot("read", bin)?.len()))?;
    let with_index = |entry: &Path| {
        let bin = Bin::Watched { watch: watch.clone(), name: name.clone(), len };
        TokenFile::new(prefix, bin, files::map(&entry.join(INDEX))?)
    };
    let produce = |entry: &Path| {
        let mut index = File::open(&idx).or_cannot("read", &idx)?;
        File::create(entry.join(INDEX))
            .and_then(|mut copy| io::copy(&mut index, &mut copy))
            .or_cannot("write", entry)?;
        files::write_value(&entry.join(RANGE), &id_range(&with_index(entry)?, prefix, reading)?)
    };
    let open = |entry: &Path| Ok((with_index(entry)?, files::read_value(&entry.join(RANGE))?));
    // A pair on its own may be renamed, and keeps its digest.
    let within = source.files().iter().position(|file| *file == name);
    let key = cache_key(&format!("{} {within:?}", source.digest()));
    let (file, range) = reading.cached(source, (Area::Indexes, &key), produce, open)?;
    let Some(message) = misfit(range, file.id_bits(), reading.codec.spec().vocab_size) else {
        return Ok(file);
    };
    Err(Problem::error(Code::TokenOutOfRange, message)
        .at(prefix.display())
        .hint("bind the tokenizer that made the file: `--input tokenizer=PATH`")
        .into())
}

fn misfit((lowest, highest): (i64, i64), bits: u32, size: usize) -> Option<String> {
    if lowest < 0 || highest >= size as i64 {
        let id = if lowest < 0 { lowest } else { highest };
        return Some(format!(
            "the file holds the id {id}, and the tokenizer's ids end at {}",
            size - 1
        ));
    }
    (size as u128 > 1 << bits)
        .then(|| format!("the file's {bits}-bit ids cannot hold the tokenizer's {size} ids"))
}

fn id_range(file: &TokenFile, prefix: &Path, reading: &Reading) -> Result<(i64, i64)> {
    const CHUNK: u64 = 1 << 18;
    let name = format!("checking {}", files::name_of(prefix));
    let width = file.id_bits().div_ceil(8);
    let task = Task::begin(reading.progress, &name, file.tokens() * u64::from(width));
    let widen = |a: (i64, i64), b: (i64, i64)| (a.0.min(b.0), a.1.max(b.1));
    let chunk_range = |chunk: u64| {
        task.advance(CHUNK * u64::from(width));
        let ids = file.numbers(chunk * CHUNK..file.tokens().min((chunk + 1) * CHUNK))?;
        Ok(ids.into_iter().map(|id| (id, id)).fold((0, 0), widen))
    };
    let chunks = (0..file.tokens().div_ceil(CHUNK)).into_par_iter();
    chunks.map(chunk_range).try_reduce(|| (0, 0), |a, b| Ok(widen(a, b)))
}
