//! The built-in `llava`, with label smoothing and a connector that learns twice as fast.

use recipec_recipe_llava as llava;
use recipec_sdk::schema::Group;
use recipec_sdk::{Draft, RecipeContext, Result};

recipec_sdk::recipe! {
    name: "my-llava",
    summary: "LLaVA with my changes",
    extends: llava::RECIPE,
    build: build,
}

fn build(context: &mut RecipeContext, parameters: llava::Parameters) -> Result<Draft> {
    let mut draft = llava::build(context, parameters)?;
    draft.train.label_smoothing = 0.1;
    draft.optimizer.groups.push(Group::new("connector", 2.0));
    Ok(draft)
}
