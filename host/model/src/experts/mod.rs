//! Routed experts. The host chooses for each token, and each expert computes only its own rows.

mod balance;
mod routing;

use candle_core::Result;
use recipec_ops::{Layer, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema;

pub use self::balance::Balance;
pub(crate) use self::balance::Tally;
use self::routing::Routing;
use crate::Weights;
use crate::mlp::Mlp;
use crate::rows::Rows;

pub(crate) struct Experts {
    spec: schema::Experts,
    dropout: f64,
    router: Layer,
    experts: Vec<Mlp>,
}

impl Experts {
    pub fn new(
        name: &str,
        mlp: &schema::Mlp,
        spec: schema::Experts,
        weights: &Weights,
    ) -> Result<Self> {
        let expert = |number| {
            Mlp::new(&format!("{name}.experts.{number}"), ["up", "down"], mlp.activation, weights)
        };
        let experts = (0..spec.count).map(expert).collect::<Result<_>>()?;
        Ok(Self {
            spec,
            dropout: mlp.dropout,
            router: weights.layer(&format!("{name}.router"))?,
            experts,
        })
    }

    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        rows: &Rows,
        (block, site): (usize, Key),
    ) -> Result<Var> {
        let (spec, logits) = (self.spec, tape.linear(x, &self.router)?);
        let routing = Routing::new(tape.output(&logits)?, spec);
        let tally = rows.tally.clone();
        tally.iter().for_each(|tally| tally.enter(block, &routing));

        let order: Vec<_> = routing.choices.iter().map(|(_, row)| *row).collect();
        let start = |expert| routing.choices.partition_point(|choice| choice.0 < expert);
        let lengths: Vec<_> =
            (0..spec.count).map(|expert| start(expert + 1) - start(expert)).collect();
        let sorted = tape.select_rows(x, order.clone())?;
        let outputs = tape.for_each_run(&sorted, &lengths, |tape, expert, x| {
            let own = &order[start(expert)..start(expert + 1)];
            self.experts[expert].forward(
                tape,
                x,
                rows.dropout_of(own, self.dropout, site.with(expert as u64)),
            )
        })?;
        let weights = routing.weights(spec.count);
        let weighed = tape.weigh_rows(&outputs, weights, &logits, move |dweights| {
            routing.logits_gradient(dweights, spec, tally)
        })?;
        tape.sum_rows(&weighed, order, rows.positions.len())
    }
}
