//! The text that stands for a picture in a prompt.

use recipec_plan::schema::{ImageProcessor, ImageStep};

use super::overlap::kept_lines;
use super::{Tiling, best_grid};

pub(crate) fn prompt_for(processor: &ImageProcessor, tiling: &Tiling) -> String {
    let prompt = &processor.prompt;
    let whole = |tokens: &str| prompt.whole.replace("{tokens}", tokens);
    let side = tiling.line_len;
    let line = |start: u32| prompt.token.repeat(side.min(tiling.tokens - start) as usize);
    let tokens = Vec::from_iter((0..tiling.tokens).step_by(side as usize).map(line))
        .join(&prompt.line_break);
    let Some((rows, columns)) = tiling.grid else { return whole(&tokens) };
    match &processor.steps[..] {
        [ImageStep::OverlappingTiles(overlap)] => {
            let kept = [rows, columns].map(|tiles| kept_lines(overlap, tiles, side).len());
            let block = |[lines, length]: [usize; 2]| {
                whole(&(prompt.token.repeat(length) + &prompt.row_end).repeat(lines))
            };
            block([side as usize; 2]) + &block(kept)
        }
        [ImageStep::BestGrid { .. }] => whole(
            &prompt.token.repeat(best_grid::rows((rows, columns), side, tiling.original).count()),
        ),
        _ => {
            let mut text = String::new();
            for row in 1..=rows {
                let tile =
                    prompt.tile.replace("{row}", &row.to_string()).replace("{tokens}", &tokens);
                text.extend(
                    (1..=columns).map(|column| tile.replace("{column}", &column.to_string())),
                );
                text.push_str(&prompt.row_end);
            }
            text + &prompt.grid_end + &whole(&tokens)
        }
    }
}
