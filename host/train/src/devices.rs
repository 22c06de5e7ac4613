//! What `--devices` stands for on this machine.

use std::path::Path;

use recipec_ops::gpu::Gpu;
use recipec_plan::{Code, Problem, Problems, Result};
use sysinfo::System;

use crate::{Devices, Place};

const OLDEST_CAPABILITY: [i32; 2] = [8, 0];
const INSTALL: &str =
    "install the CUDA build: `cargo install --locked --path host/cli --features nccl`";

/// What one rank computes on.
#[derive(Clone, Debug)]
pub(crate) enum Unit {
    Cpu,
    Gpu(usize, Gpu),
}

/// What this build finds on this machine.
pub(crate) struct Machine {
    /// Or why there are none, and what to do about it.
    pub gpus: Result<Vec<Gpu>, [String; 2]>,
    has_driver: bool,
    has_nccl: bool,
}

fn unsupported(message: impl Into<String>, hint: impl Into<String>) -> Problem {
    Problem::error(Code::UnsupportedDevice, message).at("--devices").hint(hint)
}

fn as_warning(mut problem: Problem, consequence: &str) -> Problem {
    problem.message = format!("{consequence}: {}", problem.message);
    problem.into_warning()
}

impl Machine {
    pub fn survey() -> Self {
        #[cfg(feature = "cuda")]
        let gpus = recipec_ops::cuda::gpus().map_err(|error| {
            let hint = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; `recipec doctor` compares the driver's CUDA with this build's";
            [format!("CUDA finds no GPU ({})", crate::compute::first_line(&error)), hint.to_owned()]
        });
        #[cfg(not(feature = "cuda"))]
        let gpus = Err(["this recipec was built without CUDA", INSTALL].map(str::to_owned));
        let is_hidden =
            std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| ["", "-1"].contains(&&*list));
        let has_driver = !is_hidden
            && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"]
                .iter()
                .any(|path| Path::new(path).exists());
        Self { gpus, has_driver, has_nccl: cfg!(feature = "nccl") }
    }

    fn gpus_numbered(&self, numbers: &[usize]) -> Result<Vec<Unit>, Problem> {
        let gpus = self.gpus.as_ref().map_err(|[message, hint]| unsupported(message, hint))?;
        let unit = |&number: &usize| {
            let gpu = gpus.get(number).ok_or_else(|| {
                let message =
                    format!("there is no GPU {number} among the {} that are visible", gpus.len());
                unsupported(message, "GPUs are counted from 0, within CUDA_VISIBLE_DEVICES")
            })?;
            let [major, minor] = gpu.capability;
            if gpu.capability < OLDEST_CAPABILITY {
                let message =
                    format!("GPU {number}, {}, has compute capability {major}.{minor}", gpu.name);
                return Err(unsupported(
                    message,
                    "choose GPUs of capability 8.0 or later, as in `cuda:0,1`",
                ));
            }
            Ok(Unit::Gpu(number, gpu.clone()))
        };
        let all = Vec::from_iter(0..gpus.len().max(1));
        if numbers.is_empty() { &all } else { numbers }.iter().map(unit).collect()
    }

    /// One for each rank that `devices` asks for. There is at least one.
    pub fn units(&self, devices: &Devices, problems: &mut Problems) -> Result<Vec<Unit>> {
        match devices {
            Devices::Cpu(ranks) => Ok(vec![Unit::Cpu; ranks.unwrap_or(1)]),
            Devices::Cuda(numbers) => Ok(self.gpus_numbered(numbers)?),
            Devices::Auto => Ok(self.gpus_numbered(&[]).unwrap_or_else(|problem| {
                problems.extend(
                    self.has_driver.then(|| as_warning(problem, "this machine's GPU is not used")),
                );
                vec![Unit::Cpu]
            })),
        }
    }

    pub fn ranks_to_start(&self, devices: &Devices, problems: &mut Problems) -> Result<usize> {
        match &self.units(devices, problems)?[..] {
            [Unit::Gpu(..), _, ..] if !self.has_nccl && *devices == Devices::Auto => {
                problems.push(as_warning(lacks_nccl(), "only the first GPU is used"));
                Ok(1)
            }
            [Unit::Gpu(..), _, ..] if !self.has_nccl => Err(lacks_nccl().into()),
            units => Ok(units.len()),
        }
    }

    pub fn unit_of(
        &self,
        devices: &Devices,
        place: &Place,
        problems: &mut Problems,
    ) -> Result<Unit> {
        let mut units = self.units(devices, problems)?;
        let Place { ranks, launcher, .. } = place;
        match (devices, &units[0], place.local_rank) {
            (Devices::Cpu(Some(asked)), ..) if asked != ranks => {
                let message =
                    format!("{asked} ranks are asked for, and {launcher} started {ranks}");
                Err(unsupported(message, "use `--devices cpu`: the launcher sets the number")
                    .into())
            }
            (_, Unit::Gpu(..), _) if *ranks > 1 && !self.has_nccl => Err(lacks_nccl().into()),
            // Slurm can show each task only its own GPU. Ranks that share one are refused later.
            _ if units.len() == 1 => Ok(units.swap_remove(0)),
            (_, Unit::Cpu, _) => Ok(Unit::Cpu),
            (.., Ok(local_rank)) if local_rank < units.len() => Ok(units.swap_remove(local_rank)),
            (.., Err(variable)) => {
                let message =
                    format!("this rank sees {} GPUs, and {variable} is not set", units.len());
                let hint = format!("set {variable}, or give each rank one GPU, as in `cuda:0`");
                Err(unsupported(message, hint).into())
            }
            _ => {
                let message = format!(
                    "{launcher} started more ranks on this machine than its {} GPUs",
                    units.len()
                );
                Err(unsupported(message, "start one rank for each GPU").into())
            }
        }
    }
}

