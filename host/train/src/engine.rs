//! A rank's device, joined to those of the other ranks.

use candle_core::{Error, Tensor};
use recipec_ops::{Backend, Collective, Collectives, Pending, faulty_collective};
use recipec_plan::estimate::{Execution, Job};
use recipec_plan::schema::{Precision, Shard};
use recipec_plan::{Code, Problem, Problems, Result};

use crate::Place;
use crate::devices::Unit;
use crate::ranks::Team;

pub(crate) struct Engine {
    pub backend: Backend,
    pub team: Team,
    /// With nothing left on `auto`.
    pub execution: Execution,
    /// Absent for a single rank.
    collectives: Option<Box<dyn Collectives>>,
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
    pub fn joined(
        backend: Backend,
        unit: &Unit,
        team: Team,
        place: &Place,
        job: Job,
    ) -> Result<Self> {
        if place.ranks == 1 {
            return Ok(Self::alone(backend));
        }
        let memories = team.exchange(unit.memory_bytes(place.local_ranks))?;
        let least =
            memories.into_iter().flatten().min().map_or(f64::INFINITY, |bytes| bytes as f64);
        let collectives = match unit {
            Unit::Cpu => team.socket_collectives(),
            Unit::Gpu(_, gpu) => {
                require_own_gpu(&team.exchange(gpu.id.clone())?)?;
                Some(nccl(&backend, &team)?)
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
        Ok(Self { backend, team, execution: job.settled(least).execution, collectives })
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
fn nccl(backend: &Backend, team: &Team) -> Result<Box<dyn Collectives>> {
    use recipec_ops::cuda::nccl::{Nccl, invitation};
    let invitation = team.decided_by_first(|| compute(invitation))?;
    Ok(Box::new(compute(|| Nccl::join(backend.device(), &invitation, team.seat()))?))
}

#[cfg(not(feature = "nccl"))]
fn nccl(_: &Backend, _: &Team) -> Result<Box<dyn Collectives>> {
    compute(|| candle_core::bail!("several GPUs without NCCL"))
}

/// Runs tensor work on the thread pool. From outside it, each of a step's hundreds of kernels
/// would have to wake the pool and sleep.
pub(crate) fn compute<T: Send>(work: impl FnOnce() -> candle_core::Result<T> + Send) -> Result<T> {
    rayon::scope(|_| work()).map_err(diagnose)
}

/// Candle may append a backtrace.
pub(crate) fn first_line(error: &Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

/// For a device, or a machine, that has run out of memory.
pub fn out_of_memory(message: impl Into<String>) -> Problem {
    Problem::error(Code::OutOfMemory, message).hint(
        "lower `train.micro_batch`, or set `train.recompute=true` or, on several devices, \
         `parallel.shard=full`; none of them changes the result, and the run resumes",
    )
}

/// Candle keeps the GPU libraries' errors only as text. Apart from those, a valid plan gives the
/// engine no reason to fail.
pub(crate) fn diagnose(error: Error) -> Problems {
    let cause = first_line(&error);
    let names = |words: &[&str]| words.iter().any(|word| cause.contains(word));
    let problem = if names(&["OUT_OF_MEMORY", "_ALLOC_FAILED", "_ALLOCATION_FAILED"]) {
        out_of_memory("the GPU ran out of memory")
    } else if names(&["UNSUPPORTED_PTX_VERSION"]) {
        Problem::error(Code::UnsupportedDevice, "the GPU's driver is older than this build's CUDA")
            .hint(
                "update the driver, or build recipec with the CUDA version that `nvidia-smi` shows",
            )
    } else if names(&["CUDA_ERROR", "CUBLAS_STATUS", "CURAND_STATUS", "NCCL"]) {
        Problem::error(Code::DeviceFailed, cause.clone()).hint(
            "test the GPU with `recipec doctor`; `--kernels portable` avoids recipec's own kernels",
        )
    } else {
        Problem::error(Code::Internal, format!("the engine failed: {error}"))
            .hint("please report this, with the plan")
    };
    problem.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_gpu_names_the_setting_to_lower() {
        for cause in [
            "DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")",
            "CublasError(CUBLAS_STATUS_ALLOC_FAILED)",
        ] {
            let told = diagnose(Error::msg(cause)).to_string();
            assert!(
                told.starts_with("error[out-of-memory]") && told.contains("`train.micro_batch`"),
                "{told}"
            );
        }
    }

    #[test]
    fn ranks_cannot_share_a_gpu() {
        let ids = ["a", "b", "c", "b"].map(str::to_owned);
        assert!(require_own_gpu(&ids[..3]).is_ok());
        assert!(require_own_gpu(&ids).unwrap_err().to_string().contains("ranks 1 and 3"));
    }
}
