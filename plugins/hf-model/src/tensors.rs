//! Short ways to write a weight map.

use recipec_sdk::schema::TensorRule;

/// A rule for each pair of a stored name and a parameter, under their prefixes.
pub fn rules(stored: &str, own: &str, pairs: &[(&str, &str)]) -> impl Iterator<Item = TensorRule> {
    pairs.iter().map(move |(name, parameter)| {
        TensorRule::new(format!("{stored}{name}"), vec![format!("{own}{parameter}")])
    })
}

pub fn renames<const N: usize>(pairs: [[&str; 2]; N]) -> Vec<[String; 2]> {
    pairs.map(|pair| pair.map(str::to_owned)).into()
}
