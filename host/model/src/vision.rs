//! The image encoder with its connector: from tiles of pixels to rows for the decoder.

use candle_core::Result;
use recipec_data::Sample;
use recipec_ops::{Layer, Parameter, Reach, Tape, Var};
use recipec_plan::schema;

use crate::block::{Block, Surroundings};
use crate::connector::Connector;
use crate::rows::Rows;
use crate::{Host, Learning, Weights};

pub(crate) struct Vision {
    spec: schema::Vision,
    joining: schema::Connector,
    patches: Layer,
    class_token: Option<Parameter>,
    positions: Parameter,
    input_norm: Option<Layer>,
    blocks: Vec<Block>,
    final_norm: Option<Layer>,
    connector: Connector,
}

impl Vision {
    pub fn new(
        spec: &schema::Vision,
        connector: &schema::Connector,
        weights: &Weights,
    ) -> Result<Self> {
        let mut patches = weights.layer("vision.patches")?;
        patches.weight = patches.weight.as_matrix(spec.blocks.width)?;
        Ok(Self {
            spec: spec.clone(),
            joining: connector.clone(),
            patches,
            class_token: weights
                .find("vision.class_token")
                .map(|token| token.as_matrix(1))
                .transpose()?,
            positions: weights.layer("vision.positions")?.weight,
            input_norm: weights.optional_layer("vision.input_norm"),
            blocks: Block::stack("vision", &spec.blocks, Reach::Everything, weights)?,
            final_norm: weights
                .optional_layer("vision.final_norm")
                .filter(|_| spec.features.final_norm),
            connector: Connector::new(connector, weights)?,
        })
    }

    /// Each tile is a sequence of its own.
    pub fn rows(&self, batch: &[Sample], learning: Option<Learning>) -> Rows {
        let lengths =
            vec![self.spec.positions(); batch.iter().map(|sample| sample.tiles.len()).sum()];
        let keys = learning.iter().flat_map(|learning| learning.keys).zip(batch);
        let keys = keys.flat_map(|(key, sample)| {
            (0..sample.tiles.len()).map(|tile| key.named("tile").with(tile as u64))
        });
        let keys: Vec<_> = keys.collect();
        Rows::of_sequences(&lengths, learning.map(|learning| Learning { keys: &keys, ..learning }))
    }

