//! Expands a description's rules into the stored tensors that they stand for.

use std::collections::{BTreeSet, HashMap};

use crate::parameters::ParameterSpec;
use crate::schema::{StoredWeights, TensorRule};

const BLOCK: &str = "{n}";
const EXPERT: &str = "{e}";

/// A stored tensor and the parameters in it.
#[derive(Clone, Debug)]
pub struct Mapping<'a> {
    pub name: String,
    /// In a stack, those of each expert in turn.
    pub parameters: Vec<&'a ParameterSpec>,
    pub transposed: bool,
    /// The runs of rows in which the parameters take turns; 1 lays them one after another.
    pub runs: usize,
    /// The experts along its first axis, if it is a stack.
    pub stacked: Option<usize>,
}

impl<'a> Mapping<'a> {
    /// The parameters of each matrix: of each expert in a stack, and else all.
    pub fn matrices(&self) -> impl Iterator<Item = &[&'a ParameterSpec]> {
        self.parameters.chunks(self.parameters.len() / self.stacked.unwrap_or(1))
    }

    /// The shape as stored, where each parameter has `rows` of its own.
    pub fn shape(&self, rows: impl Fn(&ParameterSpec) -> usize) -> Vec<usize> {
        let mut shape = self.parameters[0].shape.clone();
        shape[0] = self.matrices().take(1).flatten().map(|spec| rows(spec)).sum();
        if self.transposed {
            shape.reverse();
        }
        if self.parameters[0].is_scalar && shape == [1] {
            shape.clear();
        }
        self.stacked.into_iter().chain(shape).collect()
    }

    fn can_be_joined(&self) -> bool {
        let first = &self.parameters[..self.parameters.len() / self.stacked.unwrap_or(1)];
        let is_like_first = |matrix: &[&ParameterSpec]| {
            matrix.iter().map(|spec| &spec.shape).eq(first.iter().map(|spec| &spec.shape))
        };
        let fits = |spec: &&ParameterSpec| {
            spec.shape[1..] == first[0].shape[1..]
                && (self.runs == 1
                    || (spec.shape[0].is_multiple_of(self.runs) && spec.added_rows == 0))
        };
        self.parameters.iter().all(fits) && self.matrices().all(is_like_first)
    }
}

/// A mapping for each rule, block, expert and ending whose parameters all exist and can be joined.
pub fn expand<'a>(rules: &[TensorRule], specs: &'a [ParameterSpec]) -> Vec<Mapping<'a>> {
    let by_name: HashMap<_, _> = specs.iter().map(|spec| (spec.name.as_str(), spec)).collect();
    let block_of = |spec: &ParameterSpec| {
        spec.name.split_once(".blocks.")?.1.split('.').next()?.parse::<usize>().ok()
    };
    let blocks = BTreeSet::from_iter(specs.iter().filter_map(block_of));
    let mut mappings = Vec::new();
    for rule in rules.iter().filter(|rule| !rule.parameters.is_empty()) {
        let numbers = match rule.name.contains(BLOCK) {
            true => Vec::from_iter(blocks.iter().map(usize::to_string)),
            false => vec!["0".to_owned()],
        };
        for block in numbers {
            for ending in ["", ".weight", ".bias"] {
                let filled = |name: &str| name.replace(BLOCK, &block) + ending;
                let find = |name: &str| by_name.get(name).copied();
                mappings.extend(in_block(rule, filled, find).filter(Mapping::can_be_joined));
            }
        }
    }
    mappings
}

fn in_block<'a>(
    rule: &TensorRule,
    filled: impl Fn(&str) -> String,
    find: impl Fn(&str) -> Option<&'a ParameterSpec>,
) -> impl Iterator<Item = Mapping<'a>> {
    let has_experts = rule.parameters.iter().any(|name| name.contains(EXPERT));
    let of_expert = |expert: usize| {
        let named = |name: &String| find(&filled(name).replace(EXPERT, &expert.to_string()));
        rule.parameters.iter().map(named).collect::<Option<Vec<_>>>()
    };
    let matrices =
        Vec::from_iter((0..if has_experts { usize::MAX } else { 1 }).map_while(of_expert));
    let mapping = |name: String, parameters: Vec<&'a ParameterSpec>, stacked| Mapping {
        name,
        transposed: rule.transposed && parameters[0].shape.len() == 2,
        parameters,
        runs: rule.interleaved.unwrap_or(1),
        stacked,
    };
    let mappings = if matrices.is_empty() {
        Vec::new()
    } else if has_experts && !rule.name.contains(EXPERT) {
        vec![mapping(filled(&rule.name), matrices.concat(), Some(matrices.len()))]
    } else {
        let name = |expert: usize| filled(&rule.name).replace(EXPERT, &expert.to_string());
        (0..).zip(matrices).map(|(expert, own)| mapping(name(expert), own, None)).collect()
    };
    mappings.into_iter()
}

/// A rule's name or parameter as a pattern, for any block and expert.
pub fn as_pattern(name: &str) -> String {
    name.replace(BLOCK, "*").replace(EXPERT, "*")
}

/// The name by which the rules know a stored tensor.
pub fn renamed(stored: &StoredWeights, name: &str) -> String {
    with_new_prefix(&stored.renames, name)
}

/// Applies the first pair of an old and a new prefix that fits.
pub fn with_new_prefix(renames: &[[String; 2]], name: &str) -> String {
    let replace =
        |[old, new]: &[String; 2]| Some(format!("{new}{}", name.strip_prefix(old.as_str())?));
    renames.iter().find_map(replace).unwrap_or_else(|| name.to_owned())
}
