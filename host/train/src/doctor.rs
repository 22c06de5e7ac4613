//! What this build finds on this machine, and whether it computes correctly there.

use recipec_ops::Need;
use recipec_ops::comparison::{self, Form};
use recipec_plan::schema::Precision;
use recipec_plan::{Problems, Result};
use serde::Serialize;

use crate::compute::compute;
use crate::devices::{Machine, Unit};
use crate::{Devices, KernelChoice};

#[derive(Serialize)]
pub struct Examination {
    pub libraries: Vec<(&'static str, String)>,
    /// Why no GPU can be used, if none can.
    pub no_gpu: Option<String>,
    pub devices: Vec<ExaminedDevice>,
}

#[derive(Serialize)]
pub struct ExaminedDevice {
    /// As `--devices` names it.
    pub device: String,
    pub name: String,
    pub capability: Option<[i32; 2]>,
    pub memory_bytes: Option<u64>,
    /// Of a GPU.
    pub free_bytes: Option<u64>,
    pub checks: Vec<KernelCheck>,
}

#[derive(Serialize)]
pub struct KernelCheck {
    pub op: String,
    pub precision: Precision,
    /// Whether the tuned kernel, or the portable form where there is none, agrees.
    pub passed: bool,
    /// The error of the form that would run, as a share of what is allowed.
    pub disagreement: f64,
    /// Why that is the portable form, if it is.
    pub portable_because: Option<String>,
}

pub fn examine(devices: &Devices, problems: &mut Problems) -> Result<Examination> {
    let machine = Machine::survey();
    let mut units = machine.units(devices, problems)?;
    units.dedup_by(|a, b| matches!((a, b), (Unit::Cpu, Unit::Cpu)));
    #[cfg(feature = "cuda")]
    let libraries = recipec_ops::cuda::libraries();
    #[cfg(not(feature = "cuda"))]
    let libraries = Vec::new();
    let devices = units.iter().map(examine_unit).collect::<Result<_>>()?;
    Ok(Examination { libraries, no_gpu: machine.gpus.err().map(|[reason, _]| reason), devices })
}

fn examine_unit(unit: &Unit) -> Result<ExaminedDevice> {
    let free_bytes = unit.available_bytes(1)?.filter(|_| matches!(unit, Unit::Gpu(..)));
    let mut checks = Vec::new();
    for precision in [Precision::F32, Precision::Bf16] {
        let mut backend = unit.open(precision, KernelChoice::Tuned)?;
        for finding in compute(|| comparison::check(&mut backend, &Need::usual()))? {
            checks.push(KernelCheck {
                op: finding.need.to_string(),
                precision,
                passed: finding.agrees() && !matches!(finding.form, Form::Replaced(_)),
                disagreement: finding.disagreement,
                portable_because: match finding.form {
                    Form::Uncovered(reason) | Form::Replaced(reason) => Some(reason),
                    Form::Tuned | Form::Portable => None,
                },
            });
        }
    }
    let (device, capability) = match unit {
        Unit::Cpu => ("cpu".to_owned(), None),
        Unit::Gpu(number, gpu) => (format!("cuda:{number}"), Some(gpu.capability)),
    };
    Ok(ExaminedDevice {
        device,
        name: unit.name().to_owned(),
        capability,
        memory_bytes: unit.memory_bytes(1),
        free_bytes,
        checks,
    })
}
