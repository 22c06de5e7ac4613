//! Dates and times in a `strftime` format, as nanoseconds since 1970.

use std::fmt::Write;

pub const SECOND: i128 = 1_000_000_000;
pub const DAY: i128 = 86_400 * SECOND;
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// The days from 1970 to the first of a month, which is counted from year 0.
fn days_before(month: i64) -> i64 {
    // A year that starts in March has its leap day last.
    let year = (month - 2).div_euclid(12);
    let month = (month - 2).rem_euclid(12);
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    365 * year + leap_days + (153 * month + 2) / 5 - 719_468
}

enum Item {
    Literal(char),
    /// With its letter, and the flag before that: `-`, `.`, `:` or a digit.
    Field(char, Option<char>),
}

fn items(format: &str) -> impl Iterator<Item = Item> {
    let mut letters = format.chars().peekable();
    std::iter::from_fn(move || match letters.next()? {
        '%' => {
            let flag = letters.next_if(|c| "-.:369".contains(*c));
            Some(Item::Field(letters.next().unwrap_or('%'), flag))
        }
        letter => Some(Item::Literal(letter)),
    })
}

/// Takes at least `fewest` digits and at most `most`, and says how many.
fn digits(text: &mut &str, fewest: usize, most: usize) -> Option<(i64, usize)> {
    let count = text.bytes().take(most).take_while(u8::is_ascii_digit).count();
    let number = text[..count].parse().ok().filter(|_| count >= fewest)?;
    *text = &text[count..];
    Some((number, count))
}

/// Takes the first of `words` that starts the text, and gives its place.
fn word<'a>(text: &mut &str, mut words: impl Iterator<Item = &'a str>) -> Option<i64> {
    let mut take = |word: &str| {
        let (start, rest) = text.split_at_checked(word.len())?;
        start.eq_ignore_ascii_case(word).then(|| *text = rest)
    };
    words.position(|word| take(word).is_some()).map(|place| place as i64)
}

/// The time that starts `text`, and what follows it.
pub fn time_at_start<'a>(mut text: &'a str, format: &str) -> Option<(i128, &'a str)> {
    let [mut year, mut month, mut day] = [1970, 1, 1];
    let [mut hour, mut minute, mut second, mut nanos, mut east] = [0; 5];
    for item in items(format) {
        let (letter, flag) = match item {
            Item::Literal(letter) => {
                text = text.strip_prefix(letter)?;
                continue;
            }
            Item::Field(letter, flag) => (letter, flag),
        };
        let text = &mut text;
        let small = |text: &mut &str, range: std::ops::Range<i64>| {
            let (number, count) =
                digits(text, 1, 2).filter(|(number, _)| range.contains(number))?;
            (count == if flag == Some('-') && number < 10 { 1 } else { 2 }).then_some(number)
        };
        match letter {
            'Y' => year = digits(text, 4, 4)?.0,
            'y' => {
                // `%3y` takes the century from 1930.
                let first =
                    flag.and_then(|flag| flag.to_digit(10)).map_or(69, |tens| 10 * i64::from(tens));
                year = 1900 + first + (small(text, 0..100)? - first).rem_euclid(100);
            }
            'm' => month = small(text, 1..13)?,
            'b' => month = 1 + word(text, MONTHS.iter().map(|name| &name[..3]))?,
            'B' => month = 1 + word(text, MONTHS.into_iter())?,
            'd' => day = small(text, 1..32)?,
            'H' => hour += small(text, 0..24)?,
            'I' => hour += small(text, 1..13)? % 12,
            'p' => hour += 12 * word(text, ["AM", "PM"].into_iter())?,
            'M' => minute = small(text, 0..60)?,
            'S' => second = small(text, 0..60)?,
            'f' if flag == Some('.') && word(text, ["."].into_iter()).is_none() => {}
            'f' => {
                let width = flag.and_then(|flag| flag.to_digit(10)).map(|width| width as usize);
                let (number, count) = digits(text, width.unwrap_or(1), width.unwrap_or(9))?;
                nanos = number * 10_i64.pow(9 - count as u32);
            }
            'z' => {
                let sign = 1 - 2 * word(text, ["+", "-"].into_iter())?;
                let hours = digits(text, 2, 2)?.0;
                word(text, [if flag == Some(':') { ":" } else { "" }].into_iter())?;
                east = sign * (60 * hours + digits(text, 2, 2)?.0);
            }
            _ => return None,
        }
    }
    let [first, next] = [12 * year + month - 1, 12 * year + month].map(days_before);
    let seconds = 86_400 * (first + day - 1) + 3600 * hour + 60 * (minute - east) + second;
    (day <= next - first).then_some((i128::from(seconds) * SECOND + i128::from(nanos), text))
}

pub fn time(cell: &str, format: &str) -> Option<i128> {
    time_at_start(cell, format).filter(|(_, rest)| rest.is_empty()).map(|(time, _)| time)
}

/// With an offset in the format, it is in UTC.
pub fn written_time(time: i128, format: &str) -> String {
    let days = time.div_euclid(DAY).clamp(-1 << 30, 1 << 30) as i64;
    let of_day = time.rem_euclid(DAY);
    let near = 12 * 1970 + (days * 4800).div_euclid(146_097);
    let month =
        (near - 1..=near + 1).rev().find(|&month| days_before(month) <= days).unwrap_or(near);
    let seconds = (of_day / SECOND) as i64;
    let fraction = format!("{:09}", of_day % SECOND);
    let hour = seconds / 3600;
    let name = MONTHS[month.rem_euclid(12) as usize];
    let mut text = String::new();
    for item in items(format) {
        let (letter, flag) = match item {
            Item::Literal(letter) => (letter, Some('%')),
            Item::Field(letter, flag) => (letter, flag),
        };
        let small = |number: i64| {
            format!("{number:0width$}", width = if flag == Some('-') { 1 } else { 2 })
        };
        let piece = match (letter, flag) {
            (_, Some('%')) => letter.to_string(),
            ('Y', _) => format!("{:04}", month.div_euclid(12)),
            ('y', _) => small(month.div_euclid(12) % 100),
            ('m', _) => small(month.rem_euclid(12) + 1),
            ('b', _) => name[..3].to_owned(),
            ('B', _) => name.to_owned(),
            ('d', _) => small(days - days_before(month) + 1),
            ('H', _) => small(hour),
            ('I', _) => small((hour + 11) % 12 + 1),
            ('p', _) => ["AM", "PM"][hour as usize / 12].to_owned(),
            ('M', _) => small(seconds / 60 % 60),
            ('S', _) => small(seconds % 60),
            ('f', Some('.')) => {
                format!(".{}", fraction.trim_end_matches("000")).trim_end_matches('.').to_owned()
            }
            ('f', _) => {
                fraction[..flag.and_then(|flag| flag.to_digit(10)).unwrap_or(6) as usize].to_owned()
            }
            (_, Some(':')) => "+00:00".to_owned(),
            _ => "+0000".to_owned(),
        };
        _ = text.write_str(&piece);
    }
    text
}
