//! How tiles of pixels become rows.

use recipec_schema::schema::{Model, PatchPositions};

use crate::node::Rows;

#[derive(Clone, Copy, Debug)]
pub struct PictureLayout {
    pub image_size: usize,
    pub patch_size: usize,
    pub positions: PatchPositions,
    /// Whether a patch's numbers run pixel by pixel, instead of channel by channel.
    pub channels_last: bool,
    /// How often each channel of a patch is repeated.
    pub frames: usize,
    pub class_token: bool,
    pub drop_first: bool,
    /// The side of the squares that the connector joins.
    pub merge: usize,
    pub lookup_id: Option<u32>,
}

impl PictureLayout {
    pub fn of(model: &Model) -> Option<Self> {
        let (vision, connector) = model.vision.as_ref().zip(model.connector.as_ref())?;
        Some(Self {
            image_size: vision.image_size,
            patch_size: vision.patch_size,
            positions: vision.patch_positions,
            channels_last: vision.channels_last,
            frames: vision.frames.unwrap_or(1),
            class_token: vision.class_token,
            drop_first: vision.features.drop_first,
            merge: connector.merge,
            lookup_id: connector.lookup_id,
        })
    }

    pub fn takes_any_size(&self) -> bool {
        self.positions != PatchPositions::Learned {}
    }

    /// The pixels along one side of what becomes a token.
    pub fn token_side(&self) -> usize {
        self.patch_size * self.merge
    }

    /// How many of these `rows` so many tiles have, with so many patches in all.
    pub fn count(&self, rows: Rows, tiles: usize, patches: usize) -> usize {
        let in_tiles = patches + tiles * usize::from(self.class_token);
        let features = in_tiles.saturating_sub(tiles * usize::from(self.drop_first));
        match rows {
            Rows::Patches => patches,
            Rows::Tiles => in_tiles,
            Rows::Features => features,
            Rows::PictureTokens => features / self.merge.pow(2),
            Rows::Tokens | Rows::Predicting | Rows::Source | Rows::Few => 0,
        }
    }

    /// The same for one tile of a width and a height.
    pub fn count_in(&self, rows: Rows, (width, height): (u32, u32)) -> usize {
        let [columns, lines] = [width, height].map(|side| side as usize / self.patch_size);
        self.count(rows, 1, columns * lines)
    }
}
