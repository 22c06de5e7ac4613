//! Scores of answers. BLEU and chrF are of a corpus, from 0 to 100, with sacreBLEU's default settings.

use std::collections::HashMap;
use std::hash::Hash;

/// Its words in lower case, without punctuation. The signs and points of numbers stay.
fn normalized(text: &str) -> Vec<String> {
    const PUNCTUATION: &str = ".,;:!?'\"`*_()[]{}-–—…‘’“”„«»¿¡、。，；：！？（）「」『』";
    let text = text.to_lowercase();
    let is_numeric = |at: usize| text[at..].chars().nth(1).is_some_and(|next| next.is_numeric());
    let kept = text.char_indices().filter_map(|(at, letter)| match letter {
        '.' | ',' | ':' | '-' if is_numeric(at) => Some(letter),
        '\'' | '’' => None,
        _ => Some(if PUNCTUATION.contains(letter) { ' ' } else { letter }),
    });
    String::from_iter(kept).split_whitespace().map(str::to_owned).collect()
}

/// Whether they are equal but for case, punctuation and spacing.
pub fn is_alike(given: &str, expected: &str) -> bool {
    let words = normalized(expected);
    given == expected || (!words.is_empty() && normalized(given) == words)
}

/// Python splits at four more characters than Unicode calls white space.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

/// Rewrites each pair of characters that `rule` takes, from the left and without overlap.
fn rewrite_pairs(text: &[char], rule: impl Fn(char, char) -> Option<[char; 4]>) -> Vec<char> {
    let (mut rewritten, mut rest) = (Vec::new(), text);
    while let [first, after @ ..] = rest {
        let pair = after.first().and_then(|&second| rule(*first, second));
        rewritten.extend(pair.as_ref().map_or(&rest[..1], |pair| pair));
        rest = &after[usize::from(pair.is_some())..];
    }
    rewritten
}

/// The words of the WMT's `13a` tokenizer.
fn words(line: &str) -> Vec<String> {
    let replacements = [
        ("<skipped>", ""),
        ("-\n", ""),
        ("\n", " "),
        ("&quot;", "\""),
        ("&amp;", "&"),
        ("&lt;", "<"),
        ("&gt;", ">"),
    ];
    let line =
        replacements.iter().fold(line.trim_end_matches(is_space).to_owned(), |line, (old, new)| {
            line.replace(old, new)
        });
    let stands_alone = |c: char| c.is_ascii_punctuation() && !"',-.".contains(c);
    let text: Vec<_> = format!(" {line} ")
        .chars()
        .flat_map(|c| if stands_alone(c) { vec![' ', c, ' '] } else { vec![c] })
        .collect();
    let is_stop = |c| c == '.' || c == ',';
    let text = rewrite_pairs(&text, |a, b| {
        (!a.is_ascii_digit() && is_stop(b)).then_some([a, ' ', b, ' '])
    });
    let text = rewrite_pairs(&text, |a, b| {
        (is_stop(a) && !b.is_ascii_digit()).then_some([' ', a, ' ', b])
    });
    let text =
        rewrite_pairs(&text, |a, b| (a.is_ascii_digit() && b == '-').then_some([a, ' ', b, ' ']));
    text.split(|&c| is_space(c)).filter(|word| !word.is_empty()).map(String::from_iter).collect()
}

/// How many runs of `order` items each side has, and how many they share.
fn overlap<T: Eq + Hash>(given: &[T], expected: &[T], order: usize) -> [f64; 3] {
    let mut unmatched = HashMap::new();
    expected.windows(order).for_each(|run| *unmatched.entry(run).or_insert(0_i64) += 1);
    let shared = given.windows(order).filter(|run| {
        unmatched.get_mut(run).is_some_and(|left| std::mem::replace(left, *left - 1) > 0)
    });
    [given.windows(order).len(), expected.windows(order).len(), shared.count()]
        .map(|count| count as f64)
}

fn add(a: [f64; 3], b: [f64; 3]) -> [f64; 3] {
    [0, 1, 2].map(|place| a[place] + b[place])
}

/// Takes each translation with its reference.
pub fn bleu(pairs: &[[&str; 2]]) -> f64 {
    let pairs: Vec<_> = pairs.iter().map(|pair| pair.map(words)).collect();
    let counts = [1, 2, 3, 4].map(|order| {
        pairs.iter().map(|[given, expected]| overlap(given, expected, order)).fold([0.0; 3], add)
    });
    let [length, reference_length, shared_words] = counts[0];
    if shared_words == 0.0 || counts[3][0] == 0.0 {
        return 0.0;
    }
    // An order without a match counts as half a match, the next as a quarter, and so on.
    let mut stand_in = 1.0;
    let log_precision = |[given, _, shared]: [f64; 3]| {
        stand_in /= if shared == 0.0 { 2.0 } else { 1.0 };
        (if shared == 0.0 { stand_in } else { shared } / given).ln()
    };
    let brevity = (1.0 - reference_length / length).min(0.0);
    100.0 * (brevity + counts.map(log_precision).iter().sum::<f64>() / 4.0).exp()
}

pub fn chrf(pairs: &[[&str; 2]]) -> f64 {
    let letters = |line: &str| Vec::from_iter(line.chars().filter(|&c| !is_space(c)));
    let pairs: Vec<_> = pairs.iter().map(|pair| pair.map(letters)).collect();
    let of_order = |order| {
        let counts = pairs.iter().map(|[given, expected]| overlap(given, expected, order));
        counts.filter(|[_, expected, _]| *expected > 0.0).fold([0.0; 3], add)
    };
    let orders = (1..=6).map(of_order).filter(|[given, _, _]| *given > 0.0);
    let [precision, recall, count] = orders
        .map(|[given, expected, shared]| [shared / given, shared / expected, 1.0])
        .fold([0.0; 3], add);
    if precision + recall == 0.0 {
        0.0
    } else {
        100.0 * 5.0 * precision * recall / (4.0 * precision + recall) / count
    }
}
