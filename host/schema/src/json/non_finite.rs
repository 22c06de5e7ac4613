/// Python writes `NaN` and `Infinity`, which JSON lacks, for missing numbers and limits. They become null.
pub fn without_non_finite(text: &str) -> String {
    let mut in_string = false;
    let replace = |piece: &str| {
        let words = if in_string { &[][..] } else { &["NaN", "-Infinity", "Infinity"] };
        let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        in_string ^= backslashes % 2 == 0;
        words.iter().fold(piece.to_owned(), |piece, word| piece.replace(word, "null"))
    };
    text.split_inclusive('"').map(replace).collect()
}
