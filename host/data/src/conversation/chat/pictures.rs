//! A conversation's pictures: their tokens in the text, and their tiles in a sample.

use image::RgbImage;
use recipec_plan::Problem;
use recipec_plan::schema::{ImageProcessor, ImageStep};

use super::Chat;
use crate::conversation::{blind, fault};
use crate::picture::{self, Tiling};
use crate::{Sample, TextCodec};

impl Chat {
    pub(in crate::conversation) fn decode(
        &self,
        files: &[(String, Vec<u8>)],
    ) -> Result<(Vec<RgbImage>, Vec<Tiling>), Problem> {
        let decode = |(name, bytes): &(String, Vec<u8>)| {
            let (processor, layout) = self.processor.as_ref().zip(self.layout).ok_or_else(blind)?;
            picture::decode(bytes, processor)
                .and_then(|picture| {
                    Tiling::of(processor, layout, picture.dimensions())
                        .map(|tiling| (picture, tiling))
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
        tilings: &[Tiling],
    ) -> Sample {
        if let Some(processor) = &self.processor {
            let id = self.image_id(codec);
            let mut before = 0;
            for (picture, tiling) in pictures.into_iter().zip(tilings) {
                let own = picture::tiles_of(processor, picture, tiling);
                sample.image_rows.extend(own.rows.iter().map(|row| row.map(|row| before + row)));
                sample.tiles.extend(own.tiles);
                before += tiling.tiles() * tiling.tokens;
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

    pub(super) fn expand_pictures(
        &self,
        text: &str,
        tilings: &[Tiling],
    ) -> Result<String, Problem> {
        let Some(processor) = &self.processor else { return Ok(text.to_owned()) };
        let (marker, token) = (processor.prompt.marker(), &processor.prompt.token);
        let pieces: Vec<_> = text.split(marker).collect();
        if pieces.len() != tilings.len() + 1 || pieces.iter().any(|piece| piece.contains(token)) {
            let message = format!("the template does not write `{marker}` once for each picture");
            return Err(fault(message, "choose another with `--set template=v1`"));
        }
        let mut expanded = pieces[0].to_owned();
        for (tiling, piece) in tilings.iter().zip(&pieces[1..]) {
            expanded.extend([&picture::prompt_for(processor, tiling), *piece]);
        }
        Ok(expanded)
    }

    /// How to make these pictures take fewer tokens, if there is a way.
    pub(super) fn fewer_tokens(&self, tilings: &[Tiling]) -> Option<&'static str> {
        match &self.processor.as_ref().filter(|_| !tilings.is_empty())?.steps[..] {
            [ImageStep::OverlappingTiles(_)] => Some("use fewer tiles with a lower `max_crops`"),
            [.., ImageStep::Tile(_)] => {
                Some("use fewer tiles: `tiling=false` or a lower `max_pixels`")
            }
            [.., ImageStep::Resize(_) | ImageStep::Crop { .. }] => None,
            _ => Some("shrink the pictures with `--set max_pixels=N`"),
        }
    }
}
