//! The formats of dates and times that a cell could be in.

use recipec_sdk::cells::{time, time_at_start};

const DATES: [&str; 20] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%Y年%m月%d日",
    "%Y-%m",
    "%b %Y",
];
/// Without their zeros, these would be version numbers or plain numbers.
const PADDED_DATES: [&str; 2] = ["%d.%m.%y", "%Y%m%d"];
const TIMES: [&str; 7] =
    ["%H:%M", "%H:%M:%S", "%H:%M:%S.%3f", "%H:%M:%S.%6f", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S %p"];

/// Each as it is, and without leading zeros.
fn both_widths<'a>(formats: &'a [&str]) -> impl Iterator<Item = String> + 'a {
    let narrow = |format: &str| {
        ["d", "m", "H", "I"].iter().fold(format.to_owned(), |format, letter| {
            format.replace(&format!("%{letter}"), &format!("%-{letter}"))
        })
    };
    formats.iter().flat_map(move |format| [(*format).to_owned(), narrow(format)])
}

/// The likelier ones come first.
pub fn candidates(cell: &str) -> Vec<String> {
    let dates = both_widths(&DATES).chain(PADDED_DATES.map(str::to_owned));
    let mut starts = vec![String::new()];
    let mut formats = Vec::new();
    for date in dates.filter(|date| time_at_start(cell, date).is_some()) {
        starts.extend([" ", "T", ", "].map(|between| format!("{date}{between}")));
        formats.extend([format!("{date}%H%M%S"), date]);
    }
    for format in starts
        .iter()
        .flat_map(|start| both_widths(&TIMES).map(move |time| format!("{start}{time}")))
    {
        let Some((_, rest)) = time_at_start(cell, &format) else { continue };
        let offsets = ["%:z", "%z", " %:z", " %z"];
        let name = rest.trim_start();
        let is_zone = offsets.iter().any(|offset| time(rest, offset).is_some())
            || (name.len() <= 4
                && name.bytes().all(|byte| byte.is_ascii_uppercase())
                && !["AM", "PM"].contains(&name));
        formats.extend(
            is_zone
                .then_some(rest)
                .into_iter()
                .chain(offsets)
                .map(|zone| format!("{format}{zone}")),
        );
    }
    let earlier = formats.iter().filter(|format| format.contains("%y"));
    formats.extend(Vec::from_iter(earlier.map(|format| format.replace("%y", "%3y"))));
    formats.retain(|format| time(cell, format).is_some());
    formats
}
