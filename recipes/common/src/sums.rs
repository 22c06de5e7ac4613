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
