//! An embedded sample: little sums. A model must copy and add to finish one.

const ANIMALS: [&str; 8] = ["fox", "owl", "hare", "crow", "mole", "wolf", "toad", "bear"];
const THINGS: [&str; 6] = ["apples", "nuts", "plums", "shells", "stones", "berries"];
const NUMBERS: [&str; 11] =
    ["no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"];

pub fn text() -> String {
    all().map(|(story, ending)| format!("{story} {ending}\n")).collect()
}

/// As JSON Lines, with the ending as the response.
pub fn instructions() -> String {
    all()
        .map(|(story, ending)| {
            format!("{{\"instruction\":\"{story}\",\"response\":\"{ending}\"}}\n")
        })
        .collect()
}

/// As JSON Lines, each beside an ending with one word wrong. For KTO they become two records.
pub fn preferences() -> String {
    let pair = |(index, (story, ending)): (usize, (String, String))| {
        let words: &[&str] = if index % 2 == 0 { &ANIMALS } else { &THINGS };
        let right = words.iter().position(|word| ending.contains(word)).unwrap_or(0);
        let wrong = ending.replace(
            words[right],
            words[(right + 1 + index / 2 % (words.len() - 1)) % words.len()],
        );
        format!("{{\"prompt\":\"{story}\",\"chosen\":\"{ending}\",\"rejected\":\"{wrong}\"}}\n")
    };
    all().enumerate().map(pair).collect()
}

fn all() -> impl Iterator<Item = (String, String)> {
    let count = ANIMALS.len() * THINGS.len() * 4 * 5;
    // A stride that shares no factor with `count` visits every sum once, in a mixed order.
    (0..count).map(move |index| sum(index * 373 % count))
}

fn sum(number: usize) -> (String, String) {
    let mut digit = crate::digits_of(number);
    let animal = ANIMALS[digit(ANIMALS.len())];
    let things = THINGS[digit(THINGS.len())];
    let (had, found) = (2 + digit(4), 1 + digit(5));
    let [had, found, total] = [had, found, had + found].map(|number| NUMBERS[number]);
    (
        format!("The {animal} had {had} {things} and found {found} more."),
        format!("Now the {animal} has {total} {things}."),
    )
}
