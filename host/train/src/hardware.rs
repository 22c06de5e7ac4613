//! Opens a device for computing, and makes sure that it computes correctly.

use std::time::Instant;

use candle_core::{DType, Device, Tensor};
use recipec_ops::comparison::{self, Finding, Form};
use recipec_ops::{Backend, ISA_VARIABLE, Isa, Need, Op};
use recipec_plan::schema::Precision;
use recipec_plan::wording::listed;
use recipec_plan::{Code, Plan, Problem, Problems, Result, lower};

use crate::compute::compute;
use crate::devices::{Machine, Unit};
use crate::{Devices, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelChoice {
    Tuned,
    Portable,
}

/// What the user asks to compute with.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub devices: Devices,
    pub kernels: KernelChoice,
}

impl Hardware {
    /// The one device of a command that does not train: the first of those that are named.
    pub(crate) fn open_one(&self, plan: &Plan, problems: &mut Problems) -> Result<Backend> {
        if matches!(&self.devices, Devices::Cpu(Some(2..)))
            || matches!(&self.devices, Devices::Cuda(list) if list.len() > 1)
        {
            let problem =
                Problem::error(Code::UnsupportedDevice, "only training uses several devices");
            return Err(problem.at("--devices").hint("name one, as in `cuda:0` or `cpu`").into());
        }
        let unit = Machine::survey().unit_of(&self.devices, &Place::alone(), problems)?;
        unit.open_checked(plan, self.kernels, problems)
    }
}

/// What a run would take here.
pub enum LocalDevice {
    /// With the FLOP/s of a matrix product that has just been timed.
    Cpu(f64),
    /// By its name.
    Gpu(String),
}

pub fn local_device() -> Result<LocalDevice> {
    const SIDE: usize = 768;
    if let Some(gpu) = Machine::survey().gpus.iter().flatten().next() {
        return Ok(LocalDevice::Gpu(gpu.name.clone()));
    }
    let backend = Backend::tuned_cpu(DType::F32);
    let matrix = compute(|| Tensor::ones((SIDE, SIDE), DType::F32, &Device::Cpu))?;
    let mut seconds = f64::INFINITY;
    for _ in 0..4 {
        let start = Instant::now();
        compute(|| backend.kernels(Op::Optimizer).multiply([&matrix; 2], [false, true]))?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    Ok(LocalDevice::Cpu(2.0 * (SIDE as f64).powi(3) / seconds))
}

impl Unit {
    pub fn precision_for(&self, plan: &Plan) -> Precision {
        match (plan.train.precision, self) {
            (Precision::Auto, Self::Cpu) => Precision::F32,
            (Precision::Auto, Self::Gpu(..)) => Precision::Bf16,
            (chosen, _) => chosen,
        }
    }

    pub fn open(&self, precision: Precision, kernels: KernelChoice) -> Result<Backend> {
        Isa::limit().map_err(|text| {
            let hint = format!("use one of {}", listed(Isa::ALL.map(Isa::name)));
            Problem::error(Code::InvalidValue, format!("{text:?} is not an instruction set"))
                .at(ISA_VARIABLE)
                .hint(hint)
        })?;
        let dtype = if precision == Precision::Bf16 { DType::BF16 } else { DType::F32 };
        match (self, kernels) {
            (Self::Cpu, KernelChoice::Tuned) => Ok(Backend::tuned_cpu(dtype)),
            (Self::Cpu, KernelChoice::Portable) => Ok(Backend::portable(Device::Cpu, dtype)),
            #[cfg(feature = "cuda")]
            (Self::Gpu(number, _), _) => {
                recipec_ops::cuda::backend(*number, dtype, kernels == KernelChoice::Tuned)
                    .map_err(crate::compute::diagnose)
            }
            #[cfg(not(feature = "cuda"))]
            (Self::Gpu(number, _), _) => {
                compute(|| candle_core::bail!("GPU {number} without CUDA"))
            }
        }
    }

    /// The CPU's kernels are the ones that the tests run, so only a GPU's are checked each time.
    pub fn open_checked(
        &self,
        plan: &Plan,
        kernels: KernelChoice,
        problems: &mut Problems,
    ) -> Result<Backend> {
        let mut backend = self.open(self.precision_for(plan), kernels)?;
        if let Self::Gpu(..) = self {
            check_kernels(&mut backend, plan, problems)?;
        }
        Ok(backend)
    }
}

/// Compares each op that the plan needs with its portable form on the CPU. A tuned kernel that
/// disagrees is replaced.
pub fn check_kernels(backend: &mut Backend, plan: &Plan, problems: &mut Problems) -> Result<()> {
    let mut needs = Need::of_training(plan);
    for need in plan.models().flat_map(|model| lower(model).needs) {
        needs.extend(Some(need).filter(|need| !needs.contains(need)));
    }
    let findings = compute(|| comparison::check(backend, &needs))?;
    problems.extend(findings.iter().filter_map(problem_of));
    problems.stop_on_error()
}

fn problem_of(finding: &Finding) -> Option<Problem> {
    const REPORT: &str = "please report this, with the output of `recipec doctor`";
    let need = finding.need;
    Some(match &finding.form {
        _ if !finding.agrees() => {
            let message = format!("this GPU computes {need} wrongly, even in its portable form");
            Problem::error(Code::KernelMismatch, message)
                .hint(format!("use another device, and {REPORT}"))
        }
        Form::Replaced(fault) => {
            let message = format!(
                "{need} takes its slower portable form, because the tuned kernel failed its check: {fault}"
            );
            Problem::warning(Code::KernelMismatch, message).hint(REPORT)
        }
        Form::Uncovered(reason) => Problem::note(
            Code::PortableForm,
            format!("{need} takes its slower portable form: {reason}"),
        ),
        Form::Tuned | Form::Portable => return None,
    })
}
