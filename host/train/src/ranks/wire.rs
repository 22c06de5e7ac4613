//! Messages between ranks: a line of JSON each.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;

use recipec_plan::Problems;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_MESSAGE_BYTES: u64 = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// Every second, in both directions.
    Beat {
        progress: u64,
        is_waiting: bool,
    },
    /// A rank's part of an exchange, or the first rank's list of all parts.
    Value(Value),
    /// To the first rank, why another cannot go on. From it, that it has told the user.
    Failed(Problems),
    Done,
}

pub(super) fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub(super) fn receive<T: DeserializeOwned>(reader: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    reader.take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Reads no further than the message, so that the stream can go on to another use.
pub(super) fn receive_first<T: DeserializeOwned>(stream: &TcpStream) -> io::Result<T> {
    receive(&mut io::BufReader::with_capacity(1, stream.take(4096)))
}
