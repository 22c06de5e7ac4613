//! The value of `--devices`.

use std::str::FromStr;

use recipec_plan::Result;

const MAX_CPU_RANKS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    Auto,
    /// With the number of ranks, if it is given.
    Cpu(Option<usize>),
    /// The GPUs by number; all visible ones if empty.
    Cuda(Vec<usize>),
}

impl FromStr for Devices {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let are_distinct =
            |list: &Vec<usize>| (0..list.len()).all(|at| !list[..at].contains(&list[at]));
        let parsed = match spec.split_once(':') {
            None if spec == "auto" => Some(Self::Auto),
            None if spec == "cpu" => Some(Self::Cpu(None)),
            None if spec == "cuda" => Some(Self::Cuda(Vec::new())),
            Some(("cpu", ranks)) => ranks
                .parse()
                .ok()
                .filter(|n| (1..=MAX_CPU_RANKS).contains(n))
                .map(|n| Self::Cpu(Some(n))),
            Some(("cuda", list)) => list
                .split(',')
                .map(|n| n.parse().ok())
                .collect::<Option<_>>()
                .filter(are_distinct)
                .map(Self::Cuda),
            _ => None,
        };
        parsed.ok_or_else(|| format!("expected auto, cpu, cpu:N up to {MAX_CPU_RANKS}, cuda, or distinct GPUs as in cuda:0,1"))
    }
}
