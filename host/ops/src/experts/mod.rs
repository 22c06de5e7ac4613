//! Routed experts, each of which computes only its own rows.

mod balance;
mod routing;

use std::sync::Arc;

use candle_core::{Error, Result};
use recipec_graph::{ActivationSettings, LARGEST_GROUPED, ValueId};
use recipec_plan::random::Key;
use recipec_plan::schema;

pub use self::balance::{Balance, RouterCounts};
use self::routing::Routing;
use crate::tape::{GroupedLayer, Slots};
use crate::{Dropout, GroupedKernels, Layer, Op, Parameter, Tape, Var};

/// The kernel keeps them as the bits of a word.
const MOST_GROUPS: usize = 32;

pub struct Router {
    pub spec: schema::Experts,
    /// Unless the graph computes the logits.
    pub layer: Option<Layer>,
    /// Empty without one.
    pub choice_bias: Vec<f32>,
    /// As one row.
    pub scales: Option<Parameter>,
}

pub struct Expert<L = Layer> {
    pub gate: Option<L>,
    pub up: L,
    pub down: L,
}

pub struct Experts {
    router: Router,
    activation: ActivationSettings,
    dropout: f64,
    each: Vec<Expert>,
    grouped: Option<Expert<GroupedLayer>>,
}

/// What a training pass gives a block.
pub struct RouterPass<'k> {
    /// The rows' keys, and the site of their dropout.
    pub keys: Option<&'k [Key]>,
    pub site: Key,
    /// Where it enters its choices, as that node's.
    pub counts: Option<(ValueId, Arc<RouterCounts>)>,
}

impl Experts {
    pub fn new(
        router: Router,
        each: Vec<Expert>,
        activation: ActivationSettings,
        dropout: f64,
    ) -> Self {
        let grouped = || {
            let of = |part: fn(&Expert) -> Option<&Layer>| {
                GroupedLayer::of(&Vec::from_iter(each.iter().filter_map(part)))
            };
            let gate = if each[0].gate.is_some() { Some(of(|it| it.gate.as_ref())?) } else { None };
            Some(Expert { gate, up: of(|it| Some(&it.up))?, down: of(|it| Some(&it.down))? })
        };
        let up = &each[0].up;
        let suits = up.nf4.map_or(up.weight.value.elem_count(), |it| it.numbers())
            <= LARGEST_GROUPED
            && router.spec.groups.is_none_or(|groups| groups.count <= MOST_GROUPS);
        let grouped = suits.then(grouped).flatten();
        Self { router, activation, dropout, each, grouped }
    }

    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        logits: Option<&Var>,
        pass: RouterPass,
    ) -> Result<Var> {
        let mut logits = match (logits, &self.router.layer) {
            (None, Some(router)) => tape.linear(x, router)?,
            (given, _) => given.ok_or_else(|| Error::msg("there is no router"))?.clone(),
        };
        if let Some(scales) = &self.router.scales {
            let scales = tape.embedding(scales, vec![0; x.value().dim(0)?], None)?;
            logits = tape.join_columns(&[&logits, &scales], 1)?;
        }
        match self.grouped.as_ref().zip(tape.backend().kernels(Op::Experts).grouped()) {
            Some(grouped) => self.on_device(tape, [x, &logits], grouped, pass),
            None => self.one_by_one(tape, [x, &logits], pass),
        }
    }

    fn on_device<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        [x, logits]: [&Var; 2],
        (experts, kernels): (&'a Expert<GroupedLayer>, &'a dyn GroupedKernels),
        RouterPass { keys, site, counts }: RouterPass,
    ) -> Result<Var> {
        let routed =
            Arc::new(kernels.route(logits.value(), self.router.spec, &self.router.choice_bias)?);
        if let Some((node, counts)) = &counts {
            counts.enter_tally(*node, kernels.tally(&routed, &counts.starts())?);
        }
        let slots = Slots { kernels, routed: routed.clone(), keys: keys.map(Arc::from) };
        let sorted = tape.dispatch(x, &slots)?;
        let project = |tape: &mut Tape<'a>, x: &Var, layer| tape.grouped_linear(x, layer, &slots);
        let sites = (0..self.each.len()).map(|expert| site.with(expert as u64)).collect();
        let drop_out =
            |tape: &mut Tape<'a>, x| tape.grouped_dropout(x, (self.dropout, sites), &slots);
        let outputs = experts.forward(tape, &sorted, self.activation, project, drop_out)?;
        let backend = tape.backend();
        tape.combine(&outputs, &slots, logits, move |dweights| {
            let balance = counts.as_ref().map(|(_, counts)| counts.device_slopes(backend));
            kernels.route_backward(&routed, dweights, balance.transpose()?)
        })
    }

    /// The host chooses, and so waits for the device.
    fn one_by_one<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        [x, logits]: [&Var; 2],
        pass: RouterPass,
    ) -> Result<Var> {
        let (RouterPass { keys, site, counts }, spec) = (pass, self.router.spec);
        let routing = Routing::new(&tape.output(logits)?, spec, &self.router.choice_bias);
        if let Some((node, counts)) = &counts {
            counts.enter(*node, &routing.choices, &routing.probabilities);
        }

        let order: Vec<_> = routing.choices.iter().map(|(_, row)| *row).collect();
        let start = |expert| routing.choices.partition_point(|choice| choice.0 < expert);
        let lengths: Vec<_> =
            (0..spec.count).map(|expert| start(expert + 1) - start(expert)).collect();
        let sorted = tape.select_rows(x, order.clone())?;
        let outputs = tape.for_each_run(&sorted, &lengths, |tape, expert, x| {
            let rows = &order[start(expert)..start(expert + 1)];
            let own_keys = || keys.map(|keys| rows.iter().map(|&row| keys[row as usize]).collect());
            let dropout = (self.dropout > 0.0).then(own_keys).flatten();
            let dropout = dropout
                .and_then(|keys| Dropout::new(self.dropout, &keys, site.with(expert as u64)));
            let project =
                |tape: &mut Tape<'a>, x: &Var, layer| tape.linear_with_dropout(x, layer, own_keys);
            let drop_out = |tape: &mut Tape<'a>, x| tape.dropout(x, dropout);
            self.each[expert].forward(tape, x, self.activation, project, drop_out)
        })?;

        let (weights, backend) = (routing.weights(), tape.backend());
        let weighed = tape.weigh_rows(&outputs, weights, logits, move |dweights| {
            let balance = counts.map(|(_, counts)| counts.probabilities_gradient(backend));
            Ok(routing.logits_gradient(dweights, balance.transpose()?))
        })?;
        tape.sum_rows(&weighed, order, x.value().dim(0)?)
    }
}

impl<L> Expert<L> {
    fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        activation: ActivationSettings,
        project: impl Fn(&mut Tape<'a>, &Var, &'a L) -> Result<Var>,
        drop_out: impl FnOnce(&mut Tape<'a>, Var) -> Result<Var>,
    ) -> Result<Var> {
        let up = project(tape, x, &self.up)?;
        let inner = match &self.gate {
            Some(gate) => {
                let gate = project(tape, x, gate)?;
                tape.activation(&gate, Some(&up), activation)?
            }
            None => tape.activation(&up, None, activation)?,
        };
        let inner = drop_out(tape, inner)?;
        project(tape, &inner, &self.down)
    }
}
