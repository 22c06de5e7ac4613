//! Writes tensors into one file, or into shards with an index, as transformers names them.

use std::fs;
use std::path::Path;

use recipec_plan::schema::Dtype;
use recipec_plan::{Code, Problem, Result, json};
use recipec_store::files::IoContext;
use recipec_weights::tensor_file::{self, Entry, Piece, Verbatim};
use serde_json::Map;

/// A tensor that is read only when it is written.
pub(super) struct Pending<'a> {
    entry: Entry,
    dtype: Dtype,
    numbers: Box<dyn Fn() -> Result<Vec<f32>> + 'a>,
}

impl<'a> Pending<'a> {
    pub fn new(entry: Entry, dtype: Dtype, numbers: impl Fn() -> Result<Vec<f32>> + 'a) -> Self {
        Self { entry: entry.rounded(dtype), dtype, numbers: Box::new(numbers) }
    }

    fn piece(&self) -> Result<Piece> {
        Piece::rounded((self.numbers)()?, self.dtype).ok_or_else(|| {
            let message = format!(
                "`{}` has numbers too large for {}",
                self.entry.name,
                self.dtype.torch_name()
            );
            Problem::error(Code::NonFinite, message).hint("export with `--dtype f32`").into()
        })
    }
}

/// The number of the shard that each size goes into.
fn shards_of(sizes: impl Iterator<Item = u64>, most: u64) -> Vec<usize> {
    let (mut shard, mut used) = (0, 0);
    let place = |size: u64| {
        if used > 0 && used + size > most {
            (shard, used) = (shard + 1, 0);
        }
        used += size;
        shard
    };
    sizes.map(place).collect()
}

pub(super) fn write(
    folder: &Path,
    stem: &str,
    (mut own, verbatim): (Vec<Pending>, &[Verbatim]),
    shard_bytes: u64,
) -> Result<()> {
    // Each then starts at a multiple of its numbers' size.
    own.sort_by_key(|tensor| tensor.dtype != Dtype::F32);
    let sizes =
        || own.iter().map(|it| it.entry.bytes()).chain(verbatim.iter().map(Verbatim::bytes));
    let shards = shards_of(sizes(), shard_bytes);
    let count = shards.last().map_or(1, |last| last + 1);
    let name_of = |shard: usize| match count {
        1 => format!("{stem}.safetensors"),
        _ => format!("{stem}-{:05}-of-{count:05}.safetensors", shard + 1),
    };

    let (of_own, of_verbatim) = shards.split_at(own.len());
    for shard in 0..count {
        let within = |all: &[usize]| {
            all.partition_point(|&it| it < shard)..all.partition_point(|&it| it <= shard)
        };
        let (own, verbatim) = (&own[within(of_own)], &verbatim[within(of_verbatim)]);
        let entries = Vec::from_iter(own.iter().map(|it| it.entry.clone()));
        let path = folder.join(name_of(shard));
        tensor_file::write(&path, &entries, own.iter().map(Pending::piece), verbatim)?;
    }
    if count == 1 {
        return Ok(());
    }
    let names = own.iter().map(|it| &*it.entry.name).chain(verbatim.iter().map(|it| it.name));
    let files =
        Map::from_iter(names.zip(&shards).map(|(name, &it)| (name.into(), name_of(it).into())));
    let index = serde_json::json!({ "metadata": { "total_size": sizes().sum::<u64>() }, "weight_map": files });
    let path = folder.join(format!("{stem}.safetensors.index.json"));
    fs::write(&path, json::pretty(&index)).or_cannot("write", &path)
}
