//! Gives each name and literal of a kernel its register.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::lanes::Register;
use super::spaces::{DYNAMIC_SHARED, STATIC_SHARED};
use super::syntax::{Variable, declaration, items, literal};

/// They come first, each with its `x`, `y` and `z`.
pub const SPECIAL: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

/// Puts a module's constants in global memory, and returns their address.
pub type Placer<'a> = &'a mut dyn FnMut(Vec<u8>) -> u64;

pub struct Names<'a> {
    module: &'a str,
    place: Placer<'a>,
    /// The innermost comes last.
    pub scopes: Vec<HashMap<String, Register>>,
    pub registers: usize,
    /// Those that may take the room of one that is dead.
    pub short_lived: HashSet<String>,
    released: Vec<Register>,
    pub constants: Vec<(Register, u64)>,
    pub parameters: Vec<Range<usize>>,
    pub static_shared_bytes: usize,
    pub local_bytes: usize,
}

/// A register and a constant, which are added.
#[derive(Clone, Copy)]
pub struct Address(pub Register, pub u64);

fn append(end: &mut usize, variable: &Variable) -> Range<usize> {
    let start = end.next_multiple_of(variable.alignment);
    *end = start + variable.bytes;
    start..*end
}

impl<'a> Names<'a> {
    pub fn new(module: &'a str, place: Placer<'a>) -> Self {
        let special =
            SPECIAL.iter().flat_map(|name| ["x", "y", "z"].map(|it| format!("{name}.{it}")));
        Self {
            module,
            place,
            scopes: vec![special.zip(0..).collect()],
            registers: 3 * SPECIAL.len(),
            short_lived: HashSet::new(),
            released: Vec::new(),
            constants: Vec::new(),
            parameters: Vec::new(),
            static_shared_bytes: 0,
            local_bytes: 0,
        }
    }

    fn define(&mut self, name: &str, scope: usize, value: Option<u64>) -> Register {
        let reused = self.short_lived.contains(name).then(|| self.released.pop()).flatten();
        let register = reused.unwrap_or(self.registers);
        self.registers += usize::from(reused.is_none());
        self.scopes[scope].insert(name.to_owned(), register);
        self.constants.extend(value.map(|value| (register, value)));
        register
    }

    pub fn release(&mut self, name: &str) {
        self.released.extend(self.scopes[0].remove(name));
    }

    pub fn declare_parameter(&mut self, text: &str) -> Option<()> {
        let variable = Variable::parse(text)?;
        let place = append(&mut self.parameters.last().map_or(0, |last| last.end), &variable);
        self.define(variable.name, 0, Some(place.start as u64));
        self.parameters.push(place);
        Some(())
    }

    /// Ranges such as `%r<9>` get their registers when they are first used.
    pub fn declare(&mut self, text: &str) -> Option<Register> {
        if let Some(typed) = text.strip_prefix(".reg") {
            let (_, names) = typed.trim_start().split_once(char::is_whitespace)?;
            let scope = self.scopes.len() - 1;
            return items(names).into_iter().map(|name| self.define(name, scope, None)).last();
        }
        let variable = Variable::parse(text)?;
        let address = match text.trim_start_matches(".visible ").split_whitespace().next()? {
            ".extern" if text.contains(".shared") => DYNAMIC_SHARED,
            ".shared" => {
                STATIC_SHARED + append(&mut self.static_shared_bytes, &variable).start as u64
            }
            ".local" => append(&mut self.local_bytes, &variable).start as u64,
            ".global" | ".const" => (self.place)(variable.initial),
            _ => return None,
        };
        Some(self.define(variable.name, 0, Some(address)))
    }

    pub fn register(&mut self, text: &str) -> Option<Register> {
        if let Some(register) = self.scopes.iter().rev().find_map(|scope| scope.get(text)) {
            return Some(*register);
        }
        if let Some(value) = literal(text).or((text == "WARP_SZ").then_some(32)) {
            return Some(self.define(text, 0, Some(value)));
        }
        if text.starts_with('%') && text.ends_with(|c: char| c.is_ascii_digit()) {
            return Some(self.define(text, 0, None));
        }
        self.declare(declaration(self.module, text)?)
    }

    pub fn registers<const N: usize>(&mut self, operands: &[&str]) -> Option<[Register; N]> {
        let all: Option<Vec<_>> = operands.iter().map(|text| self.register(text)).collect();
        all?.try_into().ok()
    }

    /// `{a, b}`, or a single register.
    pub fn vector(&mut self, text: &str) -> Option<Vec<Register>> {
        items(text.trim_matches(['{', '}'])).into_iter().map(|item| self.register(item)).collect()
    }

    pub fn address(&mut self, text: &str) -> Option<Address> {
        let text = text.strip_prefix('[')?.strip_suffix(']')?;
        let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
        Some(Address(self.register(base.trim())?, literal(offset.trim())?))
    }
}
