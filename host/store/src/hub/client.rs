//! Requests to a Hugging Face hub. `reqwest` chooses the proxy, and keeps the token from other hosts.
//!
//! The `hf-hub` crate has no offline mode, and does not wait as long as a rate limit asks.

use std::error::Error;
use std::io::{self, Read};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use recipec_schema::{Code, Problem, Result};
use reqwest::blocking::{Client, Response};

use super::settings;

/// As many as `huggingface_hub` makes.
pub(super) const USUAL_TRIES: u32 = 6;
/// The hub's limits are counted over five minutes.
const LONGEST_WAIT_SECONDS: u64 = 900;

type Listener = Box<dyn Fn(Problem) + Send + Sync>;
static LISTENER: OnceLock<Listener> = OnceLock::new();

/// `tell` gets a note before each wait that the hub asks for.
pub fn tell_of_waits(tell: impl Fn(Problem) + Send + Sync + 'static) {
    _ = LISTENER.set(Box::new(tell));
}

static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| {
    Client::builder()
        .connect_timeout(Duration::from_secs(10))
        // For each read, so it only bounds a stall.
        .timeout(Duration::from_secs(300))
        .user_agent(concat!("recipec/", env!("CARGO_PKG_VERSION")))
        .build()
});

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `RateLimit: "api";r=0;t=55`, or else from `Retry-After`.
fn seconds_to_wait(response: &Response) -> Option<u64> {
    let of_limit = |key: &str| {
        let mut fields = header(response, "ratelimit")?.split([';', ',']);
        fields.find_map(|field| field.trim().strip_prefix(key)?.parse().ok())
    };
    let until_reset = of_limit("t=").filter(|_| of_limit("r=") == Some(0));
    until_reset.or_else(|| header(response, "retry-after")?.trim().parse().ok())
}

/// The innermost cause says most, and has no address, which may hold a signature.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

pub(super) struct Request<'a> {
    pub repository: &'a str,
    pub url: &'a str,
    pub tries: u32,
}

impl Request<'_> {
    fn failure<T>(&self, message: impl Into<String>, hint: &str) -> Result<T> {
        Err(Problem::error(Code::Hub, message)
            .at(format!("hf:{}", self.repository))
            .hint(hint)
            .into())
    }

    fn send(&self, range: Option<&str>) -> Result<Response, String> {
        let mut request = CLIENT.as_ref().map_err(|error| root_cause(error))?.get(self.url);
        if let Some(token) = settings::token() {
            request = request.bearer_auth(token);
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={range}"));
        }
        request.send().map_err(|error| root_cause(&error))
    }

    /// Asks from byte `range()` on if that is given, and has `receive` read the answer.
    /// Failures of the network or the server are tried again; a try that moved the range is free.
    pub fn get<T>(
        &self,
        range: impl Fn() -> Option<String>,
        mut receive: impl FnMut(Response) -> io::Result<T>,
    ) -> Result<T> {
        if settings::is_offline() {
            return self.failure(
                "HF_HUB_OFFLINE is set, and the cache lacks a file of this repository",
                "run `recipec fetch PLAN` where there is a network, or unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE",
            );
        }
        let mut failures = 0;
        loop {
            let asked = range();
            let (cause, wait) = match self.send(asked.as_deref()) {
                Err(cause) => (cause, None),
                Ok(response) if response.status().is_success() => match receive(response) {
                    Ok(received) => return Ok(received),
                    Err(error) => (root_cause(&error), None),
                },
                Ok(response) => (self.passing_fault(&response)?, seconds_to_wait(&response)),
            };
            failures += u32::from(range() == asked);
            if failures >= self.tries || wait.is_some_and(|wait| wait > LONGEST_WAIT_SECONDS) {
                return self.failure(
                    format!("cannot fetch {}: {cause}", self.url),
                    "check the network, any proxy, HF_ENDPOINT and the disk; HF_HUB_OFFLINE=1 uses only the cache",
                );
            }
            if let Some((seconds, tell)) = wait.zip(LISTENER.get()) {
                let note = Problem::note(
                    Code::Hub,
                    format!("the hub is busy, and asks to wait {seconds} s"),
                );
                tell(note.at(format!("hf:{}", self.repository)));
            }
            let pause = Duration::from_millis(250 << failures);
            std::thread::sleep(wait.map_or(pause, |seconds| Duration::from_secs(seconds + 1)));
        }
    }

    /// The cause of a failure that may pass. One that will not is an error.
    fn passing_fault(&self, response: &Response) -> Result<String> {
        match response.status().as_u16() {
            401 | 403 if header(response, "x-error-code") == Some("GatedRepo") => self.failure(
                "this repository is gated",
                "accept its terms on the hub, and set HF_TOKEN to your access token",
            ),
            status @ (401 | 403 | 404) => self.failure(
                format!("this repository or revision is missing, private or gated (HTTP {status})"),
                "check its name; for a private or gated one, set HF_TOKEN",
            ),
            status => Ok(format!("HTTP {status}")),
        }
    }
}

/// The body from byte `offset` of the file on, even from a server that ignores ranges.
pub(super) fn body_from(mut response: Response, offset: u64) -> io::Result<impl Read> {
    let skipped = if response.status() == 206 { 0 } else { offset };
    io::copy(&mut response.by_ref().take(skipped), &mut io::sink())?;
    Ok(response)
}
