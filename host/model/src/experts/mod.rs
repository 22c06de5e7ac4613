//! Routed experts. The host chooses for each token, and each expert computes only its own rows.

mod balance;
mod routing;

use std::sync::Arc;

use candle_core::{Error, Result};
use recipec_graph::{ActivationSettings, Node, ValueId};
use recipec_ops::{Dropout, Layer, Parameter, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::{self, MlpKind};

pub use self::balance::Balance;
pub(crate) use self::balance::RouterCounts;
use self::routing::Routing;
use crate::sequences::Sequences;
use crate::weights::Weights;

pub(crate) struct Experts {
    spec: schema::Experts,
    activation: ActivationSettings,
    dropout: f64,
    /// Unless the graph computes the logits.
    router: Option<Layer>,
    /// Empty without one.
    choice_bias: Vec<f32>,
    /// As one row.
    scales: Option<Parameter>,
    experts: Vec<Expert>,
}

struct Expert {
    gate: Option<Layer>,
    up: Layer,
    down: Layer,
}

impl Experts {
    pub fn new(node: &Node, mlp: &schema::Mlp, weights: &Weights) -> Result<Self> {
        let spec = mlp.experts.ok_or_else(|| Error::msg("there are no experts"))?;
        let name = &node.name;
        let expert = |number| {
            let layer = |part| weights.layer(&format!("{name}.experts.{number}.{part}"));
            let gate = (mlp.kind == MlpKind::Gated).then(|| layer("gate")).transpose()?;
            Ok(Expert { gate, up: layer("up")?, down: layer("down")? })
        };
        Ok(Self {
            spec,
            activation: mlp.into(),
            dropout: mlp.dropout,
            router: (node.inputs.len() == 1)
                .then(|| weights.layer(&format!("{name}.router")))
                .transpose()?,
            choice_bias: spec
                .choice_bias
                .then(|| weights.buffer(&format!("{name}.choice_bias")))
                .transpose()?
                .unwrap_or_default(),
            scales: spec
                .learned_scales
                .then(|| weights.parameter(&format!("{name}.scales"))?.as_matrix(1))
                .transpose()?,
            experts: (0..spec.count).map(expert).collect::<Result<_>>()?,
        })
    }

    /// When training, it enters its choices in `counts`, as that node's.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        logits: Option<&Var>,
        tokens: &Sequences,
        site: Key,
        counts: Option<(ValueId, Arc<RouterCounts>)>,
    ) -> Result<Var> {
        let spec = self.spec;
        let mut logits = match (logits, &self.router) {
            (None, Some(router)) => tape.linear(x, router)?,
            (given, _) => given.ok_or_else(|| Error::msg("there is no router"))?.clone(),
        };
        if let Some(scales) = &self.scales {
            let scales = tape.embedding(scales, vec![0; tokens.rows()], None)?;
            logits = tape.join_columns(&[&logits, &scales], 1)?;
        }
        let routing = Routing::new(&tape.output(&logits)?, spec, &self.choice_bias);
        if let Some((node, counts)) = &counts {
            counts.enter(*node, &routing.choices, &routing.probabilities);
        }

        let order: Vec<_> = routing.choices.iter().map(|(_, row)| *row).collect();
        let start = |expert| routing.choices.partition_point(|choice| choice.0 < expert);
        let lengths: Vec<_> =
            (0..spec.count).map(|expert| start(expert + 1) - start(expert)).collect();
        let sorted = tape.select_rows(x, order.clone())?;
        let outputs = tape.for_each_run(&sorted, &lengths, |tape, expert, x| {
            let own = &order[start(expert)..start(expert + 1)];
            let keys = (self.dropout > 0.0).then(|| tokens.keys_of(own)).flatten();
            let dropout =
                keys.and_then(|keys| Dropout::new(self.dropout, &keys, site.with(expert as u64)));
            self.experts[expert].forward(tape, x, self.activation, dropout, &|| tokens.keys_of(own))
        })?;

        let weights = routing.weights();
        let weighed = tape.weigh_rows(&outputs, weights, &logits, move |dweights| {
            routing.logits_gradient(dweights, counts.as_ref().map(|(_, counts)| &**counts))
        })?;
        tape.sum_rows(&weighed, order, tokens.rows())
    }
}

impl Expert {
    fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        activation: ActivationSettings,
        dropout: Option<Dropout>,
        keys: &dyn Fn() -> Option<Arc<[Key]>>,
    ) -> Result<Var> {
        let up = tape.linear_with_dropout(x, &self.up, keys)?;
        let inner = match &self.gate {
            Some(gate) => {
                let gate = tape.linear_with_dropout(x, gate, keys)?;
                tape.activation(&gate, Some(&up), activation)?
            }
            None => tape.activation(&up, None, activation)?,
        };
        let inner = tape.dropout(inner, dropout)?;
        tape.linear_with_dropout(&inner, &self.down, keys)
    }
}
