//! Phrases and number formats that messages share.

use serde_json::Value;

/// Text with its control characters escaped, so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if (c.is_control() && c != '\n' && c != '\t') || reorders(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// A JSON value, cut to a length that suits a message.
pub fn brief(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// Names in backticks, separated by commas. A long list is cut short.
pub fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MOST: usize = 20;
    let names: Vec<_> = names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=MOST => names.join(", "),
        count => format!("{} and {} more", names[..MOST].join(", "), count - MOST),
    }
}

/// The known name that `name` most probably misspells.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Comparing takes the product of the lengths.
    let name = Some(name).filter(|name| name.len() <= 256)?.to_lowercase();
    let scored = known.into_iter().map(|other| (strsim::jaro_winkler(&name, other), other));
    // Jaro-Winkler is too harsh on one slip in a short name.
    let near = scored.filter(|(score, other)| {
        *score >= 0.85 || (name.len() > 2 && strsim::osa_distance(&name, other) == 1)
    });
    near.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
}

/// A hint for an unknown name: its near match, or else all the choices.
pub fn suggestion(name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match nearest(name, known.iter().map(AsRef::as_ref)) {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("the choices are: {}", listed(&known)),
    }
}

/// "use 252 or 280": the multiples of `unit` on either side of `value`.
pub fn use_multiple(value: usize, unit: usize) -> String {
    match value / unit * unit {
        0 => format!("use {unit}"),
        below => format!("use {below} or {}", below + unit),
    }
}

/// A whole number with thousands separators.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// "1 step", "2,000 steps".
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub fn byte_size(bytes: f64) -> String {
    const MIB: f64 = 1024.0 * 1024.0;
    if bytes < MIB {
        format!("{:.0} KiB", (bytes / 1024.0).ceil())
    } else if bytes >= MIB * MIB {
        format!("{:.1} TiB", bytes / MIB / MIB)
    } else if bytes < 1024.0 * MIB {
        format!("{:.0} MiB", bytes / MIB)
    } else {
        format!("{:.1} GiB", bytes / MIB / 1024.0)
    }
}

/// Reads a size such as `80GiB` or `24 GB`.
pub fn parse_byte_size(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let unit = match unit.trim().to_lowercase().as_str() {
        "b" => 1.0,
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        "kib" => 1024.0,
        "mib" => 1024_f64.powi(2),
        "gib" => 1024_f64.powi(3),
        "tib" => 1024_f64.powi(4),
        _ => return None,
    };
    number.trim().parse::<f64>().ok().filter(|&number| number > 0.0).map(|number| number * unit)
}
