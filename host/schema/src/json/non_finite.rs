//! Python writes `NaN` and `Infinity`, which JSON lacks.

/// They become null: in data, they stand for missing numbers.
pub fn without_non_finite(text: &str) -> String {
    replaced(text, |_| "null".to_owned())
}

/// They become objects, as transformers 5 writes them. Null would ask for a setting's default.
pub fn tagging_non_finite(text: &str) -> String {
    replaced(text, |word| format!(r#"{{"__float__":"{word}"}}"#))
}

fn replaced(text: &str, replacement: fn(&str) -> String) -> String {
    let mut in_string = false;
    let replace = |piece: &str| {
        let is_text = in_string;
        let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        in_string ^= backslashes % 2 == 0;
        if is_text {
            return piece.to_owned();
        }
        let others = |part: &str| {
            ["NaN", "Infinity"]
                .iter()
                .fold(part.to_owned(), |part, word| part.replace(word, &replacement(word)))
        };
        Vec::from_iter(piece.split("-Infinity").map(others)).join(&replacement("-Infinity"))
    };
    text.split_inclusive('"').map(replace).collect()
}
