//! `cache`.

use recipec_plan::Result;
use recipec_plan::wording::{byte_size, grouped};
use recipec_sandbox::compiled_components;
use recipec_store::Cache;
use recipec_store::files::IoContext;
use serde_json::{Map, json};

use crate::arguments::CacheAction;
use crate::console::Console;

pub fn cache(action: Option<CacheAction>, console: &Console) -> Result<()> {
    let cache = Cache::from_environment()?;
    match action {
        None => {}
        Some(CacheAction::Share) => cache.share()?,
        Some(CacheAction::Clear) => {
            cache.clear()?;
            let components = compiled_components(cache.root());
            if components.exists() {
                std::fs::remove_dir_all(&components).or_cannot("remove", &components)?;
            }
        }
    }
    let mut usage = cache.usage()?;
    usage.retain(|area| area.entries > 0);
    let root = cache.root().display().to_string();
    let bytes = usage.iter().map(|it| it.bytes).sum::<u64>();

    let access = if cache.is_shared() { "shared with its group" } else { "yours alone" };
    let mut lines = vec![format!("{root}, {access}")];
    lines.extend(usage.iter().map(|it| {
        format!(
            "  {:<14} {:>7} {:>9}",
            it.area.name(),
            grouped(it.entries),
            byte_size(it.bytes as f64)
        )
    }));
    lines.push(format!(
        "{} of at most {}",
        byte_size(bytes as f64),
        byte_size(cache.limit() as f64)
    ));
    if action == Some(CacheAction::Clear) && !usage.is_empty() {
        lines.push("what is left is in use".to_owned());
    }
    let kinds = Map::from_iter(
        usage
            .iter()
            .map(|it| (it.area.name(), json!({ "entries": it.entries, "bytes": it.bytes }))),
    );
    let value = json!({ "cache": root, "shared": cache.is_shared(), "bytes": bytes, "limit_bytes": cache.limit(), "kinds": kinds });
    console.result(&lines.join("\n"), &value)
}
