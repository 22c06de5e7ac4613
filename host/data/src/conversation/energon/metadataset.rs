//! An Energon metadataset: a YAML file that blends prepared folders.

use std::collections::BTreeMap;
use std::path::Path;

use recipec_plan::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Energon, Member, SPLIT_NAMES, read, unusable};
use recipec_store::files::inside;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Metadataset {
    #[serde(rename = "__module__")]
    _module: IgnoredAny,
    #[serde(rename = "__class__")]
    _class: IgnoredAny,
    splits: BTreeMap<String, Node>,
}

/// A folder, or a blend of nodes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Node {
    path: Option<String>,
    split_part: Option<String>,
    weight: Option<f64>,
    #[serde(default, alias = "datasets")]
    blend: Vec<Node>,
    /// Only Python code reads these.
    #[serde(rename = "subflavors", alias = "subflavor")]
    _subflavors: Option<IgnoredAny>,
    #[serde(rename = "shuffle_over_epochs_multiplier")]
    _shuffling: Option<IgnoredAny>,
}

pub(super) fn members(root: &Path, name: &str) -> Result<Vec<Member>> {
    let path = root.join(name);
    let Metadataset { splits, .. } = read(&path)?;
    let fault = |cause: String| {
        unusable(&path, cause, "blend prepared folders that lie within this file's own")
    };
    let part_of = |name: &str| {
        SPLIT_NAMES
            .iter()
            .position(|known| *known == name)
            .ok_or_else(|| fault(format!("`{name}` is not train, val or test")))
    };
    let mut members = Vec::new();
    for (split, node) in &splits {
        let (part, mut waiting) = (part_of(split)?, vec![(node, 1.0)]);
        while let Some((node, weight)) = waiting.pop() {
            let weights =
                Vec::from_iter(node.blend.iter().map(|inner| inner.weight.unwrap_or(1.0)));
            if !weights.iter().all(|weight| (1e-30..=1e30).contains(weight)) {
                return Err(fault("a weight is not above 0".into()));
            }
            let total: f64 = weights.iter().sum();
            waiting.extend(
                node.blend
                    .iter()
                    .zip(weights)
                    .map(|(inner, own)| (inner, weight * own / total))
                    .rev(),
            );
            let Some(folder) = &node.path else { continue };
            if !inside(root, folder).is_ok_and(|folder| Energon::is_in(&folder)) {
                return Err(fault(format!("`{folder}` is no prepared folder below it")));
            }
            let steps = folder.split('/').filter(|step| !["", "."].contains(step));
            let own_part = node.split_part.as_deref().map_or(Ok(part), part_of)?;
            members.push(Member {
                prefix: steps.map(|step| format!("{step}/")).collect(),
                own_part,
                part,
                weight,
            });
        }
    }
    members.sort_by_key(|member| member.part);
    Ok(members)
}
