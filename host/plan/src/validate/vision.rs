//! The image encoder, its connector and the processor that feeds it.

use recipec_graph::{Graph, Index, Op, Rows};

use crate::schema::{Connector, ImageProcessor, ImageStep, PatchPositions, Vision};
use crate::{Code, Plan, Problem, Problems};

pub(super) fn check(plan: &Plan, graph: &Graph, problems: &mut Problems) {
    let Some(processor) = problems.recover(plan.processor()) else { return };
    match (&plan.model.vision, &plan.model.connector, processor) {
        (None, None, None) => {}
        (Some(vision), Some(connector), Some(processor)) => {
            let faults = [
                encoder_fault(vision, connector)
                    .or_else(|| placement_fault(plan, graph, connector)),
                steps_fault(vision, connector, processor)
                    .or_else(|| processor_fault(plan, processor))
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
    let takes_any_size = vision.patch_positions != PatchPositions::Learned {};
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
    } else if takes_any_size && (vision.class_token || vision.features.drop_first) {
        Some((
            "tiles of any size have no first row of their own".into(),
            "turn `class_token` and `drop_first` off",
        ))
    } else if merge > 1 && !takes_any_size && !(is_grid && side.is_multiple_of(merge)) {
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

/// Settings of the connector that the decoder has no use for.
fn placement_fault(
    plan: &Plan,
    graph: &Graph,
    connector: &Connector,
) -> Option<(String, &'static str)> {
    let ops = || {
        graph.scheduled().filter(|(_, node)| node.rows == Rows::Tokens).map(|(_, node)| &node.op)
    };
    let is_bidirectional =
        |op: &Op| matches!(op, Op::Attention { settings, .. } if settings.sees_pictures_whole);
    let idle = if !connector.rope_axes.is_empty() && !ops().any(|op| matches!(op, Op::Rope(_))) {
        "rope_axes"
    } else if connector.bidirectional.is_some() && !ops().any(is_bidirectional) {
        "bidirectional"
    } else if connector.lookup_id.is_some_and(|id| id as usize >= plan.model.decoder.vocab_size) {
        "lookup_id"
    } else {
        return None;
    };
    Some((format!("the connector's `{idle}` fits nothing in the decoder"), "leave it out"))
}

fn overlap_fault(
    graph: &Graph,
    vision: &Vision,
    connector: &Connector,
    processor: &ImageProcessor,
) -> Option<(String, &'static str)> {
    let [ImageStep::OverlappingTiles(overlap)] = &processor.steps[..] else {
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

/// The side of the tiles that a step ends in, or what their sides are multiples of.
enum Sides {
    Exactly(u32),
    Multiples(u32),
    Any,
}

fn sides(step: &ImageStep) -> Sides {
    match *step {
        ImageStep::Resize(to) | ImageStep::Tile(to) => Sides::Exactly(to.size),
        ImageStep::OverlappingTiles(overlap) => Sides::Exactly(overlap.size),
        ImageStep::Crop { size } | ImageStep::BestGrid { size, .. } => Sides::Exactly(size),
        ImageStep::WithinBudget { multiple, .. }
        | ImageStep::FillBudget { multiple, .. }
        | ImageStep::WithinSide { multiple, .. } => Sides::Multiples(multiple),
        ImageStep::ShortestEdge(_) | ImageStep::LongestEdge(_) | ImageStep::Pad { .. } => {
            Sides::Any
        }
    }
}

fn steps_fault(
    vision: &Vision,
    connector: &Connector,
    processor: &ImageProcessor,
) -> Option<(String, &'static str)> {
    let steps = &processor.steps;
    let is_misplaced = |(place, step): (usize, &ImageStep)| match step {
        ImageStep::Tile(_) => place + 1 < steps.len(),
        ImageStep::OverlappingTiles(_) | ImageStep::BestGrid { .. } => steps.len() > 1,
        _ => false,
    };
    let takes_any_size = vision.patch_positions != PatchPositions::Learned {};
    let token_side = vision.patch_size * connector.merge;
    let fits = match steps.last().map_or(Sides::Any, sides) {
        // A tower that has left its model keeps the steps that served that model's squares.
        Sides::Multiples(side) if takes_any_size && connector.merge > 1 => {
            side as usize == token_side
        }
        Sides::Exactly(side) | Sides::Multiples(side) if takes_any_size => {
            (side as usize).is_multiple_of(token_side)
        }
        Sides::Exactly(side) => side as usize == vision.image_size,
        Sides::Multiples(_) | Sides::Any => false,
    };
    let grids = match &steps[..] {
        [ImageStep::BestGrid { grids, .. }] => Some(grids),
        _ => None,
    };
    let message = if !fits || steps.iter().enumerate().any(is_misplaced) {
        match takes_any_size {
            true => format!(
                "the steps do not end in multiples of {token_side} pixels, which make a token"
            ),
            false => format!(
                "the steps do not end in squares of {} pixels, the encoder's size",
                vision.image_size
            ),
        }
    } else if grids.is_some() != connector.line_end {
        "a `best_grid` step and a connector's `line_end` need each other".to_owned()
    } else if grids.is_some_and(|grids| {
        grids.as_flattened().contains(&0) || vision.class_token != vision.features.drop_first
    }) {
        "a `best_grid` needs grids that have tiles, and tiles whose rows form a square".to_owned()
    } else {
        return None;
    };
    Some((message, "use the processor that belongs to this encoder"))
}

fn processor_fault(plan: &Plan, processor: &ImageProcessor) -> Option<(String, &'static str)> {
    let prompt = &processor.prompt;
    let has_token = plan.tokenizer().map(|tokenizer| tokenizer.added_id(&prompt.token).is_some());
    if prompt.marker().is_empty() {
        Some(("`prompt.marker` is empty".into(), "make it what the chat template writes"))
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
