//! The embedded sample: fruit whose size and weight follow from its kind.

use recipec_recipe_common::digits_of;

const ROWS: usize = 1000;
/// With its colours, and its usual width in millimetres.
const FRUITS: [(&str, [&str; 2], usize); 4] = [
    ("cherry", ["red", "black"], 20),
    ("plum", ["purple", "yellow"], 45),
    ("apple", ["red", "green"], 75),
    ("melon", ["green", "yellow"], 150),
];

/// The header, and then the rows.
pub fn rows() -> Vec<Vec<String>> {
    let header = ["fruit", "colour", "width_mm", "weight_g"].map(str::to_owned).into();
    [header].into_iter().chain((0..ROWS).map(|index| row(index * 7919))).collect()
}

fn row(number: usize) -> Vec<String> {
    let mut digit = digits_of(number);
    let (fruit, colours, usual) = FRUITS[digit(FRUITS.len())];
    let colour = colours[digit(2)];
    let width = usual * (85 + digit(15) + digit(17)) / 100;
    let weight = (width as f64).powi(3) * (95 + digit(11)) as f64 / 200_000.0;
    let weight = if digit(23) == 0 { "NA".to_owned() } else { format!("{weight:.1}") };
    vec![fruit.to_owned(), colour.to_owned(), width.to_string(), weight]
}
