//! The environment variables of `huggingface_hub`, read as it reads them.

use std::path::PathBuf;

/// The first of `names` that is set.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}

/// With `~` and `$NAME` expanded: a job script or a container passes them on as they are.
fn path(names: &[&str]) -> Option<PathBuf> {
    let home = || dirs::home_dir()?.into_os_string().into_string().ok();
    let text = variable(names)?;
    Some(
        shellexpand::full_with_context_no_errors(&text, home, |name| variable(&[name]))
            .into_owned()
            .into(),
    )
}

fn home() -> PathBuf {
    let user_cache =
        || path(&["XDG_CACHE_HOME"]).unwrap_or(dirs::home_dir().unwrap_or_default().join(".cache"));
    path(&["HF_HOME"]).unwrap_or_else(|| user_cache().join("huggingface"))
}

pub(crate) fn cache_folder() -> PathBuf {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home().join("hub"))
}

pub(super) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn endpoint() -> String {
    let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    endpoint.trim_end_matches('/').to_owned()
}

pub(super) fn token() -> Option<String> {
    let cleaned = |text: String| {
        Some(text.replace(['\r', '\n'], "").trim().to_owned()).filter(|it| !it.is_empty())
    };
    let stored = || {
        std::fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token")))
            .ok()
    };
    let given = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(cleaned);
    given.or_else(|| cleaned(stored()?)).filter(|_| !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]))
}
