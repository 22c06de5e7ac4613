//! One pre-norm transformer block.

use candle_core::Result;
use recipec_ops::{Layer, Parameter, Reach, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::Blocks;

use crate::attention::{Attention, Pattern};
use crate::cache::BlockCache;
use crate::experts::Experts;
use crate::mlp::Mlp;
use crate::rows::Rows;
use crate::{Host, Visit, Weights};

pub(crate) struct Block {
    number: usize,
    is_trained: bool,
    spec: Blocks,
    reach: Reach,
    /// Tells this block's dropout masks from the others'.
    site: Key,
    /// The bias for each bucket of distances, which all blocks of a part share.
    distances: Option<Parameter>,
    attention_norm: Layer,
    attention: Attention,
    cross_attention: Option<(Layer, Attention)>,
    mlp_norm: Layer,
    mlp: FeedForward,
}

enum FeedForward {
    Dense(Box<Mlp>),
    Routed(Experts),
}

/// What blocks get besides their input.
pub(crate) struct Surroundings<'a, 'b> {
    pub rows: &'a Rows,
    pub host: &'a dyn Host,
    /// The encoder's output, unless the caches have its keys and values.
    pub source: Option<&'b Var>,
    /// Empty, or one for each block.
    pub caches: &'b mut [BlockCache],
}

impl Block {
    /// The blocks of the part called `part` that the forward pass goes through.
    pub fn stack(part: &str, spec: &Blocks, reach: Reach, weights: &Weights) -> Result<Vec<Self>> {
        let distances = weights.find(&format!("{part}.distances.weight"));
        let block = |index| {
            let name = format!("{part}.blocks.{index}");
            Some(Self::new(
                &name,
                weights.block_of(&name)?,
                spec,
                reach,
                distances.clone(),
                weights,
            ))
        };
        (0..spec.layers).filter_map(block).collect()
    }

    fn new(
        name: &str,
        number: usize,
        spec: &Blocks,
        reach: Reach,
        distances: Option<Parameter>,
        weights: &Weights,
    ) -> Result<Self> {
        let attention =
            |kind: &str| Attention::new(&format!("{name}.{kind}"), &spec.attention, weights);
        let cross_norm = weights.optional_layer(&format!("{name}.cross_attention_norm"));
        let mlp = format!("{name}.mlp");
        Ok(Self {
            number,
            is_trained: distances.iter().any(|table| table.grad.is_some())
                || weights.iter().any(|(spec, parameter)| {
                    spec.block == Some(number) && parameter.grad.is_some()
                }),
            spec: spec.clone(),
            reach,
            site: Key::new(0).named(name),
            distances,
            attention_norm: weights.layer(&format!("{name}.attention_norm"))?,
            attention: attention("attention")?,
            cross_attention: cross_norm
                .map(|norm| attention("cross_attention").map(|layers| (norm, layers)))
                .transpose()?,
            mlp_norm: weights.layer(&format!("{name}.mlp_norm"))?,
            mlp: match spec.mlp.experts {
                Some(experts) => {
                    FeedForward::Routed(Experts::new(&mlp, &spec.mlp, experts, weights)?)
                }
                None => FeedForward::Dense(
                    Mlp::new(&mlp, ["up", "down"], spec.mlp.activation, weights)?.into(),
                ),
            },
        })
    }

    pub fn forward_all<'a>(
        blocks: &'a [Self],
        tape: &mut Tape<'a>,
        mut x: Var,
        around: Surroundings<'a, '_>,
    ) -> Result<Var> {
        let Surroundings { rows, host, source, caches } = around;
        let mut caches = caches.iter_mut();
        for block in blocks {
            host.prepare(Visit::Forward(block.number))?;
            let inputs = Vec::from_iter([x].into_iter().chain(source.cloned()));
            x = match rows.recompute && (block.is_trained || inputs.iter().any(Var::needs_gradient))
            {
                true => tape.recomputed(inputs, move |tape, inputs| {
                    block.forward(tape, inputs, rows, None)
                })?,
                false => block.forward(tape, &inputs, rows, caches.next())?,
            };
            if x.needs_gradient() {
                tape.mark(|| host.prepare(Visit::Backward(block.number)));
            }
        }
        Ok(x)
    }

    /// `inputs` are the rows and, if there is one, the encoder's output.
    fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        inputs: &[Var],
        rows: &Rows,
        mut cache: Option<&mut BlockCache>,
    ) -> Result<Var> {
        let dropout = |site| rows.dropout(self.spec.residual_dropout, self.site.named(site));
        let (mut x, norm) = (inputs[0].clone(), self.spec.norm);

        let mut normed = tape.norm(&x, &self.attention_norm, norm)?;
        let mut branch = self.attend_to_self(tape, &normed, rows, cache.as_deref_mut())?;
        branch = tape.dropout(branch, dropout("attention"))?;

        if let Some((layer, attention)) = &self.cross_attention {
            [x, normed] = tape.add_norm([&x, &branch], layer, norm)?;
            branch =
                self.attend_to_source(attention, tape, (&normed, inputs.get(1)), rows, cache)?;
            branch = tape.dropout(branch, dropout("cross_attention"))?;
        }

        [x, normed] = tape.add_norm([&x, &branch], &self.mlp_norm, norm)?;
        let inner_site = self.site.named("inner");
        branch = match &self.mlp {
            FeedForward::Dense(mlp) => {
                mlp.forward(tape, &normed, rows.dropout(self.spec.mlp.dropout, inner_site))?
            }
            FeedForward::Routed(experts) => {
                experts.forward(tape, &normed, rows, (self.number, inner_site))?
            }
        };
        branch = tape.dropout(branch, dropout("mlp"))?;
        tape.add(&x, &branch)
    }

    fn attend_to_self<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        rows: &Rows,
        cache: Option<&mut BlockCache>,
    ) -> Result<Var> {
        let q = tape.linear(x, &self.attention.query)?;
        let q = tape.rotate(q, rows.rotation.as_ref())?;
        let k = tape.linear(x, &self.attention.key)?;
        let mut k = tape.rotate(k, rows.rotation.as_ref())?;
        let mut v = tape.linear(x, &self.attention.value)?;
        if let Some(BlockCache { own: [keys, values], .. }) = cache {
            k = Var::constant(keys.append(tape.backend(), k.value())?);
            v = Var::constant(values.append(tape.backend(), v.value())?);
        }
        let bias = self
            .distances
            .as_ref()
            .map(|table| tape.embedding(table, rows.buckets.clone(), None))
            .transpose()?;
        let dropout = rows.dropout(self.spec.attention.dropout, self.site.named("weights"));
        let pattern =
            Pattern { reach: self.reach, sequences: rows.sequences.clone(), bias, dropout };
        self.attention.mix(tape, [q, k, v], pattern)
    }

    fn attend_to_source<'a>(
        &self,
        attention: &'a Attention,
        tape: &mut Tape<'a>,
        (x, source): (&Var, Option<&Var>),
        rows: &Rows,
        cache: Option<&mut BlockCache>,
    ) -> Result<Var> {
        let q = tape.linear(x, &attention.query)?;
        let mut uncached = None;
        let known = cache.map_or(&mut uncached, |cache| &mut cache.source);
        if let Some(source) = source {
            *known = Some([
                tape.linear(source, &attention.key)?,
                tape.linear(source, &attention.value)?,
            ]);
        }
        let Some([k, v]) = known.clone() else {
            candle_core::bail!("there is no source to attend to")
        };
        let dropout = rows.dropout(self.spec.attention.dropout, self.site.named("cross_weights"));
        let pattern = Pattern {
            reach: Reach::Everything,
            sequences: rows.with_sources.clone(),
            bias: None,
            dropout,
        };
        attention.mix(tape, [q, k, v], pattern)
    }
}
