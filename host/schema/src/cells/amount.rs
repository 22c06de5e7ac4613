//! Numbers with a currency sign, a percent sign or grouped thousands.

use crate::schema::Amount;

fn is_currency_sign(letter: char) -> bool {
    matches!(letter, '$' | '¢'..='¥' | '฿' | '\u{20a0}'..='\u{20c0}' | '元' | '円')
}

/// A cell's signs, and the number between them.
pub struct Signed<'a> {
    pub prefix: &'a str,
    pub suffix: &'a str,
    digits: &'a str,
    is_negative: bool,
}

impl<'a> Signed<'a> {
    pub fn of(cell: &'a str) -> Self {
        // Accountants put a loss in brackets.
        let in_brackets = cell.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        let negated = in_brackets.or(cell.strip_prefix(['-', '−']));
        let rest = negated.unwrap_or(cell);
        let start = rest.find(|c: char| c.is_ascii_digit() || "+-.,".contains(c)).unwrap_or(0);
        let end =
            rest.rfind(|c: char| c.is_ascii_digit()).map_or(start, |last| start.max(last + 1));
        // As in `US$`.
        let is_sign = |text: &str| {
            let sign = text.trim().trim_start_matches(|c: char| c.is_ascii_uppercase());
            sign.chars().count() == 1 && (text.trim() == "%" || sign.starts_with(is_currency_sign))
        };
        let start = if is_sign(&rest[..start]) { start } else { 0 };
        let end = if is_sign(&rest[end..]) { end } else { rest.len() };
        Self {
            prefix: &rest[..start],
            suffix: &rest[end..],
            digits: &rest[start..end],
            is_negative: negated.is_some(),
        }
    }

    /// What stands between its thousands.
    pub fn group(&self, decimal_comma: bool) -> Option<char> {
        let (point, other) = if decimal_comma { (',', '.') } else { ('.', ',') };
        let whole = self.digits.trim_start_matches(['+', '-']).split(point).next()?;
        let mark = whole.chars().find(|&c| c == other || " '’\u{a0}\u{202f}".contains(c))?;
        let mut groups = whole.split(mark);
        let first = groups.next()?;
        ((1..=3).contains(&first.len())
            && !first.starts_with('0')
            && groups.all(|group| group.len() == 3))
        .then_some(mark)
    }

    /// Without signs and groups.
    pub fn bare(&self, decimal_comma: bool) -> String {
        let group = self.group(decimal_comma);
        self.is_negative
            .then_some('-')
            .into_iter()
            .chain(self.digits.chars().filter(|&c| Some(c) != group))
            .collect()
    }
}

/// The number in `cell`, if it has no other signs than the amount's.
pub fn bare_amount(cell: &str, amount: &Amount, decimal_comma: bool) -> Option<String> {
    let signed = Signed::of(cell);
    let fits = |own: &str, usual: &str| own.is_empty() || own.trim() == usual.trim();
    (fits(signed.prefix, &amount.prefix) && fits(signed.suffix, &amount.suffix))
        .then(|| signed.bare(decimal_comma || amount.group == "."))
}

pub fn written_amount(bare: &str, amount: &Amount) -> String {
    let (sign, digits) = bare.split_at(usize::from(bare.starts_with('-')));
    let whole = digits.find(['.', ',']).unwrap_or(digits.len());
    let mut text = [sign, &amount.prefix].concat();
    for (place, digit) in digits.char_indices() {
        if (1..whole).contains(&place) && (whole - place).is_multiple_of(3) {
            text += &amount.group;
        }
        text.push(digit);
    }
    text + &amount.suffix
}
