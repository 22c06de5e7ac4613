//! The checks between fields. The schema has already checked each field on its own.

mod data;
mod forms;
mod model;
mod objective;
mod table;
mod training;
mod vision;
mod weights;

pub use self::forms::check_forms;
use crate::{Plan, Problems, lower};

pub(crate) fn all(plan: &Plan) -> Problems {
    let graph = lower(&plan.model);
    let mut problems = graph.problems.clone();
    model::check(plan, &mut problems);
    vision::check(plan, &graph, &mut problems);
    weights::check(plan, (&plan.model, "model"), &graph.parameters, &mut problems);
    data::check(plan, &mut problems);
    objective::check(plan, &mut problems);
    table::check(plan, &mut problems);
    training::check(plan, &graph.parameters, &mut problems);
    problems
}
