//! The checks between fields. The schema has already checked each field on its own.

mod data;
mod model;
mod table;
mod training;
mod vision;
mod weights;

use crate::schema::Model;
use crate::{Code, Plan, Problem, Problems};

/// Each is listed, with a dozen parameters at most, before anything else can be checked.
const MOST_MLPS: usize = 20_000;

/// The error for a model whose very description would not fit in memory.
pub fn oversized(model: &Model) -> Option<Problem> {
    let stacks = [
        Some(&model.decoder.blocks),
        model.encoder.as_ref().map(|encoder| &encoder.blocks),
        model.vision.as_ref().map(|vision| &vision.blocks),
    ];
    let mlps = stacks
        .into_iter()
        .flatten()
        .map(|blocks| blocks.layers * blocks.mlp.experts.map_or(1, |experts| experts.count));
    let mlps: usize = mlps.sum();
    (mlps > MOST_MLPS).then(|| {
        let message =
            format!("the blocks hold {mlps} experts in all, and the limit is {MOST_MLPS}");
        Problem::error(Code::TooLarge, message).at("model").hint("use fewer layers or experts")
    })
}

pub(crate) fn all(plan: &Plan) -> Problems {
    let mut problems = Problems::default();
    model::check(plan, &mut problems);
    vision::check(plan, &mut problems);
    weights::check(plan, &mut problems);
    data::check(plan, &mut problems);
    table::check(plan, &mut problems);
    training::check(plan, &mut problems);
    problems
}
