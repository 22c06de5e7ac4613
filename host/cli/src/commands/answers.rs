//! How well a model answered or translated held-out data.

use recipec_report::Answer;
use recipec_train::scores;
use serde_json::{Value, json};

const ANSWERS_SHOWN: usize = 8;

/// The share of exact answers, or the scores of translations, with the first few, as lines to append and as JSON fields.
pub(super) fn describe_answers(answers: &[Answer], are_translations: bool) -> (String, Value) {
    if answers.is_empty() {
        return (String::new(), json!({}));
    }
    let exact = answers.iter().filter(|answer| answer.given == answer.expected).count();
    let share = exact as f64 / answers.len() as f64;
    let alike = answers.iter().filter(|it| scores::is_alike(&it.given, &it.expected)).count();
    let line = |Answer { place, expected, given, is_cut, .. }: &Answer| {
        let cut = if *is_cut { " (cut short)" } else { "" };
        match given == expected {
            true => format!("\n  ✓ {place}: {given:?}{cut}"),
            false => format!("\n  ✗ {place}: {given:?}{cut}, not {expected:?}"),
        }
    };
    let lines: String = answers.iter().take(ANSWERS_SHOWN).map(line).collect();
    let normalized = alike as f64 / answers.len() as f64;
    let mut value =
        json!({ "exact_share": share, "normalized_share": normalized, "answers": answers });
    let mut text = format!(
        "\n{exact} of {} held-out answers are exact ({:.1}%)",
        answers.len(),
        100.0 * share
    );
    if alike > exact {
        text += &format!(", and {alike} but for case and punctuation ({:.1}%)", 100.0 * normalized);
    }
    if are_translations {
        let pairs: Vec<_> =
            answers.iter().map(|answer| [&*answer.given, &*answer.expected]).collect();
        let (bleu, chrf) = (scores::bleu(&pairs), scores::chrf(&pairs));
        value["bleu"] = bleu.into();
        value["chrf"] = chrf.into();
        text = format!(
            "\nBLEU {bleu:.1}, chrF {chrf:.1}, over {} held-out translations",
            answers.len()
        );
    }
    (text + &lines, value)
}
