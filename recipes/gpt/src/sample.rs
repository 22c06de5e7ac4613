//! The embedded sample: little sums. A model must copy and add to finish one.

const ANIMALS: [&str; 8] = ["fox", "owl", "hare", "crow", "mole", "wolf", "toad", "bear"];
const THINGS: [&str; 6] = ["apples", "nuts", "plums", "shells", "stones", "berries"];
const NUMBERS: [&str; 11] =
    ["no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"];

pub fn text() -> String {
    let count = ANIMALS.len() * THINGS.len() * 4 * 5;
    // A stride that shares no factor with `count` visits every sum once, in a mixed order.
    (0..count).map(|index| sum(index * 373 % count)).collect()
}

fn sum(mut number: usize) -> String {
    let mut digit = |base: usize| {
        let digit = number % base;
        number /= base;
        digit
    };
    let (animal, things) = (ANIMALS[digit(ANIMALS.len())], THINGS[digit(THINGS.len())]);
    let (had, found) = (2 + digit(4), 1 + digit(5));
    let [had, found, total] = [had, found, had + found].map(|number| NUMBERS[number]);
    format!(
        "The {animal} had {had} {things} and found {found} more. Now the {animal} has {total} {things}.\n"
    )
}
