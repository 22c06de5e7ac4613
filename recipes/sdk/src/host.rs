//! The calls to the host. Outside WebAssembly, [`crate::testing`] stands in for it.

use recipec_schema::exchange::{DescribeRequest, Handles};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::bindings::lift;
use crate::bindings::recipe::recipec::abi::{inputs, log, plugins};
use crate::messages::{from_json, to_json};
use crate::{BoundSource, Problems, Result};

const READ_BYTES: u32 = 1 << 20;
const RECORDS_AT_ONCE: u32 = 4096;

/// Otherwise a panic's message would be lost.
pub fn log_panics() {
    std::panic::set_hook(Box::new(|panic| log::write(&format!("{panic}\n"))));
}

pub fn log(line: &str) {
    log::write(&format!("{line}\n"));
}

pub fn entries(source: &BoundSource, path: &str) -> Result<Vec<String>> {
    Ok(inputs::entries(&source.id, path).map_err(lift)?)
}

pub fn read(source: &BoundSource, path: &str) -> Result<Vec<u8>> {
    let file = inputs::open(&source.id, path).map_err(lift)?;
    let mut bytes = Vec::new();
    loop {
        let piece = file.read(bytes.len() as u64, READ_BYTES).map_err(lift)?;
        bytes.extend_from_slice(&piece);
        if piece.len() < READ_BYTES as usize {
            return Ok(bytes);
        }
    }
}

pub fn records<T: DeserializeOwned>(
    source: &BoundSource,
    path: &str,
    format: &str,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let records = inputs::open_records(&source.id, path, &json!({ "format": format }).to_string())
        .map_err(lift)?;
    let batch = move || match records
        .next(RECORDS_AT_ONCE)
        .map_err(|problem| lift(problem).into())
        .transpose()?
        .and_then(|text| from_json::<Vec<T>>(&text))
    {
        Ok(batch) => Some(batch.into_iter().map(Ok).collect()),
        Err(problems) => Some(vec![Err(problems)]),
    };
    Ok(std::iter::from_fn(batch).flatten())
}

pub fn describe(
    plugin: &str,
    request: &DescribeRequest,
    problems: &mut Problems,
) -> Result<Handles> {
    let reply = plugins::describe(plugin, &to_json(request));
    problems.extend(reply.problems.into_iter().map(lift));
    from_json(&reply.value.ok_or_else(|| std::mem::take(problems))?)
}
