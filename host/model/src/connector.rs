//! From the image encoder's rows to rows for the decoder.

use candle_core::Result;
use recipec_ops::{Layer, Parameter, Reach, SequenceRows, Tape, Var};
use recipec_plan::schema;

use crate::Weights;
use crate::attention::{Attention, Pattern};
use crate::mlp::Mlp;

pub(crate) struct Connector {
    /// The rows that become one.
    window: usize,
    padding: Option<Parameter>,
    pooling: Option<Attention>,
    projection: Projection,
}

enum Projection {
    Single(Layer),
    Mlp(Box<Mlp>),
}

impl Connector {
    pub fn new(spec: &schema::Connector, weights: &Weights) -> Result<Self> {
        let pooling = spec
            .pooling
            .as_ref()
            .map(|pooling| Attention::new("connector.pooling", pooling, weights));
        Ok(Self {
            window: spec.merge.pow(2),
            padding: weights.find("connector.padding.weight"),
            pooling: pooling.transpose()?,
            projection: match spec.activation {
                Some(activation) => Projection::Mlp(
                    Mlp::new("connector", ["input", "output"], activation, weights)?.into(),
                ),
                None => Projection::Single(weights.layer("connector.input")?),
            },
        })
    }

    /// The rows of each window follow one another. `filled` says how much of a row's patch is picture.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        mut x: Var,
        filled: impl Fn(usize) -> f32,
    ) -> Result<Var> {
        let rows = x.value().dim(0)?;
        if let Some(table) = &self.padding {
            let padded = (0..rows).filter(|&row| filled(row) < 1.0);
            let (targets, kinds): (Vec<_>, Vec<_>) =
                padded.map(|row| (row as u32, u32::from(filled(row) != 0.0))).unzip();
            if !targets.is_empty() {
                let marks = tape.embedding(table, kinds, None)?;
                let marks = tape.sum_rows(&marks, targets, rows)?;
                x = tape.add(&x, &marks)?;
            }
        }
        x = match &self.pooling {
            Some(attention) => self.pool(attention, tape, &x, rows / self.window)?,
            None => tape.merge_rows(&x, self.window)?,
        };
        match &self.projection {
            Projection::Single(layer) => tape.linear(&x, layer),
            Projection::Mlp(mlp) => mlp.forward(tape, &x, None),
        }
    }

    fn pool<'a>(
        &self,
        attention: &'a Attention,
        tape: &mut Tape<'a>,
        x: &Var,
        windows: usize,
    ) -> Result<Var> {
        let size = self.window;
        let sums = tape.sum_rows(
            x,
            (0..windows * size).map(|row| (row / size) as u32).collect(),
            windows,
        )?;
        let means = tape.scale(&sums, (size as f32).recip())?;
        let qkv = [
            tape.linear(&means, &attention.query)?,
            tape.linear(x, &attention.key)?,
            tape.linear(x, &attention.value)?,
        ];
        let rows = |window| SequenceRows {
            queries: window..window + 1,
            keys: window * size..(window + 1) * size,
        };
        let sequences = (0..windows).map(rows).collect();
        attention.mix(
            tape,
            qkv,
            Pattern { reach: Reach::Everything, sequences, bias: None, dropout: None },
        )
    }
}
