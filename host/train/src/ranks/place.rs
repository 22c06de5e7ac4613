//! Which rank this process is, as its launcher says in the environment.

use std::env;
use std::ops::Range;

use recipec_plan::{Code, Problem, Result};

const MAX_RANKS: usize = 1 << 20;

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
static LAUNCHERS: [Launcher; 5] = [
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

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// As much of one launcher's variables as is set.
#[derive(Clone, Copy)]
struct Claim {
    launcher: &'static Launcher,
    rank: Option<usize>,
    ranks: Option<usize>,
    local_rank: Option<usize>,
}

impl Launcher {
    fn claim(&'static self, variables: Variables) -> Result<Claim> {
        let number = |name: &str, allowed: Range<usize>| {
            let parse = |text: String| {
                text.parse().ok().filter(|number| allowed.contains(number)).ok_or_else(|| {
                    let message = format!("{name} is `{text}`, which {} would not set", self.name);
                    Problem::error(Code::InvalidValue, message)
                        .hint("unset it, or start the ranks with the launcher")
                })
            };
            variables(name).filter(|text| !text.is_empty()).map(parse).transpose()
        };
        let ranks = number(self.ranks, 1..MAX_RANKS)?;
        let all = 0..ranks.unwrap_or(MAX_RANKS);
        let rank = number(self.rank, all.clone())?;
        let local_rank = number(self.local_rank, all)?;
        Ok(Claim { launcher: self, rank, ranks, local_rank })
    }
}

impl Claim {
    fn seat(&self) -> Option<[usize; 2]> {
        Some([self.rank?, self.ranks?])
    }

    /// No seat is that of a process alone.
    fn allows(&self, seat: Option<[usize; 2]>) -> bool {
        let [rank, ranks] = seat.unwrap_or([0, 1]);
        self.rank.is_none_or(|own| own == rank)
            && self.ranks.is_none_or(|own| own == ranks)
            && self.local_rank.is_none_or(|own| own < ranks)
    }

    fn incomplete(&self, variables: Variables) -> Problem {
        let Launcher { name, rank, ranks, local_rank, .. } = self.launcher;
        let set =
            [rank, ranks, local_rank].map(|name| Some(format!("{name}={}", variables(name)?)));
        let missing = [(rank, self.rank), (ranks, self.ranks)];
        let missing = missing.into_iter().filter(|(_, value)| value.is_none());
        let message = format!(
            "the environment has {}, as for a rank of {name}, but not {}",
            Vec::from_iter(set.into_iter().flatten()).join(" and "),
            Vec::from_iter(missing.map(|(name, _)| *name)).join(" or ")
        );
        Problem::error(Code::InvalidValue, message)
            .hint(format!("set both {rank} and {ranks} to join other ranks, or unset them all"))
    }
}

#[derive(Clone, Debug)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
    /// Among the ranks on this machine, or else the variable that would have said so.
    pub(crate) local_rank: Result<usize, &'static str>,
    pub(crate) local_ranks: usize,
    pub(crate) launcher: &'static str,
    pub(crate) job: String,
}

impl Place {
    pub fn alone() -> Self {
        Self {
            rank: 0,
            ranks: 1,
            local_rank: Ok(0),
            local_ranks: 1,
            launcher: "",
            job: String::new(),
        }
    }

    /// A launcher that started only one process leaves it free to start its own ranks.
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(&|name| Some(env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// The innermost launcher that has set all its variables decides. A job's script may have set
    /// some of an inner one's too, and these must not contradict it.
    fn from_variables(variables: Variables) -> Result<Self> {
        let (mut claims, mut complete) = (Vec::new(), None);
        for launcher in &LAUNCHERS {
            let claim = launcher.claim(variables)?;
            claims.push(claim);
            if claim.local_rank.is_some() && claim.seat().is_some() {
                complete = Some(claim);
                break;
            }
        }
        let agrees = |chosen: &Claim| claims.iter().all(|claim| claim.allows(chosen.seat()));
        let partial = claims.iter().copied().find(|claim| claim.seat().is_some());
        let chosen = complete.filter(agrees).or(partial);
        let seat = chosen.and_then(|chosen| chosen.seat());

        // Those further out than the chosen one started its launcher, not this process.
        let mut inner = claims.iter().take_while(|claim| claim.seat().is_none());
        if let Some(claim) = inner.find(|claim| !claim.allows(seat)) {
            return Err(claim.incomplete(variables).into());
        }
        let (Some(chosen), Some([rank, ranks @ (2..)])) = (chosen, seat) else {
            return Ok(Self::alone());
        };
        let launcher = chosen.launcher;
        let text = |name| variables(name).unwrap_or_default();
        let local_ranks = text(launcher.local_ranks);
        let local_ranks = local_ranks.split(['(', ',']).next().and_then(|count| count.parse().ok());
        Ok(Self {
            rank,
            ranks,
            local_rank: chosen.local_rank.ok_or(launcher.local_rank),
            local_ranks: local_ranks.unwrap_or(1).max(1),
            launcher: launcher.name,
            job: launcher.job.iter().map(|name| text(name) + " ").collect(),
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

#[cfg(test)]
mod tests {
    use super::*;

    const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1";

    fn place_in(environment: &str) -> String {
        let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
        let variables = |name: &str| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned());
        match Place::from_variables(&variables) {
            Ok(Place { ranks: 1, .. }) => "alone".to_owned(),
            Ok(Place { launcher, rank, ranks, local_rank, .. }) => {
                format!("{launcher} {rank} of {ranks}, {local_rank:?}")
            }
            Err(problems) => problems.to_string(),
        }
    }

    #[test]
    fn a_partial_environment_joins_or_is_refused() {
        for (environment, expected) in [
            ("", "alone"),
            ("RANK=0 WORLD_SIZE=1", "alone"),
            ("RANK= WORLD_SIZE=", "alone"),
            // A job's script.
            ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4", "alone"),
            ("RANK=1 WORLD_SIZE=2", "torchrun 1 of 2, Err(\"LOCAL_RANK\")"),
            ("PMI_RANK=0 PMI_SIZE=2", "mpirun 0 of 2, Err(\"MPI_LOCALRANKID\")"),
            ("RANK=1", "has RANK=1, as for a rank of torchrun, but not WORLD_SIZE"),
            ("WORLD_SIZE=2 LOCAL_RANK=0", "has WORLD_SIZE=2 and LOCAL_RANK=0"),
            ("LOCAL_RANK=1", "but not RANK or WORLD_SIZE"),
            ("SLURM_PROCID=1 SLURM_LOCALID=1", "but not SLURM_STEP_NUM_TASKS"),
            ("RANK=2 WORLD_SIZE=2", "RANK is `2`"),
            (&format!("{SRUN} PMI_RANK=3 PMI_SIZE=4"), "srun 3 of 4, Ok(1)"),
            (&format!("{SRUN} WORLD_SIZE=4"), "srun 3 of 4, Ok(1)"),
            (&format!("{SRUN} WORLD_SIZE=32"), "has WORLD_SIZE=32"),
            (&format!("{SRUN} RANK=9 WORLD_SIZE=32"), "torchrun 9 of 32, Err"),
            (&format!("{SRUN} RANK=9 WORLD_SIZE=32 LOCAL_RANK=2"), "torchrun 9 of 32, Ok(2)"),
            ("RECIPEC_RANK=1 RECIPEC_RANKS=2 RANK=0 WORLD_SIZE=1", "recipec 1 of 2, Ok(1)"),
        ] {
            let found = place_in(environment);
            assert!(found.contains(expected), "{environment}: {found}");
        }
    }
}
