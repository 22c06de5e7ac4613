//! A rank's device, joined to those of the other ranks.

use std::sync::Arc;

use candle_core::Tensor;
use recipec_ops::{Backend, Collective, Collectives, Pending, faulty_collective};
use recipec_plan::estimate::Execution;
use recipec_plan::schema::{Precision, Shard};
use recipec_plan::{Code, Problem, Result};

use crate::compute::{compute, diagnose};
use crate::devices::Unit;
use crate::ranks::Team;

/// Clones are the same engine.
#[derive(Clone)]
pub(crate) struct Engine {
    pub backend: Backend,
    pub team: Team,
    /// With nothing left on `auto`.
    pub execution: Execution,
    /// Absent for a single rank.
    collectives: Option<Arc<dyn Collectives>>,
}

fn precision_of(backend: &Backend) -> Precision {
    if backend.dtype() == candle_core::DType::BF16 { Precision::Bf16 } else { Precision::F32 }
}

impl Engine {
    pub fn alone(backend: Backend) -> Self {
        let execution =
            Execution { ranks: 1, shard: Shard::None, precision: precision_of(&backend) };
        Self { backend, team: Team::alone(), execution, collectives: None }
    }

    /// All ranks must call this together.
    pub fn joined(backend: Backend, unit: &Unit, team: Team, execution: Execution) -> Result<Self> {
        if execution.ranks == 1 {
            return Ok(Self::alone(backend));
        }
        let collectives = match unit {
            Unit::Cpu => team.socket_collectives().map(Arc::from),
            Unit::Gpu(_, gpu) => {
                require_own_gpu(&team.exchange(gpu.id.clone())?)?;
                let nccl = nccl(&backend, &team)?;
                let polled = nccl.clone();
                team.watch_device(move || polled.poll().map_err(diagnose));
                Some(nccl)
            }
        };
        let check = |collectives: &dyn Collectives| {
            compute(|| {
                faulty_collective(collectives, team.seat(), backend.device(), backend.dtype())
            })
        };
        if let Some(faulty) = collectives.as_deref().map(check).transpose()?.flatten() {
            let problem = Problem::error(
                Code::KernelMismatch,
                format!("{faulty:?} between the ranks gave wrong numbers"),
            );
            return Err(problem
                .hint("test the links between the GPUs, for example with NCCL_P2P_DISABLE=1")
                .into());
        }
        Ok(Self { backend, team, execution, collectives })
    }

    pub fn start(
        &self,
        collective: Collective,
        buffer: &Tensor,
    ) -> candle_core::Result<Option<Pending>> {
        self.collectives
            .as_ref()
            .map(|collectives| collectives.start(collective, buffer))
            .transpose()
    }

    pub fn wait(&self, pending: Option<Pending>) -> candle_core::Result<()> {
        pending.map_or(Ok(()), |pending| self.team.waiting(|| pending.wait()))
    }
}

fn require_own_gpu(ids: &[String]) -> Result<()> {
    let shared = |(rank, id)| Some((ids[..rank].iter().position(|other| other == id)?, rank));
    let Some((first, second)) = ids.iter().enumerate().find_map(shared) else { return Ok(()) };
    let problem = Problem::error(
        Code::UnsupportedDevice,
        format!("ranks {first} and {second} have the same GPU"),
    );
    Err(problem.at("--devices").hint("start one rank for each GPU, and let it see that GPU").into())
}

#[cfg(feature = "nccl")]
fn nccl(backend: &Backend, team: &Team) -> Result<Arc<dyn Collectives>> {
    use recipec_ops::cuda::nccl::{Nccl, invitation};
    let invitation = team.decided_by_first(|| compute(invitation))?;
    let join = || compute(|| Nccl::join(backend.device(), &invitation, team.seat()));
    Ok(Arc::new(team.waiting(join)?))
}

#[cfg(not(feature = "nccl"))]
fn nccl(_: &Backend, _: &Team) -> Result<Arc<dyn Collectives>> {
    compute(|| candle_core::bail!("several GPUs without NCCL"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_cannot_share_a_gpu() {
        let ids = ["a", "b", "c", "b"].map(str::to_owned);
        assert!(require_own_gpu(&ids[..3]).is_ok());
        assert!(require_own_gpu(&ids).unwrap_err().to_string().contains("ranks 1 and 3"));
    }
}
