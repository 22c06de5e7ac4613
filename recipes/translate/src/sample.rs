//! The embedded sample: English into German, where articles and adjectives follow a noun's gender
//! and case, and the verb moves to the end. No two pairs are alike.

use recipec_recipe_common::digits_of;

const PAIRS: usize = 4000;
/// Masculine, feminine and neuter, in turn.
const NOUNS: [[&str; 2]; 9] = [
    ["fox", "Fuchs"],
    ["owl", "Eule"],
    ["horse", "Pferd"],
    ["dog", "Hund"],
    ["cat", "Katze"],
    ["sheep", "Schaf"],
    ["bird", "Vogel"],
    ["mouse", "Maus"],
    ["deer", "Reh"],
];
const ADJECTIVES: [[&str; 2]; 5] = [
    ["small", "klein"],
    ["big", "groß"],
    ["young", "jung"],
    ["quick", "schnell"],
    ["pretty", "schön"],
];
const VERBS: [[&str; 2]; 5] = [
    ["saw", "gesehen"],
    ["found", "gefunden"],
    ["heard", "gehört"],
    ["woke", "geweckt"],
    ["greeted", "begrüßt"],
];
const TIMES: [[&str; 2]; 3] = [["today", "heute"], ["yesterday", "gestern"], ["again", "wieder"]];

/// The sources and the targets, a line each.
pub fn texts() -> [String; 2] {
    let count = (NOUNS.len() * ADJECTIVES.len()).pow(2) * VERBS.len() * TIMES.len();
    // A stride that shares no factor with `count` never visits a sentence twice.
    (0..PAIRS).map(|index| pair(index * 11_603 % count)).collect::<(String, String)>().into()
}

fn pair(number: usize) -> (String, String) {
    let mut digit = digits_of(number);
    let (subject, object) = (digit(NOUNS.len()), digit(NOUNS.len()));
    let [first, second] = [(); 2].map(|()| ADJECTIVES[digit(ADJECTIVES.len())]);
    let verb = VERBS[digit(VERBS.len())];
    let time = TIMES[digit(TIMES.len())];
    let the = ["Der", "Die", "Das"][subject % 3];
    let (a, ending) = [("einen", "en"), ("eine", "e"), ("ein", "es")][object % 3];
    let (subject, object) = (NOUNS[subject], NOUNS[object]);
    (
        format!(
            "The {} {} {} a {} {} {}.\n",
            first[0], subject[0], verb[0], second[0], object[0], time[0]
        ),
        format!(
            "{the} {}e {} hat {} {a} {}{ending} {} {}.\n",
            first[1], subject[1], time[1], second[1], object[1], verb[1]
        ),
    )
}
