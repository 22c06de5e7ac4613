//! Finds the registers that live within one stretch of code, so that their room can be used again.
//! A kernel names thousands, and they would not stay in the processor's cache.

use std::collections::HashMap;

use super::syntax::Statement;

struct Lifetime {
    /// The number of labels before its first use.
    stretch: usize,
    last: usize,
    is_local: bool,
}

fn registers_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '%');
    words.filter(|word| word.starts_with('%') && word.ends_with(|c: char| c.is_ascii_digit()))
}

/// For each statement, the registers that are dead after it.
pub fn ends<'a>(statements: &[Statement<'a>]) -> Vec<Vec<&'a str>> {
    let (mut lifetimes, mut stretch) = (HashMap::<&str, Lifetime>::new(), 0);
    for (number, statement) in statements.iter().enumerate() {
        let text = match *statement {
            Statement::Instruction(text) | Statement::Directive(text) => text,
            Statement::Label(_) => {
                stretch += 1;
                continue;
            }
            _ => continue,
        };
        // One that is read before it is written holds a value from the last time round a loop.
        let (first, rest) = text.split_once(',').unwrap_or(("", text));
        let is_written = !first.contains(['@', '[']) && !text.starts_with('.');
        let uses = registers_in(rest).map(|name| (name, false));
        for (name, is_local) in uses.chain(registers_in(first).map(|name| (name, is_written))) {
            let own = lifetimes.entry(name).or_insert(Lifetime { stretch, last: 0, is_local });
            own.is_local &= own.stretch == stretch && !text.starts_with('.');
            own.last = number;
        }
    }
    let mut ends = vec![Vec::new(); statements.len()];
    for (name, lifetime) in lifetimes.into_iter().filter(|(_, own)| own.is_local) {
        ends[lifetime.last].push(name);
    }
    ends
}
