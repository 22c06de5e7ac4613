//! Which rank this process is, as its launcher says in the environment.

use std::env;

use recipec_plan::{Code, Problem, Result};

struct Launcher {
    name: &'static str,
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    /// It holds the number of ranks on this machine, or starts with it.
    local_ranks: &'static str,
    /// Together, they tell one launch from another.
    job: &'static [&'static str],
}

const OWN: Launcher = Launcher {
    name: "recipec",
    rank: "RECIPEC_RANK",
    ranks: "RECIPEC_RANKS",
    local_rank: "RECIPEC_RANK",
    local_ranks: "RECIPEC_RANKS",
    job: &["RECIPEC_JOB"],
};

/// Innermost first: `srun` may start `torchrun`, and the ranks then see both.
const LAUNCHERS: [Launcher; 5] = [
    OWN,
    Launcher {
        name: "torchrun",
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_ranks: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    },
    Launcher {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        name: "mpirun",
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_ranks: "MPI_LOCALNRANKS",
        job: &["SLURM_JOB_ID"],
    },
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        // A job's script has SLURM_NTASKS too, but is no rank.
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_ranks: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

#[derive(Clone, Debug)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
    /// Among the ranks on this machine.
    pub(crate) local_rank: usize,
    pub(crate) local_ranks: usize,
    pub(crate) launcher: &'static str,
    pub(crate) job: String,
}

impl Place {
    pub fn alone() -> Self {
        Self { rank: 0, ranks: 1, local_rank: 0, local_ranks: 1, launcher: "", job: String::new() }
    }

    /// A launcher that started only one process leaves it free to start its own ranks.
    pub fn from_environment() -> Result<Self> {
        let is_set = |name| env::var_os(name).is_some();
        let is_present = |launcher: &&Launcher| {
            [launcher.rank, launcher.ranks, launcher.local_rank].into_iter().all(is_set)
        };
        let Some(launcher) = LAUNCHERS.iter().find(is_present) else { return Ok(Self::alone()) };
        let text = |name: &str| env::var(name).unwrap_or_default();
        let number = |name: &str, allowed: std::ops::Range<usize>| {
            text(name).parse().ok().filter(|number| allowed.contains(number)).ok_or_else(|| {
                let message =
                    format!("{name} is `{}`, which {} would not set", text(name), launcher.name);
                Problem::error(Code::InvalidValue, message)
                    .hint("unset it, or start the ranks with the launcher")
            })
        };
        let ranks = number(launcher.ranks, 1..1 << 20)?;
        let (rank, local_rank) =
            (number(launcher.rank, 0..ranks)?, number(launcher.local_rank, 0..ranks)?);
        let local_ranks = text(launcher.local_ranks)
            .split(['(', ','])
            .next()
            .and_then(|count| count.parse().ok());
        Ok(match ranks {
            1 => Self::alone(),
            _ => Self {
                rank,
                ranks,
                local_rank,
                local_ranks: local_ranks.unwrap_or(1).max(1),
                launcher: launcher.name,
                job: launcher.job.iter().map(|name| text(name) + " ").collect(),
            },
        })
    }

    /// Whether `recipec run` itself started this process.
    pub fn is_supervised(&self) -> bool {
        self.launcher == OWN.name
    }

    /// The first of `ranks` that this process would start.
    pub fn first_of(ranks: usize) -> Self {
        Self { ranks, local_ranks: ranks, launcher: OWN.name, ..Self::alone() }
    }

    /// The environment of a rank that this process starts.
    pub fn variables(rank: usize, ranks: usize) -> [(&'static str, String); 3] {
        let job = std::process::id().to_string();
        [(OWN.rank, rank.to_string()), (OWN.ranks, ranks.to_string()), (OWN.job[0], job)]
    }
}
