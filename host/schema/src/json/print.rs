//! Indented JSON in which a vocabulary takes one line instead of a hundred thousand.

use serde_json::Value;

const MOST_ENTRIES_INDENTED: usize = 1000;

pub fn pretty(value: &Value) -> String {
    let mut text = String::new();
    write(value, 0, &mut text);
    text.push('\n');
    text
}

fn write(value: &Value, depth: usize, text: &mut String) {
    let indented = 1..=MOST_ENTRIES_INDENTED;
    let (open, entries, close): (_, Vec<_>, _) = match value {
        Value::Object(object) if indented.contains(&object.len()) => {
            ('{', object.iter().map(|(key, value)| (Some(key), value)).collect(), '}')
        }
        Value::Array(items)
            if indented.contains(&items.len()) && !items.iter().all(Value::is_number) =>
        {
            ('[', items.iter().map(|item| (None, item)).collect(), ']')
        }
        _ => return text.push_str(&value.to_string()),
    };
    text.push(open);
    for (index, (key, value)) in entries.into_iter().enumerate() {
        text.push_str(if index == 0 { "\n" } else { ",\n" });
        text.push_str(&"  ".repeat(depth + 1));
        if let Some(key) = key {
            text.push_str(&format!("{}: ", Value::from(key.as_str())));
        }
        write(value, depth + 1, text);
    }
    text.push('\n');
    text.push_str(&"  ".repeat(depth));
    text.push(close);
}
