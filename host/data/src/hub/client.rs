//! Requests to a Hugging Face hub, and the settings that its own clients read.
//!
//! The `hf-hub` crate ignores `HF_HUB_OFFLINE` and brings an async runtime for three requests.

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use recipec_plan::{Code, Problem, Result};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

const TRIES: u32 = 4;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let user_cache = || {
        variable("XDG_CACHE_HOME")
            .map_or(dirs::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
    };
    variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from)
}

pub(super) fn cache_folder() -> PathBuf {
    variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from)
}

pub(super) fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT")
        .unwrap_or("https://huggingface.co".into())
        .trim_end_matches('/')
        .to_owned()
}

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        // A download resumes where it stopped, so this only bounds a stall.
        .timeout_recv_body(Some(Duration::from_secs(600)))
        .user_agent(concat!("recipec/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
});

/// Asks for `url`, from byte `range()` on if that is given, and has `receive` read the answer.
/// Failures of the network or the server are tried again; a try that moved the range is free.
pub(super) fn get<T>(
    repository: &str,
    url: &str,
    range: impl Fn() -> Option<String>,
    mut receive: impl FnMut(Response<Body>) -> io::Result<T>,
) -> Result<T> {
    let fail = |message: String, hint: &str| {
        Err(Problem::error(Code::Hub, message).at(format!("hf:{repository}")).hint(hint).into())
    };
    if is_offline() {
        let hint = "run `recipec fetch PLAN` where there is a network, or unset HF_HUB_OFFLINE";
        return fail(
            "HF_HUB_OFFLINE is set, and the cache lacks a file of this repository".into(),
            hint,
        );
    }
    let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(home().join("token")).ok());
    let mut failures = 0;
    loop {
        let (mut request, asked) = (AGENT.get(url), range());
        if let Some(token) = &token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        if let Some(range) = &asked {
            request = request.header("Range", format!("bytes={range}"));
        }
        let cause = match request.call() {
            Err(error) => error.to_string(),
            Ok(response) => match response.status().as_u16() {
                200..300 => match receive(response) {
                    Ok(received) => return Ok(received),
                    Err(error) => error.to_string(),
                },
                401 | 403
                    if response
                        .headers()
                        .get("x-error-code")
                        .is_some_and(|code| code == "GatedRepo") =>
                {
                    let hint = "accept its terms on the hub, and set HF_TOKEN to your access token";
                    return fail("this repository is gated".into(), hint);
                }
                status @ (401 | 403 | 404) => {
                    let message = format!(
                        "this repository or revision is missing, private or gated (HTTP {status})"
                    );
                    return fail(
                        message,
                        "check its name; for a private or gated one, set HF_TOKEN",
                    );
                }
                status => format!("HTTP {status}"),
            },
        };
        failures += u32::from(range() == asked);
        if failures == TRIES {
            let hint =
                "check the network, HF_ENDPOINT and the disk; HF_HUB_OFFLINE=1 uses only the cache";
            return fail(format!("cannot fetch {url}: {cause}"), hint);
        }
        std::thread::sleep(Duration::from_millis(250 << failures));
    }
}

/// The body from byte `offset` of the file on, even from a server that ignores ranges.
pub(super) fn body_from(response: Response<Body>, offset: u64) -> io::Result<impl Read> {
    let skipped = if response.status() == 206 { 0 } else { offset };
    let mut body = response.into_body().into_reader();
    io::copy(&mut body.by_ref().take(skipped), &mut io::sink())?;
    Ok(body)
}
