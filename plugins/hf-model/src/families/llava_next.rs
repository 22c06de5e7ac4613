//! LLaVA-NeXT: LLaVA-1.5 on a grid of tiles, with a learned row after each line of the grid.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::Export;
use serde_json::Value;

use super::llava;
use crate::config::Config;
use crate::family::{Described, Family};
use crate::tensors::{renames, rules};

pub const FAMILY: Family =
    Family::multimodal(&["llava_next"], "LlavaNextForConditionalGeneration", read, complete);

const GRIDS: &str = "image_grid_pinpoints";

fn read(config: &Config) -> Described {
    // The processor has the grids too, and transformers always uses the row.
    config.ignore(&format!("{GRIDS} use_image_newline_parameter"));
    let mut described = llava::read(config);
    described.parts.connector.iter_mut().for_each(|connector| connector.line_end = true);
    described.stored.tensors.extend(rules("", "connector.", &[("image_newline", "line_end")]));
    described.stored.renames.extend(renames([["model.image_newline", "image_newline"]]));
    described.export.module_renames.extend(renames([["image_newline", "model.image_newline"]]));
    described
}

fn complete(request: &ExportRequest, config: &mut Value, export: &mut Export) -> Option<()> {
    if let Some(grids) = request.processor.as_ref()?.config.get(GRIDS) {
        config[GRIDS] = grids.clone();
    }
    llava::complete_for("LlavaNextProcessor", request, config, export)
}