fn lacks_nccl() -> Problem {
    unsupported(
        "this recipec was built without NCCL, which several GPUs need",
        format!("name one GPU, as in `cuda:0`, or {INSTALL}"),
    )
}

impl Devices {
    /// How many processes a run needs when no launcher has started them.
    pub fn ranks_to_start(&self) -> Result<usize> {
        // The ranks give the warnings.
        Machine::survey().ranks_to_start(self, &mut Problems::default())
    }
}

impl Unit {
    pub fn name(&self) -> &str {
        match self {
            Self::Cpu => "CPU",
            Self::Gpu(_, gpu) => &gpu.name,
        }
    }

    /// What a rank can count on now. Other processes may hold much of a GPU.
    pub fn available_bytes(&self, local_ranks: usize) -> Result<Option<u64>> {
        #[cfg(feature = "cuda")]
        if let Self::Gpu(number, _) = self {
            let free = recipec_ops::cuda::free_memory(*number).map_err(crate::compute::diagnose)?;
            return Ok(Some(free as u64));
        }
        Ok(self.memory_bytes(local_ranks))
    }

    /// What a rank could ever get, where the system tells.
    pub fn memory_bytes(&self, local_ranks: usize) -> Option<u64> {
        if let Self::Gpu(_, gpu) = self {
            return Some(gpu.memory_bytes as u64);
        }
        let mut system = System::new().ok()?;
        system.refresh_memory();
        let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        Some(system.total_memory().min(container) / local_ranks as u64).filter(|&bytes| bytes > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(capabilities: &[i32], has_nccl: bool) -> Machine {
        let gpu = |&major| Gpu {
            name: "X".into(),
            id: String::new(),
            capability: [major, 0],
            memory_bytes: 1,
        };
        Machine { gpus: Ok(capabilities.iter().map(gpu).collect()), has_driver: true, has_nccl }
    }

    /// The number of ranks, or 0, and all that the user is told.
    fn started(machine: &Machine, spec: &str) -> (usize, String) {
        let mut problems = Problems::default();
        let ranks = machine.ranks_to_start(&spec.parse().unwrap(), &mut problems);
        (problems.recover(ranks).unwrap_or(0), problems.to_string())
    }

    #[test]
    fn a_spec_gives_its_ranks_or_says_why_not() {
        let cpu_build =
            Machine { gpus: Err(["no CUDA".into(), INSTALL.into()]), ..machine(&[], false) };
        for (machine, spec, ranks, told) in [
            (&machine(&[9, 9, 8], true), "auto", 3, ""),
            (&machine(&[9, 9, 8], true), "cuda:2,0", 2, ""),
            (&machine(&[9, 9, 8], true), "cpu", 1, ""),
            (&machine(&[9], true), "cuda:1", 0, "no GPU 1 among the 1"),
            (&machine(&[], true), "cuda", 0, "no GPU 0 among the 0"),
            (&machine(&[7], true), "cuda", 0, "capability 7.0"),
            (&machine(&[7], true), "auto", 1, "GPU is not used: GPU 0"),
            (&machine(&[9, 9], false), "auto", 1, "only the first GPU is used"),
            (&machine(&[9, 9], false), "cuda", 0, "without NCCL"),
            (&cpu_build, "auto", 1, "GPU is not used: no CUDA"),
            (&cpu_build, "cuda", 0, "--features nccl"),
        ] {
            let found = started(machine, spec);
            assert!(found.0 == ranks && found.1.contains(told), "{spec}: {found:?}");
            assert_eq!(found.1.is_empty(), told.is_empty(), "{spec}: {found:?}");
        }
    }

    #[test]
    fn a_launched_rank_takes_the_gpu_of_its_place() {
        let number = |gpus: &[i32], spec: &str, local_rank| {
            let place = Place { rank: 9, ranks: 16, local_rank, ..Place::alone() };
            match machine(gpus, true).unit_of(
                &spec.parse().unwrap(),
                &place,
                &mut Problems::default(),
            ) {
                Ok(Unit::Gpu(number, _)) => Some(number),
                _ => None,
            }
        };
        assert_eq!(number(&[9; 4], "auto", Ok(2)), Some(2));
        assert_eq!(number(&[9; 4], "cuda:3,1", Ok(1)), Some(1));
        assert_eq!(number(&[9], "auto", Ok(5)), Some(0));
        assert_eq!(number(&[9; 4], "auto", Ok(4)), None);
        assert_eq!(number(&[9; 4], "auto", Err("LOCAL_RANK")), None);
        assert_eq!(number(&[9; 4], "cuda:3", Err("LOCAL_RANK")), Some(3));
    }
}
