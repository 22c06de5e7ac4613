//! A plain or gated MLP.

use candle_core::Result;
use recipec_ops::{Dropout, Layer, Tape, Var};
use recipec_plan::schema::Activation;

use crate::Weights;

pub(crate) struct Mlp {
    activation: Activation,
    gate: Option<Layer>,
    up: Layer,
    down: Layer,
}

impl Mlp {
    /// `inner` and `outer` name the projections up and down.
    pub fn new(
        name: &str,
        [inner, outer]: [&str; 2],
        activation: Activation,
        weights: &Weights,
    ) -> Result<Self> {
        Ok(Self {
            activation,
            gate: weights.optional_layer(&format!("{name}.gate")),
            up: weights.layer(&format!("{name}.{inner}"))?,
            down: weights.layer(&format!("{name}.{outer}"))?,
        })
    }

    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        dropout: Option<Dropout>,
    ) -> Result<Var> {
        let up = tape.linear(x, &self.up)?;
        let inner = match &self.gate {
            Some(gate) => {
                let gate = tape.linear(x, gate)?;
                tape.activation(&gate, Some(&up), self.activation)?
            }
            None => tape.activation(&up, None, self.activation)?,
        };
        let inner = tape.dropout(inner, dropout)?;
        tape.linear(&inner, &self.down)
    }
}
