//! One pre-norm transformer block.

use candle_core::Result;
use recipec_ops::{AttentionShape, Layer, Reach, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::{Attention, Blocks};

use crate::cache::GrowingRows;
use crate::rows::Rows;
use crate::{Host, Visit, Weights};

pub(crate) struct Block {
    number: usize,
    spec: Blocks,
    reach: Reach,
    /// Tells this block's dropout masks from the others'.
    site: Key,
    attention_norm: Layer,
    query: Layer,
    key: Layer,
    value: Layer,
    output: Layer,
    mlp_norm: Layer,
    gate: Option<Layer>,
    up: Layer,
    down: Layer,
}

impl Block {
    /// The blocks of the part called `part` that the forward pass goes through.
    pub fn stack(part: &str, spec: &Blocks, reach: Reach, weights: &Weights) -> Result<Vec<Self>> {
        let block = |index| {
            let name = format!("{part}.blocks.{index}");
            Some(Self::new(&name, weights.block_of(&name)?, spec, reach, weights))
        };
        (0..spec.layers).filter_map(block).collect()
    }

    fn new(
        name: &str,
        number: usize,
        spec: &Blocks,
        reach: Reach,
        weights: &Weights,
    ) -> Result<Self> {
        let layer = |part: &str| weights.layer(&format!("{name}.{part}"));
        Ok(Self {
            number,
            spec: spec.clone(),
            reach,
            site: Key::new(0).named(name),
            attention_norm: layer("attention_norm")?,
            query: layer("attention.query")?,
            key: layer("attention.key")?,
            value: layer("attention.value")?,
            output: layer("attention.output")?,
            mlp_norm: layer("mlp_norm")?,
            gate: weights.optional_layer(&format!("{name}.mlp.gate")),
            up: layer("mlp.up")?,
            down: layer("mlp.down")?,
        })
    }

    fn is_trained(&self) -> bool {
        let Self { attention_norm, query, key, value, output, mlp_norm, gate, up, down, .. } = self;
        [attention_norm, query, key, value, output, mlp_norm, up, down]
            .into_iter()
            .chain(gate)
            .any(Layer::is_trained)
    }

    /// `caches` is empty, or has one for each block.
    pub fn forward_all<'a>(
        blocks: &'a [Self],
        tape: &mut Tape<'a>,
        mut x: Var,
        rows: &'a Rows,
        host: &'a dyn Host,
        caches: &mut [[GrowingRows; 2]],
    ) -> Result<Var> {
        let mut caches = caches.iter_mut();
        for block in blocks {
            host.prepare(Visit::Forward(block.number))?;
            x = match rows.recompute && (x.needs_gradient() || block.is_trained()) {
                true => tape.recomputed(&x, move |tape, x| block.forward(tape, x, rows, None))?,
                false => block.forward(tape, &x, rows, caches.next())?,
            };
            if x.needs_gradient() {
                tape.mark(|| host.prepare(Visit::Backward(block.number)));
            }
        }
        Ok(x)
    }

    fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        rows: &Rows,
        cache: Option<&mut [GrowingRows; 2]>,
    ) -> Result<Var> {
        let dropout = |site| rows.dropout(self.spec.residual_dropout, self.site.named(site));

        let normed = tape.norm(x, &self.attention_norm, self.spec.norm)?;
        let branch = self.attention(tape, &normed, rows, cache)?;
        let branch = tape.dropout(branch, dropout("attention"))?;

        let [x, normed] = tape.add_norm([x, &branch], &self.mlp_norm, self.spec.norm)?;
        let branch = self.mlp(tape, &normed)?;
        let branch = tape.dropout(branch, dropout("mlp"))?;
        tape.add(&x, &branch)
    }

    fn attention<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        rows: &Rows,
        cache: Option<&mut [GrowingRows; 2]>,
    ) -> Result<Var> {
        let q = tape.linear(x, &self.query)?;
        let q = tape.rotate(q, rows.rotation.as_ref())?;
        let k = tape.linear(x, &self.key)?;
        let mut k = tape.rotate(k, rows.rotation.as_ref())?;
        let mut v = tape.linear(x, &self.value)?;
        if let Some([keys, values]) = cache {
            k = Var::constant(keys.append(k.value())?);
            v = Var::constant(values.append(v.value())?);
        }
        let Attention { heads, kv_heads, head_dim, dropout, .. } = self.spec.attention;
        let dropout = rows.dropout(dropout, self.site.named("weights"));
        let shape = AttentionShape {
            heads,
            kv_heads,
            head_dim,
            reach: self.reach,
            sequences: rows.sequences.clone(),
            dropout,
        };
        let mixed = tape.attention([q, k, v], shape)?;
        tape.linear(&mixed, &self.output)
    }

    fn mlp<'a>(&'a self, tape: &mut Tape<'a>, x: &Var) -> Result<Var> {
        let activation = self.spec.mlp.activation;
        let up = tape.linear(x, &self.up)?;
        let inner = match &self.gate {
            Some(gate) => {
                let gate = tape.linear(x, gate)?;
                tape.activation(&gate, Some(&up), activation)?
            }
            None => tape.activation(&up, None, activation)?,
        };
        tape.linear(&inner, &self.down)
    }
}
