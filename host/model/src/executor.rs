//! Runs the graph's steps on a tape.
//!
//! A value is absent if the batch lacks its rows, as when it has no picture. Whatever is made from
//! it is absent too, except that a sum or a gather then passes on its first input.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Error, Result, Tensor};
use recipec_graph::{AttentionSettings, Graph, Op, Rows, Stage, Step, ValueId};
use recipec_ops::{
    AttentionShape, Dropout, RecurrenceShape, Rotation, RouterCounts, RouterPass, Tape, Var,
};
use recipec_plan::random::Key;

use crate::batch::Batch;
use crate::cache::{KvCache, Track};
use crate::modules::Module;
use crate::visits::{Host, Visit};

pub(crate) type Values = HashMap<ValueId, Var>;

#[derive(Clone, Copy)]
pub(crate) struct Executor<'a> {
    pub graph: &'a Graph,
    /// Of each node.
    pub modules: &'a [Module],
    pub batch: &'a Batch<'a>,
    pub rotations: &'a [Rotation],
    /// With experts, when training.
    pub routers: Option<&'a Arc<RouterCounts>>,
}

fn take(mut values: Values, id: ValueId) -> Result<Var> {
    values.remove(&id).ok_or_else(|| Error::msg("the batch lacks what the model reads"))
}

impl<'a> Executor<'a> {
    /// What the head is given. `values` are what the stages before `first` leave.
    pub fn run(
        self,
        tape: &mut Tape<'a>,
        host: &'a dyn Host,
        (first, values): (usize, Values),
        cache: Option<&mut KvCache>,
    ) -> Result<Var> {
        let values = self.run_stages(tape, host, (&self.graph.stages[first..], values), cache)?;
        take(values, self.graph.output)
    }

