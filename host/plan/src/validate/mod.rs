//! The checks between fields. The schema has already checked each field on its own.

mod data;
mod model;
mod table;
mod training;
mod vision;
mod weights;

use crate::{Plan, Problems};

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
