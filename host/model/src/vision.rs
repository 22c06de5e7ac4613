//! The image encoder with its connector: from tiles of pixels to rows for the decoder.

use candle_core::Result;
use recipec_data::Sample;
use recipec_ops::{Layer, Parameter, Reach, Tape, Var};
use recipec_plan::schema::{self, Connector};

use crate::block::Block;
use crate::rows::Rows;
use crate::{Host, Learning, Weights};

pub(crate) struct Vision {
    spec: schema::Vision,
    connector: Connector,
    patches: Layer,
    class_token: Option<Parameter>,
    positions: Parameter,
    input_norm: Option<Layer>,
    blocks: Vec<Block>,
    final_norm: Layer,
    connector_input: Layer,
    connector_output: Option<Layer>,
}

impl Vision {
    pub fn new(spec: &schema::Vision, connector: &Connector, weights: &Weights) -> Result<Self> {
        let mut patches = weights.layer("vision.patches")?;
        patches.weight = patches.weight.as_matrix(spec.blocks.width)?;
        Ok(Self {
            spec: spec.clone(),
            connector: connector.clone(),
            patches,
            class_token: weights
                .find("vision.class_token")
                .map(|token| token.as_matrix(1))
                .transpose()?,
            positions: weights.layer("vision.positions")?.weight,
            input_norm: weights.optional_layer("vision.input_norm"),
            blocks: Block::stack("vision", &spec.blocks, Reach::Everything, weights)?,
            final_norm: weights.layer("vision.final_norm")?,
            connector_input: weights.layer("connector.input")?,
            connector_output: weights.optional_layer("connector.output"),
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

    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        batch: &[Sample],
        rows: &'a Rows,
        host: &'a dyn Host,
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
        x = Block::forward_all(&self.blocks, tape, x, rows, host, &mut [])?;
        if self.spec.features.final_norm {
            x = tape.norm(&x, &self.final_norm, norm)?;
        }

        let (within, stride) = (self.kept_rows(), self.spec.positions() as u32);
        let kept = (0..tiles).flat_map(|tile| within.iter().map(move |row| tile * stride + row));
        x = tape.select_rows(&x, kept.collect())?;
        x = tape.merge_rows(&x, self.connector.merge.pow(2))?;
        x = tape.linear(&x, &self.connector_input)?;
        let Some((activation, output)) =
            self.connector.activation.zip(self.connector_output.as_ref())
        else {
            return Ok(x);
        };
        x = tape.activation(&x, None, activation)?;
        tape.linear(&x, output)
    }

    /// A row for each patch, ordered by channel, then row, then column, as a convolution's kernel.
    fn cut_patches(&self, batch: &[Sample]) -> Vec<f32> {
        let (size, patch, side) =
            (self.spec.image_size, self.spec.patch_size, self.spec.patches_per_side());
        let mut numbers = Vec::new();
        for tile in batch.iter().flat_map(|sample| &sample.tiles) {
            for index in 0..side * side {
                let corner = index / side * patch * size + index % side * patch;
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
    fn kept_rows(&self) -> Vec<u32> {
        let first = usize::from(self.spec.features.drop_first);
        let (side, merge) = (self.spec.patches_per_side(), self.connector.merge);
        let mut rows: Vec<_> = (0..self.spec.positions() - first).collect();
        rows.sort_by_key(|row| (row / side / merge, row % side / merge));
        rows.into_iter().map(|row| (first + row) as u32).collect()
    }
}
