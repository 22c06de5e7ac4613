//! The image encoder, its connector and the processor that feeds it.

use recipec_graph::{Graph, Index, Op};

use crate::schema::{Connector, ImageProcessor, ImageStep, Vision};
use crate::{Code, Plan, Problem, Problems};

pub(super) fn check(plan: &Plan, graph: &Graph, problems: &mut Problems) {
    let Some(processor) = problems.recover(plan.processor()) else { return };
    match (&plan.model.vision, &plan.model.connector, processor) {
        (None, None, None) => {}
        (Some(vision), Some(connector), Some(processor)) => {
            let faults = [
                encoder_fault(vision, connector),
                processor_fault(plan, vision, processor)
                    .or_else(|| overlap_fault(graph, vision, connector, processor)),
            ];
            for (at, (message, hint)) in ["model.vision", "processors"]
                .into_iter()
                .zip(faults)
                .filter_map(|(at, fault)| Some((at, fault?)))
            {
                problems.push(Problem::error(Code::Conflict, message).at(at).hint(hint));
            }
        }
        _ => problems.push(
            Problem::error(
                Code::Conflict,
                "pictures need a `model.vision`, a `model.connector` and a processor",
            )
            .at("data.reader")
            .hint("give all three or none; the `llava` recipe trains models that see"),
        ),
    }
}

fn encoder_fault(vision: &Vision, connector: &Connector) -> Option<(String, &'static str)> {
    let (side, merge) = (vision.patches_per_side(), connector.merge);
    let is_grid = vision.class_token == vision.features.drop_first;
    if side == 0 || vision.positions() <= usize::from(vision.features.drop_first) {
        let message = format!(
            "a tile of {} pixels gives no rows with patches of {}",
            vision.image_size, vision.patch_size
        );
        Some((message, "use smaller patches"))
    } else if vision.features.skipped_layers > vision.blocks.layers {
        Some((
            format!("more layers are skipped than the {} there are", vision.blocks.layers),
            "skip fewer",
        ))
    } else if merge > 1 && !(is_grid && side.is_multiple_of(merge)) {
        let message =
            format!("the rows of a tile, {side} a side, cannot be merged {merge} by {merge}");
        Some((
            message,
            "use a `merge` that divides the side, and drop the first row only if it is a class token",
        ))
    } else {
        None
    }
}

fn overlap_fault(
    graph: &Graph,
    vision: &Vision,
    connector: &Connector,
    processor: &ImageProcessor,
) -> Option<(String, &'static str)> {
    let [ImageStep::OverlappingTiles(overlap)] = processor.steps[..] else {
        let message = "only overlapping tiles tell the connector of their padding";
        let mut ops = graph.scheduled().map(|(_, node)| &node.op);
        let marks_padding = ops.any(|op| matches!(op, Op::ScatterAdd(Index::Padded)));
        return marks_padding.then(|| (message.into(), "use a connector that marks none"));
    };
    let [before, after] = overlap.margins.map(|margin| margin as usize);
    let side = vision.patches_per_side();
    let fits = overlap.patch_size as usize == vision.patch_size
        && side * vision.patch_size == vision.image_size
        && vision.class_token == vision.features.drop_first
        && before.saturating_add(after) < side
        && [before, after].iter().all(|margin| margin.is_multiple_of(connector.merge));
    let message = format!(
        "margins of {before} and {after} patches of {} pixels do not fit the encoder's tiles",
        overlap.patch_size
    );
    (!fits).then_some((message, "use the encoder's patch size, and margins that `merge` divides and that leave some of a tile"))
}

fn processor_fault(
    plan: &Plan,
    vision: &Vision,
    processor: &ImageProcessor,
) -> Option<(String, &'static str)> {
    let (last, earlier) =
        processor.steps.split_last().map_or((None, &[][..]), |(last, rest)| (Some(last), rest));
    let side = match last {
        Some(ImageStep::Resize(to) | ImageStep::Tile(to)) => Some(to.size as usize),
        Some(ImageStep::OverlappingTiles(overlap)) => {
            earlier.is_empty().then_some(overlap.size as usize)
        }
        Some(&ImageStep::Crop { size }) => Some(size as usize),
        Some(ImageStep::ShortestEdge(_) | ImageStep::LongestEdge(_) | ImageStep::Pad { .. })
        | None => None,
    };
    let prompt = &processor.prompt;
    let has_token = plan.tokenizer().map(|tokenizer| tokenizer.added_id(&prompt.token).is_some());
    if side != Some(vision.image_size)
        || earlier
            .iter()
            .any(|step| matches!(step, ImageStep::Tile(_) | ImageStep::OverlappingTiles(_)))
    {
        let message = format!(
            "the steps do not end in squares of {} pixels, the encoder's size",
            vision.image_size
        );
        Some((message, "use the processor that belongs to this encoder"))
    } else if processor.std.contains(&0.0) {
        Some(("a channel's `std` is 0".into(), "use a number above 0"))
    } else if [&prompt.tile, &prompt.whole].iter().any(|text| text.matches("{tokens}").count() != 1)
    {
        Some((
            "`prompt.tile` or `prompt.whole` does not hold `{tokens}` once".into(),
            "put it there",
        ))
    } else if has_token == Ok(false) {
        Some((
            format!("`{}` is not an added token of the tokenizer", prompt.token),
            "add it to the tokenizer",
        ))
    } else {
        None
    }
}
