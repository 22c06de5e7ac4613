//! Values as Python writes them, which is what a model has seen in its template.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};
use serde_json::Value as Json;

#[derive(Clone, Copy)]
struct Style<'a> {
    indent: Option<usize>,
    separators: [&'a str; 2],
    sort_keys: bool,
    scalar: fn(&Json) -> String,
}

const JSON: Style =
    Style { indent: None, separators: [", ", ": "], sort_keys: false, scalar: json_scalar };

fn json_scalar(value: &Json) -> String {
    let Some(float) = value.as_f64().filter(|_| value.is_f64()) else { return value.to_string() };
    let text = format!("{float:?}");
    let exponent =
        text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    exponent.map_or_else(|| text.clone(), |(digits, power)| format!("{digits}e{power:+03}"))
}

fn repr_scalar(value: &Json) -> String {
    match value {
        Json::Null => "None".into(),
        Json::Bool(true) => "True".into(),
        Json::Bool(false) => "False".into(),
        Json::String(text) => {
            let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
            let spell = |letter: char| match letter {
                '\n' | '\r' | '\t' | '\\' => letter.escape_default().to_string(),
                _ if letter == quote => format!("\\{quote}"),
                _ if letter.is_control() || letter == '\u{a0}' => {
                    format!("\\x{:02x}", u32::from(letter))
                }
                _ => letter.to_string(),
            };
            format!("{quote}{}{quote}", text.chars().map(spell).collect::<String>())
        }
        other => json_scalar(other),
    }
}

fn write(value: &Json, style: Style, depth: usize, text: &mut String) {
    let (brackets, mut entries): (_, Vec<_>) = match value {
        Json::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
        Json::Object(fields) => {
            (['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)).collect())
        }
        scalar => return *text += &(style.scalar)(scalar),
    };
    if style.sort_keys {
        entries.sort_by_key(|(key, _)| *key);
    }
    let line =
        |depth: usize| style.indent.map(|indent| "\n".to_owned() + &" ".repeat(indent * depth));
    text.push(brackets[0]);
    for (number, (key, item)) in entries.iter().enumerate() {
        text.extend((number > 0).then_some(style.separators[0]));
        text.extend(line(depth + 1));
        text.extend(key.map(|key| (style.scalar)(&key.as_str().into()) + style.separators[1]));
        write(item, style, depth + 1, text);
    }
    text.extend(line(depth).filter(|_| !entries.is_empty()));
    text.push(brackets[1]);
}

fn written(value: &Json, style: Style) -> String {
    let mut text = String::new();
    write(value, style, 0, &mut text);
    text
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(in crate::conversation) fn dumps(value: &Json) -> String {
    written(value, JSON)
}

fn as_json(value: &Value) -> Json {
    serde_json::to_value(value).unwrap_or_default()
}

/// The filter as transformers defines it.
pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    const MOST_INDENT: usize = 64;
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MOST_INDENT));
    let given: Option<Vec<String>> = options.get("separators")?;
    let separators = match given.as_deref() {
        Some([item, key]) => [item.as_str(), key.as_str()],
        _ => [if indent.is_some() { "," } else { ", " }, ": "],
    };
    let is_set = |name| Ok::<_, Error>(options.get::<Option<bool>>(name)? == Some(true));
    let text = written(
        &as_json(value),
        Style { indent, separators, sort_keys: is_set("sort_keys")?, ..JSON },
    );
    if !is_set("ensure_ascii")? {
        return Ok(text);
    }
    Ok(text.encode_utf16().fold(String::new(), |mut ascii, unit| {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(byte) => ascii.push(byte.into()),
            None => _ = write!(ascii, "\\u{unit:04x}"),
        }
        ascii
    }))
}

/// `str(value)`.
pub(super) fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::None | ValueKind::Bool | ValueKind::Number | ValueKind::Seq | ValueKind::Map => {
            written(&as_json(value), Style { scalar: repr_scalar, ..JSON })
        }
        _ => value.to_string(),
    }
}