    pub fn run_stages(
        self,
        tape: &mut Tape<'a>,
        host: &'a dyn Host,
        (stages, mut values): (&'a [Stage], Values),
        mut cache: Option<&mut KvCache>,
    ) -> Result<Values> {
        for stage in stages.iter().filter(|stage| self.batch.count(stage.rows) > 0) {
            if let Some(block) = stage.block {
                host.prepare(Visit::Forward(block))?;
            }
            match stage.recomputable().filter(|_| self.is_worth_recomputing(stage, &values)) {
                Some(output) => self.run_recomputed(tape, stage, output, &mut values)?,
                None => self.run_stage(tape, stage, &mut values, cache.as_deref_mut())?,
            }
            let mut needs_gradient = false;
            for output in &stage.outputs {
                // Making it again would take this stage's weights, which may be gone by then.
                values.get_mut(output).into_iter().for_each(|value| {
                    value.keep_whole();
                    needs_gradient |= value.needs_gradient();
                });
            }
            if let Some(block) = stage.block.filter(|_| needs_gradient) {
                tape.mark(move || host.prepare(Visit::Backward(block)));
            }
        }
        Ok(values)
    }

    fn is_worth_recomputing(self, stage: &Stage, values: &Values) -> bool {
        let mut inputs = stage.inputs.iter().filter_map(|input| values.get(input));
        self.batch.recompute
            && (stage.nodes().any(|id| self.graph.nodes[id].is_trained)
                || inputs.any(Var::needs_gradient))
    }

    fn run_recomputed(
        self,
        tape: &mut Tape<'a>,
        stage: &'a Stage,
        output: ValueId,
        values: &mut Values,
    ) -> Result<()> {
        let present = stage.inputs.iter().filter_map(|&id| Some((id, values.get(&id)?.clone())));
        let (ids, inputs): (Vec<_>, Vec<_>) = present.unzip();
        let result = tape.recomputed(inputs, move |tape, inputs| {
            let mut values = Values::from_iter(ids.iter().copied().zip(inputs.iter().cloned()));
            self.run_stage(tape, stage, &mut values, None)?;
            take(values, output)
        })?;
        for id in stage.steps.iter().flat_map(|step| &step.frees) {
            values.remove(id);
        }
        values.insert(output, result);
        Ok(())
    }

    fn run_stage(
        self,
        tape: &mut Tape<'a>,
        stage: &Stage,
        values: &mut Values,
        mut cache: Option<&mut KvCache>,
    ) -> Result<()> {
        for step in &stage.steps {
            if !self.run_fused(tape, step, values)? {
                for id in step.nodes() {
                    let value = self.run_node(tape, id, values, cache.as_deref_mut())?;
                    values.extend(value.map(|value| (id, value)));
                }
            }
            for id in &step.frees {
                values.remove(id);
            }
        }
        Ok(())
    }

    /// Returns false if the step's nodes must run one by one.
    fn run_fused(self, tape: &mut Tape<'a>, step: &Step, values: &mut Values) -> Result<bool> {
        let Some(&first) = step.fused.first() else { return Ok(false) };
        let nodes = &self.graph.nodes;
        let inputs: Option<Vec<_>> = nodes[first].inputs.iter().map(|id| values.get(id)).collect();
        let layer = |id: ValueId| {
            if let Module::Layer(layer) = &self.modules[id] { Some(layer) } else { None }
        };
        let layers = Vec::from_iter(step.nodes().filter_map(layer));
        let keys = || self.batch.random_keys(nodes[first].rows);
        let results = match (&nodes[step.node].op, inputs.as_deref(), &layers[..]) {
            (Op::Norm { settings, .. }, Some(&[a, b]), [layer]) => {
                tape.add_norm([a, b], layer, *settings)?.into()
            }
            (Op::Activation(function), Some([x]), [layer]) if layer.adapter.is_none() => {
                tape.linear_activated(x, layer, (*function).into())?.into()
            }
            (Op::Linear, Some([x]), _) => tape.linears(x, &layers, &keys)?,
            _ => return Ok(false),
        };
        values.extend(step.nodes().zip(results));
        Ok(true)
    }

    fn run_node(
        self,
        tape: &mut Tape<'a>,
        id: ValueId,
        values: &Values,
        cache: Option<&mut KvCache>,
    ) -> Result<Option<Var>> {
        let (node, batch) = (&self.graph.nodes[id], self.batch);
        let inputs = Vec::from_iter(node.inputs.iter().map_while(|input| values.get(input)));
        match (&node.op, &inputs[..]) {
            (Op::Attention { settings, site }, [_, ..]) => {
                return self.attend(tape, id, (*settings, site), values, cache);
            }
            _ if inputs.len() == node.inputs.len() => {}
            (Op::Add | Op::Gather(_), &[first]) => return Ok(Some(first.clone())),
            _ => return Ok(None),
        }
        let value = match (&node.op, &self.modules[id], &inputs[..]) {
            (Op::Pixels, _, []) => tape.input(batch.pixels(), node.width)?,
            (Op::Lookup { index, padding_id, .. }, Module::Table(table), []) => {
                match batch.index(*index) {
                    rows if rows.is_empty() => return Ok(None),
                    rows => tape.embedding(table, rows, *padding_id)?,
                }
            }
            (Op::Interpolate { .. }, Module::Table(table), []) => {
                tape.mix_rows(table, batch.tiles.corners(table.value.dim(0)?.isqrt()).into())?
            }
            (Op::Gather(index), _, &[x]) => match batch.index(*index) {
                rows if rows.is_empty() => x.clone(),
                rows => tape.select_rows(x, rows)?,
            },
            (Op::Gather(index), _, [a, b]) => {
                let both = tape.join_rows(a, b)?;
                tape.select_rows(&both, batch.index(*index))?
            }
            (Op::ScatterAdd(index), _, [x]) => {
                tape.sum_rows(x, batch.index(*index), batch.count(node.rows))?
            }
            (Op::Reshape, _, [x]) => tape.reshape(x, node.width)?,
            (Op::Linear | Op::Repeat { .. }, Module::Layer(layer), [x]) => {
                tape.linear_with_dropout(x, layer, || batch.random_keys(node.rows))?
            }
            (&Op::Norm { settings, group, .. }, Module::Layer(layer), [x]) => {
                let groups = tape.reshape(x, group)?;
                let normed = tape.norm(&groups, layer, settings)?;
                tape.reshape(&normed, node.width)?
            }
            (Op::Weight, Module::Table(weight), [x]) => tape.scale_columns(x, weight)?,
            (Op::Activation(function), _, [x, factor @ ..]) => {
                tape.activation(x, factor.first().copied(), (*function).into())?
            }
            (Op::Add, _, [a, b]) => tape.add(a, b)?,
            (Op::Scale(factor), _, [x]) | (Op::StoredScale, Module::Number(factor), [x]) => {
                tape.scale(x, *factor)?
            }
            (Op::Clamp, Module::Bounds(bounds), [x]) => tape.clamp(x, *bounds)?,
            (Op::Standardize, Module::Standardize { shift, scale }, [x]) => {
                let shifts = tape.embedding(shift, vec![0; x.value().dim(0)?], None)?;
                let centred = tape.add(x, &shifts)?;
                tape.scale_columns(&centred, scale)?
            }
            (&Op::ScaleByPosition { beta, length }, _, [x]) => {
                let factor =
                    |position: &u32| 1.0 + beta * ((position / length as u32) as f32).ln_1p();
                tape.scale_rows(x, batch.tokens.positions.iter().map(factor).collect())?
            }
            (Op::Convolution { taps }, Module::Layer(layer), [x]) => match cache {
                Some(cache) => self.each_cached(tape, &[x], cache, |tape, own, track| {
                    let new = own[0].value();
                    let all = track.after_recent(tape.backend(), id, new, taps - 1)?;
                    let (rows, new) = (all.dim(0)?, new.dim(0)?);
                    let mixed =
                        tape.convolve(&Var::constant(all), layer, (0..rows as u32).collect())?;
                    mixed.value().narrow(0, rows - new, new)
                })?,
                None => tape.convolve(x, layer, batch.tokens.positions.clone())?,
            },
            (&Op::Recurrence(settings), Module::Recurrence(parameters), inputs) => match cache {
                Some(cache) => self.each_cached(tape, inputs, cache, |tape, own, track| {
                    let sequences = std::iter::once(0..own[0].value().dim(0)?).collect();
                    let shape = RecurrenceShape { settings, sequences };
                    let state = track.state(tape.backend(), id, shape.state_dims())?;
                    Ok(tape.recurrence(own, parameters, shape, Some(&state))?.value().clone())
                })?,
                None => {
                    let sequences =
                        batch.tokens.each.iter().map(|rows| rows.queries.clone()).collect();
                    tape.recurrence(
                        inputs,
                        parameters,
                        RecurrenceShape { settings, sequences },
                        None,
                    )?
                }
            },
            (Op::Dropout { probability, site }, _, &[x]) => {
                tape.dropout(x.clone(), self.dropout(node.rows, *probability, site))?
            }
            (&Op::Slice { heads, start }, _, [x]) => {
                tape.slice_columns(x, heads, start..start + node.width / heads)?
            }
            (Op::Join { heads }, _, parts) => tape.join_columns(parts, *heads)?,
            (Op::Rope(_), Module::Rope(table), [x]) => tape.rotate(x, &self.rotations[*table])?,
            (Op::Experts { site, .. }, Module::Experts(experts), [x, logits @ ..]) => {
                let counts = self.routers.map(|counts| (id, counts.clone()));
                let pass = RouterPass {
                    keys: batch.tokens.keys.as_deref(),
                    site: Key::new(0).named(site),
                    counts,
                };
                experts.forward(tape, x, logits.first().copied(), pass)?
            }
            _ => candle_core::bail!("`{}` was lowered wrongly", node.name),
        };
        Ok(Some(value))
    }

    /// Has `work` turn each sequence's rows of the `inputs`, and joins the results.
    fn each_cached(
        self,
        tape: &mut Tape<'a>,
        inputs: &[&Var],
        cache: &mut KvCache,
        work: impl Fn(&mut Tape<'a>, &[&Var], &mut Track) -> Result<Tensor>,
    ) -> Result<Var> {
        let mut results = Vec::new();
        for (rows, &number) in self.batch.tokens.each.iter().zip(self.batch.continued) {
            let part = |x: &&Var| x.value().narrow(0, rows.queries.start, rows.queries.len());
            let own =
                inputs.iter().map(|x| part(x).map(Var::constant)).collect::<Result<Vec<_>>>()?;
            results.push(work(tape, &Vec::from_iter(&own), &mut cache.tracks[number])?);
        }
        tape.backend().kernels(recipec_ops::Op::Copy).join_rows(&results).map(Var::constant)
    }

    fn dropout(self, rows: Rows, probability: f64, site: &str) -> Option<Dropout> {
        Dropout::new(probability, &self.batch.random_keys(rows)?, Key::new(0).named(site))
    }

    fn attend(
        self,
        tape: &mut Tape<'a>,
        id: ValueId,
        (settings, site): (AttentionSettings, &str),
        values: &Values,
        mut cache: Option<&mut KvCache>,
    ) -> Result<Option<Var>> {
        let node = &self.graph.nodes[id];
        let AttentionSettings {
            heads,
            kv_heads,
            head_dim,
            value_dim,
            scale,
            softcap,
            mask,
            dropout,
            keys,
            ..
        } = settings;
        let input = |place: usize| values.get(node.inputs.get(place)?).cloned();
        let mut with_cached = |place: usize| match cache
            .as_deref_mut()
            .filter(|_| node.rows == Rows::Tokens)
        {
            Some(cache) => {
                let places = self.batch.tokens.places();
                cache.all_rows(tape.backend(), (node.inputs[place], keys), input(place), &places)
            }
            None => Ok(input(place)),
        };
        let (Some(q), Some(mut k), Some(mut v)) = (input(0), with_cached(1)?, with_cached(2)?)
        else {
            return Ok(None);
        };
        if let Some(rows) = self.batch.key_rows.as_ref().filter(|_| keys == Rows::Tokens) {
            (k, v) = (tape.select_rows(&k, rows.clone())?, tape.select_rows(&v, rows.clone())?);
        }
        let shape = AttentionShape {
            heads,
            kv_heads,
            head_dim,
            value_dim,
            scale,
            softcap,
            sinks: None,
            bias: None,
            mask,
            blocks: self.batch.blocks(&settings),
            sequences: self.batch.attending(node.rows, &settings),
            dropout: self.dropout(node.rows, dropout, site),
        };
        let sinks = if let Module::Sinks(sinks) = &self.modules[id] { Some(sinks) } else { None };
        tape.attention([q, k, v], input(3), sinks, shape).map(Some)
    }
}
