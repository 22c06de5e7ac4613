//! A conversation's pictures: their tokens in the text, and their tiles in a sample.

use image::RgbImage;
use recipec_plan::Problem;
use recipec_plan::schema::{ImageProcessor, ImageStep};

use super::Chat;
use crate::conversation::{blind, fault};
use crate::picture::{self, Grid, kept_lines};
use crate::{Sample, TextCodec};

impl Chat {
    pub(in crate::conversation) fn decode(
        &self,
        files: &[(String, Vec<u8>)],
    ) -> Result<(Vec<RgbImage>, Vec<Grid>), Problem> {
        let decode = |(name, bytes): &(String, Vec<u8>)| {
            let processor = self.processor.as_ref().ok_or_else(blind)?;
            picture::decode(bytes, processor)
                .and_then(|picture| {
                    picture::grid_of(processor, picture.dimensions()).map(|grid| (picture, grid))
                })
                .map_err(|cause| {
                    fault(
                        format!("a picture cannot be used: `{name}`: {cause}"),
                        "replace the file",
                    )
                })
        };
        files.iter().map(decode).collect()
    }

    pub(in crate::conversation) fn clips_any(&self, files: &[(String, Vec<u8>)]) -> bool {
        self.processor
            .iter()
            .any(|processor| files.iter().any(|(_, bytes)| picture::is_clipped(bytes, processor)))
    }

    pub(super) fn image_id(&self, codec: &TextCodec) -> Option<u32> {
        codec.spec().added_id(&self.processor.as_ref()?.prompt.token)
    }

    pub(super) fn with_pictures(
        &self,
        codec: &TextCodec,
        mut sample: Sample,
        pictures: Vec<RgbImage>,
    ) -> Sample {
        if let Some(processor) = &self.processor {
            let id = self.image_id(codec);
            for picture in pictures {
                let tiles =
                    picture::tiles_of(processor, picture, self.tokens_per_tile.isqrt() as u32);
                let before = (sample.tiles.len() * self.tokens_per_tile) as u32;
                sample.image_rows.extend(tiles.rows.iter().map(|row| before + row));
                sample.tiles.extend(tiles.numbers);
                sample.filled.extend(tiles.filled);
            }
            sample.image_positions =
                (0..sample.tokens.len()).filter(|&at| Some(sample.tokens[at]) == id).collect();
        }
        sample
    }

    pub(super) fn check_picture_tokens(
        &self,
        codec: &TextCodec,
        text: &str,
        ids: impl Iterator<Item = u32>,
    ) -> Result<(), Problem> {
        match self.processor.as_ref().zip(self.image_id(codec)) {
            Some((ImageProcessor { prompt, .. }, own))
                if ids.filter(|&id| id == own).count() != text.matches(&prompt.token).count() =>
            {
                Err(fault(
                    "the tokenizer does not keep a picture's tokens apart",
                    "use the model's own tokenizer",
                ))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn expand_pictures(&self, text: &str, grids: &[Grid]) -> Result<String, Problem> {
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
