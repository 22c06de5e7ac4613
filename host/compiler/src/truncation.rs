//! Keeps a recipe's usual length from cutting much of the data unasked.

use recipec_data::Dataset;
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem};

use crate::Arguments;

/// A model whose answers are cut as often as this learns not to end them.
const MOST_CUT_SHARE: f64 = 0.1;

pub(crate) fn too_much_is_cut(dataset: &Dataset, arguments: &Arguments) -> Option<Problem> {
    let is_chosen =
        arguments.settings.iter().any(|it| ["seq_len", "data.seq_len"].contains(&&*it.key));
    if is_chosen || arguments.resumed.is_some() {
        return None;
    }
    let mut all = 0;
    let mut cut = 0;
    let mut longest = 0;
    for (extent, count) in dataset.extents() {
        all += count;
        cut += if extent.lost > 0 { count } else { 0 };
        longest = longest.max(extent.load.length() + extent.lost);
    }
    let message = format!(
        "the recipe's usual length would cut {} of {} training samples short",
        grouped(cut),
        grouped(all)
    );
    let hint = format!(
        "choose the length with `--set seq_len=N`: the longest has about {} tokens, and whatever is beyond N is then cut",
        grouped(longest)
    );
    (cut as f64 > MOST_CUT_SHARE * all as f64)
        .then(|| Problem::error(Code::Truncated, message).hint(hint))
}
