//! Checks a plan against the machine that is about to run it.

use std::str::FromStr;

use recipec_plan::estimate::exceeds_memory;
use recipec_plan::schema::{DeviceCount, Precision};
use recipec_plan::{Code, Plan, Problem, Problems};
use sysinfo::System;

/// `--devices`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    Auto,
    Cpu {
        ranks: usize,
    },
    /// The GPUs by number; all visible ones if empty.
    Cuda(Vec<usize>),
}

impl FromStr for Devices {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let parsed = match spec.split_once(':') {
            None if spec == "auto" => Some(Self::Auto),
            None if spec == "cpu" => Some(Self::Cpu { ranks: 1 }),
            None if spec == "cuda" => Some(Self::Cuda(Vec::new())),
            Some(("cpu", ranks)) => {
                ranks.parse().ok().filter(|&n| n > 0).map(|ranks| Self::Cpu { ranks })
            }
            Some(("cuda", list)) => {
                list.split(',').map(|n| n.parse().ok()).collect::<Option<_>>().map(Self::Cuda)
            }
            _ => None,
        };
        parsed.ok_or_else(|| "expected auto, cpu, cpu:N, cuda or cuda:0,1".to_owned())
    }
}

pub(crate) fn check(plan: &Plan, devices: &Devices, problems: &mut Problems) {
    let only_cpu = "this release trains on the CPU only, in one process";
    match devices {
        Devices::Auto if std::path::Path::new("/dev/nvidiactl").exists() => {
            let message = format!("this machine's GPU is not used: {only_cpu}");
            problems.push(Problem::warning(Code::UnsupportedDevice, message));
        }
        Devices::Auto | Devices::Cpu { ranks: 1 } => {}
        Devices::Cpu { .. } | Devices::Cuda(_) => {
            let problem = Problem::error(Code::UnsupportedDevice, only_cpu).at("--devices");
            problems.push(problem.hint("use `--devices cpu`, which works on all cores"));
        }
    }
    if plan.train.precision == Precision::Bf16 {
        let problem = Problem::error(Code::UnsupportedDevice, "the CPU does not train in bf16");
        problems.push(problem.at("train.precision").hint("add `--set train.precision=f32`"));
    }
    if let DeviceCount::Exactly(count @ 2..) = plan.parallel.devices {
        let message = format!("the plan was checked for {count} devices, and runs on one");
        problems.push(Problem::note(Code::UnsupportedDevice, message).at("parallel.devices"));
    }
    problems.extend(
        memory_bytes()
            .and_then(|bytes| exceeds_memory(plan, DeviceCount::Exactly(1), bytes as f64)),
    );
}

/// What this process could ever get, where the system tells.
fn memory_bytes() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    Some(system.total_memory().min(container)).filter(|&bytes| bytes > 0)
}
