//! Starts a process for each device, and leaves none behind.

use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use recipec_plan::{Code, Problem, Problems, Result};
use recipec_train::{Place, out_of_memory};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGINT, SIGKILL};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use crate::signals::{INTERRUPTED, stopping, take_over};

const POLL: Duration = Duration::from_millis(20);
/// After one rank has failed, the time that the others get to say why and end.
const GRACE: Duration = Duration::from_secs(2);

struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|rank| _ = rank.kill());
        self.0.iter_mut().for_each(|rank| _ = rank.wait());
    }
}

/// Runs this same command `count` times, as ranks.
pub fn supervise(count: usize) -> Result<ExitCode> {
    let (statuses, was_signalled) = run_ranks(count).map_err(|error| {
        Problem::error(Code::RankFailed, format!("cannot start {count} ranks: {error}"))
            .hint("use fewer, or raise the limits that `ulimit -a` shows")
    })?;
    let ended =
        || statuses.iter().enumerate().filter_map(|(rank, status)| Some((rank, (*status)?)));
    let mut deaths = Problems::default();
    for (rank, signal) in ended().filter_map(|(rank, status)| Some((rank, status.signal()?))) {
        // It came before the rank had set its handlers.
        if was_signalled && stopping().contains(&signal) {
            return Ok(INTERRUPTED.into());
        }
        let message =
            format!("rank {rank} was ended by {}", signal_name(signal).unwrap_or("a signal"));
        deaths.push(match signal {
            SIGKILL => out_of_memory(message + ", which the system sends when memory runs out"),
            _ => Problem::error(Code::RankFailed, message)
                .hint("the same command resumes from the last checkpoint"),
        });
    }
    deaths.stop_on_error()?;
    Ok(match statuses[0].and_then(|status| status.code()) {
        _ if ended().any(|(_, status)| has_failed(status)) => ExitCode::FAILURE,
        Some(0) => ExitCode::SUCCESS,
        _ => INTERRUPTED.into(),
    })
}

fn has_failed(status: ExitStatus) -> bool {
    !status.success() && status.code() != Some(INTERRUPTED.into())
}

/// How each rank ended, unless it had to be killed, and whether a signal asked the run to stop.
fn run_ranks(count: usize) -> io::Result<(Vec<Option<ExitStatus>>, bool)> {
    let mut signals = Signals::new(stopping())?;
    take_over();
    let mut ranks = Ranks(Vec::new());
    for rank in 0..count {
        ranks.0.push(command(rank, count)?.spawn()?);
    }
    let (mut deadline, mut was_signalled) = (None, false);
    loop {
        let statuses = ranks.0.iter_mut().map(Child::try_wait).collect::<io::Result<Vec<_>>>()?;
        for signal in signals.pending() {
            if was_signalled && signal == SIGINT {
                return Ok((statuses, true));
            }
            was_signalled = true;
            for (rank, _) in ranks.0.iter().zip(&statuses).filter(|(_, status)| status.is_none()) {
                _ = kill_process(Pid::from_child(rank), Signal::TERM);
            }
        }
        if statuses.iter().flatten().copied().any(has_failed) {
            deadline.get_or_insert(Instant::now() + GRACE);
        }
        if statuses.iter().all(Option::is_some)
            || deadline.is_some_and(|deadline| Instant::now() > deadline)
        {
            return Ok((statuses, was_signalled));
        }
        thread::sleep(POLL);
    }
}

fn command(rank: usize, count: usize) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).envs(Place::variables(rank, count)).stdin(Stdio::piped());
    let threads = (thread::available_parallelism()?.get() / count).max(1);
    let defaults =
        [("RAYON_NUM_THREADS", threads.to_string()), ("NCCL_SOCKET_IFNAME", "lo".to_owned())];
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    Ok(command)
}

/// Ends this rank when the process that started it is gone, however that ended: only it holds the
/// other end of standard input.
pub fn follow_supervisor() {
    thread::spawn(|| {
        _ = io::stdin().read_to_end(&mut Vec::new());
        signal_hook::low_level::exit(1)
    });
}
