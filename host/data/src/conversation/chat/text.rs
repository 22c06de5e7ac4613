//! A conversation as the text that the model reads, and the places of its answers.

use std::ops::Range;

use recipec_plan::Problem;
use recipec_plan::schema::{ImageProcessor, ImageStep};

use super::Chat;
use crate::conversation::messages::fault;
use crate::conversation::{Role, Turn};
use crate::picture::{Grid, kept_lines};

/// Private-use characters that bracket each answer while the template is rendered. That finds
/// the answers in any template, wherever else their words occur.
const OPEN: char = '\u{f8f0}';
const CLOSE: char = '\u{f8f1}';

impl Chat {
    /// The whole text, and where each answer lies in it.
    pub(super) fn render_with_answers(
        &self,
        turns: &[Turn],
        grids: &[Grid],
        add_generation_prompt: bool,
    ) -> Result<(String, Vec<Range<usize>>), Problem> {
        let bracket = |turn: &Turn| {
            let text = turn.text();
            // White space stays outside, where a template can trim it.
            let (indent, answer) = text.split_at(text.len() - text.trim_start().len());
            let (answer, trail) = answer.split_at(answer.trim_end().len());
            match turn.role {
                Role::Assistant => Turn {
                    role: turn.role,
                    parts: vec![Some(format!("{indent}{OPEN}{answer}{CLOSE}{trail}"))],
                },
                Role::User | Role::System => turn.clone(),
            }
        };
        let bracketed =
            self.render(&turns.iter().map(bracket).collect::<Vec<_>>(), add_generation_prompt)?;
        let count = turns.iter().filter(|turn| turn.role == Role::Assistant).count();
        let has_all =
            [OPEN, CLOSE].iter().all(|&bracket| bracketed.matches(bracket).count() == count);
        if !has_all
            || bracketed.replace([OPEN, CLOSE], "") != self.render(turns, add_generation_prompt)?
        {
            return Err(fault(
                "the template rewrites an answer, so its tokens cannot be found",
                "choose another template",
            ));
        }
        let (mut text, mut answers, mut start) = (String::new(), Vec::new(), None);
        for character in self.expand_pictures(&bracketed, grids)?.chars() {
            match character {
                OPEN => start = Some(text.len()),
                CLOSE => {
                    answers.extend(start.take().map(|start| start..text.len()));
                    text.extend(self.added_end.as_deref());
                }
                _ => text.push(character),
            }
        }
        Ok((text, answers))
    }

    pub(super) fn render(
        &self,
        turns: &[Turn],
        add_generation_prompt: bool,
    ) -> Result<String, Problem> {
        self.template.render(turns, add_generation_prompt).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            fault(
                format!("the template refuses a conversation: {cause}"),
                "choose another with `--set template=v1`",
            )
        })
    }

    fn expand_pictures(&self, text: &str, grids: &[Grid]) -> Result<String, Problem> {
        let Some(ImageProcessor { prompt, steps, .. }) = &self.processor else {
            return Ok(text.to_owned());
        };
        let pieces: Vec<_> = text.split(&prompt.token).collect();
        if pieces.len() != grids.len() + 1 {
            let message =
                format!("the template does not write `{}` once for each picture", prompt.token);
            return Err(fault(message, "choose another with `--set template=v1`"));
        }
        let tokens = prompt.token.repeat(self.tokens_per_tile);
        let mut expanded = pieces[0].to_owned();
        for (grid, piece) in grids.iter().zip(&pieces[1..]) {
            if let ([ImageStep::OverlappingTiles(overlap)], Some((rows, columns))) =
                (&steps[..], *grid)
            {
                let side = self.tokens_per_tile.isqrt();
                let kept =
                    [rows, columns].map(|tiles| kept_lines(overlap, tiles, side as u32).len());
                for [lines, length] in [[side, side], kept] {
                    let line = prompt.token.repeat(length) + &prompt.row_end;
                    expanded.push_str(&prompt.whole.replace("{tokens}", &line.repeat(lines)));
                }
                expanded.push_str(piece);
                continue;
            }
            if let Some((rows, columns)) = *grid {
                for row in 1..=rows {
                    let tile =
                        prompt.tile.replace("{row}", &row.to_string()).replace("{tokens}", &tokens);
                    expanded.extend(
                        (1..=columns).map(|column| tile.replace("{column}", &column.to_string())),
                    );
                    expanded.push_str(&prompt.row_end);
                }
                expanded.push_str(&prompt.grid_end);
            }
            expanded.extend([&prompt.whole.replace("{tokens}", &tokens), *piece]);
        }
        Ok(expanded)
    }
}
