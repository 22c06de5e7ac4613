//! Ends the whole run when one rank fails, dies or stalls.
//!
//! The training thread may be stuck in a collective that will never finish, so threads of their
//! own read the connections, tell the user, and end the process. Checkpoints are atomic, so that
//! loses only the steps since the last one.

use std::io::BufReader;
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use recipec_plan::{Code, Problem, Problems, Result};

use super::wire::{self, Message};

const BEAT: Duration = Duration::from_secs(1);
/// Time for a better account of the same failure to be given first.
const DEFERENCE: Duration = Duration::from_millis(300);
const RESUME: &str = "the same command resumes from the last checkpoint";

/// Shows problems to the user, from any thread.
pub type Report = Arc<dyn Fn(&Problems) + Send + Sync>;

pub(super) fn labelled(rank: usize, problems: Problems) -> Problems {
    let mut labelled = Problems::default();
    labelled.extend(problems.into_iter().map(|mut problem| {
        problem.message = format!("rank {rank}: {}", problem.message);
        problem
    }));
    labelled
}

#[derive(Default)]
pub(super) struct Vitals {
    pub progress: AtomicU64,
    /// For other ranks.
    pub is_waiting: AtomicBool,
    is_device_waiting: AtomicBool,
}

impl Vitals {
    fn waits(&self) -> bool {
        self.is_waiting.load(Relaxed) || self.is_device_waiting.load(Relaxed)
    }
}

pub(super) struct Peer {
    rank: usize,
    stream: Mutex<TcpStream>,
    vitals: Vitals,
    /// Counted in this rank's own beats, so that a job which was suspended as a whole goes on.
    silent_beats: AtomicU64,
    is_done: AtomicBool,
}

impl Peer {
    pub fn new(rank: usize, stream: TcpStream) -> Self {
        // A stopped peer's full buffer must not stop the beats to the others.
        _ = stream.set_write_timeout(Some(BEAT * 5));
        Self {
            rank,
            stream: stream.into(),
            vitals: Vitals::default(),
            silent_beats: 0.into(),
            is_done: false.into(),
        }
    }

    /// A broken connection is noticed by the thread that reads it.
    pub fn send(&self, message: &Message) {
        _ = wire::send(&self.stream.lock().unwrap_or_else(PoisonError::into_inner), message);
    }
}

pub(super) struct Watch {
    pub rank: usize,
    /// All other ranks for the first, and the first for the others.
    pub peers: Vec<Peer>,
    pub vitals: Vitals,
    pub stall_seconds: u64,
    pub report: Report,
    /// Held by the thread that ends the process.
    pub ending: Mutex<()>,
}

impl Watch {
    /// Passes on what the training thread waits for, until the peer is done.
    pub fn listen(&self, peer: &Peer, stream: TcpStream, inbox: &Sender<Message>) {
        let mut reader = BufReader::new(stream);
        while !peer.is_done.load(Relaxed) {
            let message = wire::receive(&mut reader);
            peer.silent_beats.store(0, Relaxed);
            match message {
                Ok(Message::Beat { progress, is_waiting }) => {
                    peer.vitals.progress.store(progress, Relaxed);
                    peer.vitals.is_waiting.store(is_waiting, Relaxed);
                }
                Ok(Message::Failed(_)) if self.rank > 0 => self.end(&Problems::default()),
                Ok(Message::Failed(problems)) => {
                    sleep(DEFERENCE);
                    self.end(&labelled(peer.rank, problems))
                }
                Ok(message) => {
                    peer.is_done.store(matches!(message, Message::Done), Relaxed);
                    _ = inbox.send(message);
                }
                Err(_) => {
                    let message = format!("rank {} died, or its connection broke", peer.rank);
                    self.lose(Problem::error(Code::RankFailed, message).hint(RESUME))
                }
            }
        }
    }

    fn active(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| !peer.is_done.load(Relaxed))
    }

    /// On a thread of its own, because a driver that hangs must not stop the beats.
    pub fn follow_device(&self, poll: impl Fn() -> Result<bool>) {
        let mut failure = None;
        while self.active().next().is_some() {
            // By now a rank that has died is named, which is the better account.
            if let Some(problems) = failure {
                self.fail(problems)
            }
            let polled = poll();
            self.vitals.is_device_waiting.store(matches!(polled, Ok(true)), Relaxed);
            failure = polled.err();
            sleep(BEAT);
        }
    }

    pub fn beat(&self) {
        let (mut last_progress, mut idle_beats) = (0, 0);
        while self.active().next().is_some() {
            let progress = self.vitals.progress.load(Relaxed);
            let is_waiting = self.vitals.waits();
            self.active().for_each(|peer| peer.send(&Message::Beat { progress, is_waiting }));
            sleep(BEAT);

            let all = progress
                + self.peers.iter().map(|peer| peer.vitals.progress.load(Relaxed)).sum::<u64>();
            idle_beats =
                if std::mem::replace(&mut last_progress, all) == all { idle_beats + 1 } else { 0 };
            let silences: Vec<_> = self
                .active()
                .map(|peer| (peer.silent_beats.fetch_add(1, Relaxed), peer.rank))
                .collect();
            let (silence, quietest) = silences.into_iter().max().unwrap_or_default();
            let seconds = self.stall_seconds;
            let message = if silence >= seconds {
                format!("rank {quietest} has not answered for {seconds} s")
            } else if self.rank == 0 && idle_beats > seconds && silence < 2 {
                format!("no rank has made progress for {seconds} s{}", self.laggards())
            } else {
                continue;
            };
            let hint =
                format!("{RESUME}; if the machines are only slow, raise `parallel.stall_seconds`");
            self.lose(Problem::error(Code::Stalled, message).hint(hint))
        }
    }

    fn laggards(&self) -> String {
        let all = [(0, &self.vitals)]
            .into_iter()
            .chain(self.peers.iter().map(|peer| (peer.rank, &peer.vitals)));
        let busy: Vec<_> =
            all.filter(|(_, vitals)| !vitals.waits()).map(|(rank, _)| rank.to_string()).collect();
        match busy.len() {
            count if count == 0 || count > self.peers.len() => String::new(),
            _ => format!("; the others wait for rank {}", busy.join(", ")),
        }
    }

    /// When the first rank is lost, the second speaks for the rest.
    fn lose(&self, problem: Problem) -> ! {
        if self.rank > 1 {
            sleep(DEFERENCE);
            self.end(&Problems::default())
        }
        self.end(&problem.into())
    }

    /// For a failure of this rank's own work.
    pub fn fail(&self, problems: Problems) -> ! {
        if self.rank > 0 {
            self.peers[0].send(&Message::Failed(problems.clone()));
            // Unless it is stuck, the first rank reports it and ends this process.
            sleep(BEAT * 5);
        }
        self.end(&problems)
    }

    /// The user hears first, because a launcher kills all ranks as soon as one has ended.
    fn end(&self, problems: &Problems) -> ! {
        let _only_this_thread = self.ending.lock();
        (self.report)(problems);
        if self.rank == 0 {
            self.peers.iter().for_each(|peer| peer.send(&Message::Failed(Problems::default())));
        }
        // A GPU library's own clean-up would wait for the collective that is stuck.
        signal_hook::low_level::exit(1)
    }
}
