//! Cuts a kernel's text into statements.

#[derive(Debug, PartialEq)]
pub enum Statement<'a> {
    OpenScope,
    CloseScope,
    Label(&'a str),
    Directive(&'a str),
    Instruction(&'a str),
}

pub struct Entry {
    /// The declaration of each parameter.
    pub parameters: Vec<String>,
    /// What stands between the parameters and the body.
    pub attributes: String,
    body: String,
}

impl Entry {
    pub fn find(module: &str, name: &str) -> Option<Self> {
        let (_, text) = module.split_once(&format!(".entry {name}("))?;
        let text = text.split_once(".entry ").map_or(text, |(own, _)| own);
        let code = text.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
        let text = Vec::from_iter(code).join(" ");
        let (parameters, text) = text.split_once(')')?;
        let (attributes, body) = text.split_once('{')?;
        Some(Self {
            parameters: items(parameters).into_iter().map(str::to_owned).collect(),
            attributes: attributes.to_owned(),
            body: body.to_owned(),
        })
    }

    pub fn statements(&self) -> Vec<Statement<'_>> {
        let (mut statements, mut rest, mut depth) = (Vec::new(), self.body.trim_start(), 0);
        loop {
            let is_in_name = |c: char| c.is_alphanumeric() || "_$".contains(c);
            let name = &rest[..rest.find(|c| !is_in_name(c)).unwrap_or(rest.len())];
            let text = rest.split_once(';').map_or(rest, |(text, _)| text);
            let (statement, len) = match rest.as_bytes()[name.len()..] {
                [b':', ..] => (Statement::Label(name), name.len()),
                _ if !name.is_empty() => (Statement::Instruction(text), text.len()),
                [b'{', ..] => (Statement::OpenScope, 0),
                [b'}', ..] if depth > 0 => (Statement::CloseScope, 0),
                [b'}', ..] | [] => return statements,
                [b'.', ..] => (Statement::Directive(text), text.len()),
                _ => (Statement::Instruction(text), text.len()),
            };
            depth += usize::from(statement == Statement::OpenScope);
            depth -= usize::from(statement == Statement::CloseScope);
            statements.push(statement);
            rest = rest[len + 1..].trim_start();
        }
    }
}

/// Splits at the commas that are outside all brackets.
pub fn items(list: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_boundary = |c| {
        depth += i32::from("{[(".contains(c)) - i32::from("}])".contains(c));
        c == ',' && depth == 0
    };
    list.split(is_boundary).map(str::trim).filter(|item| !item.is_empty()).collect()
}

pub fn first_word(text: &str) -> (&str, &str) {
    text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""))
}

/// The bits of a literal.
pub fn literal(text: &str) -> Option<u64> {
    if let Some(positive) = text.strip_prefix('-') {
        return literal(positive).map(u64::wrapping_neg);
    }
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", bits)) => u64::from_str_radix(bits, 16).ok(),
        _ => text.parse().ok(),
    }
}

/// The size of a type such as `u32`.
pub fn bytes_of(kind: &str) -> Option<usize> {
    let bits = kind.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok()?;
    [8, 16, 32, 64].contains(&bits).then_some(bits / 8)
}

/// The line that declares a variable of the whole module.
pub fn declaration<'a>(module: &'a str, name: &str) -> Option<&'a str> {
    let mut candidates = module.lines().filter(|line| line.starts_with('.') && line.contains(name));
    candidates.find(|line| Variable::parse(line).is_some_and(|variable| variable.name == name))
}

pub fn initial_value(module: &str, name: &str) -> Option<Vec<u8>> {
    Some(Variable::parse(declaration(module, name)?)?.initial)
}

/// A declaration such as `.global .align 4 .b8 table[2] = {1, 2}`.
pub struct Variable<'a> {
    pub name: &'a str,
    pub alignment: usize,
    pub bytes: usize,
    pub initial: Vec<u8>,
}

impl<'a> Variable<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (head, values) = text.split_once('=').unwrap_or((text, ""));
        let (head, count) = head.split_once('[').unwrap_or((head, "1]"));
        let words = Vec::from_iter(head.trim_end_matches(';').split_whitespace());
        let size = words.iter().find_map(|word| bytes_of(word.strip_prefix('.')?))?;
        let aligned = words.windows(2).find(|pair| pair[0] == ".align");
        let bytes = size * count.split_once(']')?.0.parse().unwrap_or(0);
        let mut initial = Vec::new();
        for value in items(values.trim_matches([' ', '{', '}', ';'])) {
            initial.extend(&literal(value)?.to_le_bytes()[..size]);
        }
        initial.resize(bytes, 0);
        let alignment = aligned.map_or(Some(size), |pair| pair[1].parse().ok())?;
        Some(Self { name: words.last()?, alignment, bytes, initial })
    }
}
