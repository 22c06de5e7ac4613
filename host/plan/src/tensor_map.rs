//! Expands a description's rules into the stored tensors that they stand for.

use std::collections::HashMap;

use crate::parameters::ParameterSpec;
use crate::schema::{StoredWeights, TensorRule};

/// A stored tensor and the parameters in it.
#[derive(Clone, Debug)]
pub struct Mapping<'a> {
    pub name: String,
    pub parameters: Vec<&'a ParameterSpec>,
    pub transposed: bool,
}

impl Mapping<'_> {
    /// The shape as stored, where each parameter has `rows` of its own.
    pub fn shape(&self, rows: impl Fn(&ParameterSpec) -> usize) -> Vec<usize> {
        let mut shape = self.parameters[0].shape.clone();
        shape[0] = self.parameters.iter().map(|spec| rows(spec)).sum();
        if self.transposed {
            shape.reverse();
        }
        shape
    }

    /// Whether a stored tensor has that shape, or is a stack of matrices with the same rows.
    pub fn fits(&self, stored: &[usize], rows: impl Fn(&ParameterSpec) -> usize) -> bool {
        match *stored {
            [count, height, width] if !self.transposed && self.parameters[0].shape.len() == 2 => {
                self.parameters.len().is_multiple_of(count)
                    && self.shape(rows) == [count * height, width]
            }
            _ => self.shape(rows) == stored,
        }
    }
}

/// A mapping for each rule, block and ending whose parameters all exist and can be joined.
pub fn expand<'a>(rules: &[TensorRule], specs: &'a [ParameterSpec]) -> Vec<Mapping<'a>> {
    let by_name: HashMap<_, _> = specs.iter().map(|spec| (spec.name.as_str(), spec)).collect();
    let mut mappings = Vec::new();
    for rule in rules {
        for block in 0..if rule.name.contains("{n}") { specs.len() } else { 1 } {
            let before = mappings.len();
            for ending in ["", ".weight", ".bias"] {
                let filled = |name: &str| name.replace("{n}", &block.to_string()) + ending;
                let found = rule.parameters.iter().map(|name| by_name.get(&*filled(name)).copied());
                let parameters = found.collect::<Option<Vec<_>>>().unwrap_or_default();
                if let Some(first) = parameters.first()
                    && parameters.iter().all(|spec| spec.shape[1..] == first.shape[1..])
                {
                    let transposed = rule.transposed && first.shape.len() == 2;
                    mappings.push(Mapping { name: filled(&rule.name), parameters, transposed });
                }
            }
            if mappings.len() == before {
                break;
            }
        }
    }
    mappings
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
