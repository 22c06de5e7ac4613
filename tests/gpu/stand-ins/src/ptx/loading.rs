//! From a module's text to a kernel that can run.

use std::collections::HashMap;

use super::lanes::Action;
use super::operands::{Names, Placer};
use super::syntax::{Entry, Statement, first_word, items};
use super::{Effect, Instruction, Kernel, arithmetic, conversion, lifetimes, transfers, warp_wide};
use crate::error::{Result, Status};

type Labels<'a> = HashMap<&'a str, usize>;

impl Kernel {
    pub fn load(module: &str, name: &str, place: Placer) -> Result<Self> {
        let missing = || Status::NOT_FOUND.because(format!("there is no kernel {name}"));
        let entry = Entry::find(module, name).ok_or_else(missing)?;
        let mut names = Names::new(module, &mut *place);
        for parameter in &entry.parameters {
            let unknown = || Status::INVALID_IMAGE.because(format!("cannot read `{parameter}`"));
            names.declare_parameter(parameter).ok_or_else(unknown)?;
        }

        let statements = entry.statements();
        let (labels, mut instructions) = (labels_of(&statements), Vec::new());
        let ends = lifetimes::ends(&statements);
        names.short_lived = ends.iter().flatten().map(|&name| name.to_owned()).collect();
        for (statement, dead) in statements.into_iter().zip(ends) {
            match statement {
                Statement::OpenScope => names.scopes.push(HashMap::new()),
                Statement::CloseScope => _ = names.scopes.pop(),
                Statement::Label(_) => {}
                // What it declares, if that is not understood, is unknown where it is used.
                Statement::Directive(text) => _ = names.declare(text),
                Statement::Instruction(text) => {
                    instructions.push(decode(text, &mut names, &labels))
                }
            }
            dead.into_iter().for_each(|name| names.release(name));
        }
        let bound = entry.attributes.split_once(".maxntid").map(|(_, sizes)| {
            let sizes = items(sizes.split('.').next().unwrap_or(sizes));
            sizes.iter().filter_map(|size| size.parse::<u32>().ok()).product()
        });
        Ok(Self {
            parameters: names.parameters,
            most_threads: bound,
            static_shared_bytes: names.static_shared_bytes,
            local_bytes: names.local_bytes,
            registers: names.registers,
            constants: names.constants,
            has_barrier: instructions.iter().any(|it| matches!(it.effect, Effect::Barrier)),
            instructions,
        })
    }
}

fn labels_of<'a>(statements: &[Statement<'a>]) -> Labels<'a> {
    let (mut labels, mut count) = (Labels::new(), 0);
    for statement in statements {
        match statement {
            Statement::Label(name) => _ = labels.insert(name, count),
            Statement::Instruction(_) => count += 1,
            _ => {}
        }
    }
    labels
}

fn failing(status: Status, reason: &'static str) -> Action {
    Box::new(move |_, _| Err(status.because(reason)))
}

/// One that is unknown fails only if it is reached.
fn decode(text: &str, names: &mut Names, labels: &Labels) -> Instruction {
    let (guard, rest) = text.strip_prefix('@').map_or(("", text), first_word);
    let (opcode, operands) = first_word(rest);
    let (opcode, operands) = (Vec::from_iter(opcode.split('.')), items(operands));
    let known = (|| {
        let guard = match guard.strip_prefix('!') {
            _ if guard.is_empty() => None,
            Some(negated) => Some((names.register(negated)?, false)),
            None => Some((names.register(guard)?, true)),
        };
        Some((guard, effect(&opcode, &operands, names, labels)?))
    })();
    let unknown = failing(Status::ILLEGAL_INSTRUCTION, "the interpreter lacks this instruction");
    let (guard, effect) = known.unwrap_or((None, Effect::EachLane(unknown)));
    Instruction { guard, effect, text: Vec::from_iter(text.split_whitespace()).join(" ") }
}

fn effect(
    opcode: &[&str],
    operands: &[&str],
    names: &mut Names,
    labels: &Labels,
) -> Option<Effect> {
    Some(match (opcode, operands) {
        (["bra"] | ["bra", "uni"], [label]) => Effect::Branch(*labels.get(label)?),
        (["ret" | "exit"], []) => Effect::Exit,
        (["bar" | "barrier", "sync"], ["0"]) => Effect::Barrier,
        (["trap"], []) | (["call", ..], ["__assertfail", _]) => {
            Effect::EachLane(failing(Status::ASSERT, "an assertion failed"))
        }
        // The arguments of that call.
        (["st", "param", _], _) => Effect::EachLane(Box::new(|_, _| Ok(()))),
        (["shfl" | "mma" | "ldmatrix", ..], _) => {
            Effect::WarpWide(warp_wide::decode(opcode, operands, names)?)
        }
        (["ld" | "st" | "cp", ..], _) => {
            Effect::EachLane(transfers::decode(opcode, operands, names)?)
        }
        (["mov" | "cvt" | "cvta", ..], _) => {
            Effect::EachLane(conversion::decode(opcode, operands, names)?)
        }
        _ => Effect::EachLane(arithmetic::decode(opcode, operands, names)?),
    })
}