    /// The embeddings of a batch's `text`, with the pictures' rows at their tokens.
    pub fn insert_pictures<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        text: &Var,
        batch: &[Sample],
        rows: &'a Rows,
        host: &'a dyn Host,
    ) -> Result<Var> {
        let (within, stride, window) =
            (self.kept_rows(), self.spec.positions(), self.joining.merge.pow(2));
        let (mut kept, mut filled, mut places) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first_tile, mut first_token) = (0, 0);
        for sample in batch {
            for (number, position) in sample.image_positions.iter().enumerate() {
                let start =
                    sample.image_rows.get(number).map_or(number, |&row| row as usize) * window;
                let (tile, own) = (start / within.len(), &within[start % within.len()..][..window]);
                kept.extend(own.iter().map(|row| ((first_tile + tile) * stride + row) as u32));
                let patches =
                    own.iter().map(|row| row.saturating_sub(self.spec.class_token.into()));
                filled.extend(
                    patches
                        .map(|patch| sample.filled.get(tile).map_or(1.0, |shares| shares[patch])),
                );
                places.push((first_token + position) as u32);
            }
            (first_tile, first_token) =
                (first_tile + sample.tiles.len(), first_token + sample.tokens.len());
        }
        let features = self.features(tape, batch, rows, host, kept)?;
        let pictures = self.connector.forward(tape, features, |row| filled[row])?;
        if self.joining.adds {
            let spread = tape.sum_rows(&pictures, places, first_token)?;
            return tape.add(text, &spread);
        }
        let mut sources = Vec::from_iter(0..first_token as u32);
        (first_token as u32..).zip(places).for_each(|(row, place)| sources[place as usize] = row);
        let both = tape.join_rows(text, &pictures)?;
        tape.select_rows(&both, sources)
    }

    /// The encoder's rows that are `kept`.
    fn features<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        batch: &[Sample],
        rows: &'a Rows,
        host: &'a dyn Host,
        kept: Vec<u32>,
    ) -> Result<Var> {
        let (tiles, norm) = (rows.sequences.len() as u32, self.spec.blocks.norm);
        let pixels = tape.input(self.cut_patches(batch), 3 * self.spec.patch_size.pow(2))?;
        let mut x = tape.linear(&pixels, &self.patches)?;
        if let Some(token) = &self.class_token {
            let token = tape.embedding(token, vec![0], None)?;
            let both = tape.join_rows(&token, &x)?;
            let patches = self.spec.positions() as u32 - 1;
            let order = (0..tiles)
                .flat_map(|tile| [0].into_iter().chain(tile * patches + 1..=(tile + 1) * patches));
            x = tape.select_rows(&both, order.collect())?;
        }
        let positions = tape.embedding(&self.positions, rows.positions.clone(), None)?;
        x = tape.add(&x, &positions)?;
        if let Some(layer) = &self.input_norm {
            x = tape.norm(&x, layer, norm)?;
        }
        let earlier = &self.spec.features.earlier_outputs;
        let mut outputs = vec![None; earlier.len()];
        for done in 0..=self.blocks.len() {
            for (output, _) in outputs
                .iter_mut()
                .zip(earlier)
                .filter(|(_, skipped)| **skipped + done == self.spec.blocks.layers)
            {
                *output = Some(x.clone());
            }
            let around = Surroundings { rows, host, source: None, caches: &mut [] };
            x = Block::forward_all(
                self.blocks.get(done..=done).unwrap_or_default(),
                tape,
                x,
                around,
            )?;
        }
        if let Some(layer) = &self.final_norm {
            x = tape.norm(&x, layer, norm)?;
        }
        for output in outputs.into_iter().flatten() {
            x = tape.join_rows(&x, &output)?;
        }
        let (all, count) = (rows.positions.len() as u32, earlier.len() + 1);
        let beside = kept
            .into_iter()
            .flat_map(|row| (0..count as u32).map(move |output| output * all + row));
        x = tape.select_rows(&x, beside.collect())?;
        tape.merge_rows(&x, count)
    }

    /// A row for each patch, in the order of the patch embedding's weight.
    fn cut_patches(&self, batch: &[Sample]) -> Vec<f32> {
        let (size, patch, side) =
            (self.spec.image_size, self.spec.patch_size, self.spec.patches_per_side());
        let mut numbers = Vec::new();
        for tile in batch.iter().flat_map(|sample| &sample.tiles) {
            for index in 0..side * side {
                let corner = index / side * patch * size + index % side * patch;
                if self.spec.channels_last {
                    let pixels = (0..patch * patch)
                        .map(|pixel| corner + pixel / patch * size + pixel % patch);
                    numbers.extend(pixels.flat_map(|pixel| {
                        [0, 1, 2].map(|channel| tile[channel * size * size + pixel])
                    }));
                    continue;
                }
                for line in 0..3 * patch {
                    numbers.extend_from_slice(
                        &tile[(line / patch * size + line % patch) * size + corner..][..patch],
                    );
                }
            }
        }
        numbers
    }

    /// The rows of a tile that reach the connector, with those that it merges next to each other.
    fn kept_rows(&self) -> Vec<usize> {
        let first = usize::from(self.spec.features.drop_first);
        let (side, merge) = (self.spec.patches_per_side(), self.joining.merge);
        let mut rows: Vec<_> = (0..self.spec.positions() - first).collect();
        rows.sort_by_key(|row| (row / side / merge, row % side / merge));
        rows.into_iter().map(|row| first + row).collect()
    }
}
