//! Which part each record of a source goes to.

use recipec_plan::random::Key;
use recipec_plan::schema::{Data, Source};
use recipec_plan::split::{Split, part_named};

use crate::permutation::Permutation;
use crate::text::TextInput;
use recipec_store::inputs::Pinned;

/// The part of each of `count` records. Files are often sorted, so they are shuffled first, in a
/// way that does not depend on the seed.
pub(crate) fn parts_of(
    count: u64,
    split: Split,
    data: &Data,
) -> impl Iterator<Item = usize> + use<> {
    let shuffle = Permutation::new(count, Key::new(0).named("split"));
    let ranges = split.ranges(count);
    let is_shuffled = !data.has_first_rules() && ranges[0].end < count;
    (0..count).map(move |record| {
        let place = if is_shuffled { shuffle.at(record) } else { record };
        ranges.iter().position(|range| range.contains(&place)).unwrap_or(0)
    })
}

/// The files of a source that is bound for `part`, by the part that they are for. Only a training
/// folder has several: of a held-out one, `build` pins just what it is bound for.
pub(crate) fn files_by_part<'a>(
    pinned: &'a Pinned,
    part: usize,
    data: &Data,
) -> recipec_plan::Result<[Vec<TextInput<'a>>; 3]> {
    // Of a hub's data set, one split is pinned, whatever it is called.
    let is_folder = matches!(pinned.source(), Source::Folder { .. });
    let has_names = part == 0 && is_folder && !data.has_first_rules();
    let mut parts: [Vec<_>; 3] = Default::default();
    for input in TextInput::all_of(pinned)? {
        parts[part_named(&input.name).filter(|_| has_names).unwrap_or(part)].push(input);
    }
    Ok(parts)
}
