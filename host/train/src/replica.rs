//! A model as one rank holds it. With several ranks, all of them make each pass together.

use candle_core::Tensor;
use recipec_data::Sample;
use recipec_model::{Balance, Head, Network, Training, Weights};
use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Model, Optimizer};

use crate::compute::{compute, diagnose};
use crate::engine::Engine;
use crate::ranks::Team;
use crate::scoring::Scorer;
use crate::state::{Pass, Saved, Source, State};

pub(crate) struct Replica {
    pub state: State,
    pub weights: Weights,
    pub network: Network,
}

/// What was made of the head, and the experts' balance. `None` if no token is supervised.
pub(crate) type Passed<T> = Option<(T, Option<Balance>)>;

impl Replica {
    pub fn new(
        model: &Model,
        optimizer: &Optimizer,
        engine: Engine,
        source: &Source,
    ) -> Result<Self> {
        let state = State::new(engine, model, optimizer, source)?;
        let weights = compute(|| state.weights(model))?;
        let network = compute(|| Network::new(model, &weights))?;
        Ok(Self { state, weights, network })
    }

    /// With an optimizer that has seen nothing.
    pub fn starting(
        model: &Model,
        optimizer: &Optimizer,
        engine: Engine,
        load: impl Fn(&ParameterSpec) -> Result<Tensor>,
    ) -> Result<Self> {
        Self::new(model, optimizer, engine, &|spec, saved| {
            (saved == Saved::Weight).then(|| load(spec)).transpose()
        })
    }

    /// The inner error is that it ran out of memory. The ranks are then still in step.
    pub fn pass<T: Send>(
        &self,
        pass: Pass,
        samples: &[Sample],
        training: Option<Training>,
        finish: impl FnOnce(Head) -> candle_core::Result<T> + Send,
    ) -> Result<Result<Passed<T>>> {
        let state = &self.state;
        let work = || self.network.forward(&state.engine.backend, state, samples, training, finish);
        compute(|| state.pass(pass, work)).map(|result| result.map_err(diagnose))
    }
}

impl Scorer for Replica {
    fn team(&self) -> &Team {
        &self.state.engine.team
    }

    fn token_losses(&self, samples: &[Sample]) -> Result<Result<Vec<f32>>> {
        match self.pass(Pass::Measuring, samples, None, |head| head.losses())? {
            Ok(Some((losses, _))) => compute(|| losses.to_vec1()).map(Ok),
            Ok(None) => Ok(Ok(Vec::new())),
            Err(shortage) => Ok(Err(shortage)),
        }
    }
}
