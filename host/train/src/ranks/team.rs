//! The ranks of a run, as one of them sees them. A single process is a team too.

use std::net::TcpStream;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use recipec_ops::Collectives;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::files::IoContext;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::rendezvous::Rendezvous;
use super::sockets::SocketCollectives;
use super::watch::{Peer, Vitals, Watch, labelled};
use super::wire::Message;
use super::{Place, Report};

/// Clones are the same team.
#[derive(Clone)]
pub(crate) struct Team {
    rank: usize,
    ranks: usize,
    link: Option<Arc<Link>>,
}

struct Link {
    watch: Arc<Watch>,
    /// One for each peer.
    inboxes: Mutex<Vec<Receiver<Message>>>,
    for_numbers: Mutex<Vec<TcpStream>>,
}

fn out_of_step() -> Problems {
    Problem::error(Code::Internal, "the ranks are out of step")
        .hint("please report this, with the plan")
        .into()
}

impl Team {
    pub fn alone() -> Self {
        Self { rank: 0, ranks: 1, link: None }
    }

    /// Waits for all ranks. From then on, if one of them is lost, `report` is told why and this
    /// process ends.
    pub fn join(
        place: &Place,
        folder: &Path,
        fingerprint: &str,
        stall_seconds: u64,
        report: Report,
    ) -> Result<Self> {
        let Place { rank, ranks, .. } = *place;
        if ranks == 1 {
            return Ok(Self::alone());
        }
        let rendezvous =
            Rendezvous { place, folder, fingerprint, patience: Duration::from_secs(stall_seconds) };
        let connections = if rank == 0 { rendezvous.admit()? } else { vec![rendezvous.join()?] };
        let mut peers = Vec::new();
        let mut readers = Vec::new();
        let mut for_numbers = Vec::new();
        for (peer, [messages, numbers]) in (usize::from(rank == 0)..).zip(connections) {
            readers.push(messages.try_clone().or_cannot("connect the ranks of", folder)?);
            peers.push(Peer::new(peer, messages));
            for_numbers.push(numbers);
        }
        let watch = Arc::new(Watch {
            rank,
            peers,
            vitals: Vitals::default(),
            stall_seconds,
            report,
            ending: Mutex::default(),
        });
        let listen = |(number, stream)| {
            let ((sender, inbox), watch) = (mpsc::channel(), watch.clone());
            thread::spawn(move || watch.listen(&watch.peers[number], stream, &sender));
            inbox
        };
        let inboxes = Mutex::new(readers.into_iter().enumerate().map(listen).collect());
        let beating = watch.clone();
        thread::spawn(move || beating.beat());
        Ok(Self {
            rank,
            ranks,
            link: Some(Arc::new(Link { watch, inboxes, for_numbers: for_numbers.into() })),
        })
    }

    /// The one that owns the run folder, and speaks to the user.
    pub fn is_first(&self) -> bool {
        self.rank == 0
    }

    /// This rank's number, and how many there are.
    pub fn seat(&self) -> [usize; 2] {
        [self.rank, self.ranks]
    }

    /// This rank's part of a buffer that divides evenly.
    pub fn share_of(&self, len: usize) -> Range<usize> {
        self.rank * len / self.ranks..(self.rank + 1) * len / self.ranks
    }

    /// Shows that this rank has not stalled.
    pub fn progress(&self) {
        self.link.iter().for_each(|link| _ = link.watch.vitals.progress.fetch_add(1, Relaxed));
    }

    /// Marks `wait` as a wait for other ranks, so that a stall is blamed on them.
    pub fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        let mark = |is_waiting| {
            self.link
                .iter()
                .for_each(|link| link.watch.vitals.is_waiting.store(is_waiting, Relaxed))
        };
        mark(true);
        let result = wait();
        mark(false);
        self.progress();
        result
    }

    /// The host cannot tell what a GPU is waiting for, or that a collective has failed. `poll`
    /// says whether it waits for other ranks, and its error ends the run.
    pub fn watch_device(&self, poll: impl Fn() -> Result<bool> + Send + 'static) {
        if let Some(watch) = self.link.as_ref().map(|link| link.watch.clone()) {
            thread::spawn(move || watch.follow_device(poll));
        }
    }

    /// The first rank hears all others, and then answers them. The others speak, and then listen.
    fn converse(
        &self,
        link: &Link,
        own: Message,
        answer: impl FnOnce(Message, Vec<Message>) -> Message,
    ) -> Result<Message> {
        let inboxes = link.inboxes.lock().unwrap_or_else(PoisonError::into_inner);
        let hear = || {
            self.waiting(|| {
                inboxes
                    .iter()
                    .map(|inbox| inbox.recv().map_err(|_| out_of_step()))
                    .collect::<Result<Vec<_>>>()
            })
        };
        if !self.is_first() {
            link.watch.peers[0].send(&own);
            return hear()?.pop().ok_or_else(out_of_step);
        }
        let answer = answer(own, hear()?);
        link.watch.peers.iter().for_each(|peer| peer.send(&answer));
        Ok(answer)
    }

    /// Every rank's value, in their order. All ranks must call this together.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let Some(link) = &self.link else { return Ok(vec![own]) };
        let value = |message| if let Message::Value(value) = message { value } else { Value::Null };
        let list = |own, others: Vec<_>| {
            Message::Value([own].into_iter().chain(others).map(value).collect())
        };
        let all = value(self.converse(link, Message::Value(json!(own)), list)?);
        serde_json::from_value(all).map_err(|_| out_of_step())
    }

    /// The sums over all ranks, with the same bits on each.
    pub fn sum(&self, own: &[f64]) -> Result<Vec<f64>> {
        // JSON has no way to write a number that is not finite.
        let all = self.exchange(Vec::from_iter(own.iter().copied().map(f64::to_bits)))?;
        Ok((0..own.len())
            .map(|place| all.iter().map(|bits| f64::from_bits(bits[place])).sum())
            .collect())
    }

    pub fn any(&self, own: bool) -> Result<bool> {
        Ok(self.exchange(own)?.contains(&true))
    }

    /// The inner error has the errors of all ranks, and each of them gets it.
    pub fn agree(&self, own: Problems) -> Result<Result<()>> {
        let mut all = Problems::default();
        for (rank, problems) in self.exchange(own)?.into_iter().enumerate() {
            all.extend(if self.ranks > 1 { labelled(rank, problems) } else { problems });
        }
        Ok(all.stop_on_error())
    }

    /// Only the first rank does `work`, and all get its result.
    pub fn decided_by_first<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let own = self.is_first().then(work).transpose()?;
        self.exchange(Vec::from_iter(own))?.swap_remove(0).pop().ok_or_else(out_of_step)
    }

    /// Collectives for ranks on the CPU. There is one set.
    pub fn socket_collectives(&self) -> Option<Box<dyn Collectives>> {
        let mut streams =
            self.link.as_ref()?.for_numbers.lock().unwrap_or_else(PoisonError::into_inner);
        Some(Box::new(SocketCollectives::new(self.seat(), std::mem::take(&mut streams))))
    }

    /// Ends the work together. With several ranks, an error ends every process.
    pub fn conclude<T>(&self, result: Result<T>) -> Result<T> {
        let Some(link) = &self.link else { return result };
        let concluded = result
            .and_then(|result| self.converse(link, Message::Done, |done, _| done).map(|_| result));
        concluded.map_err(|problems| link.watch.fail(problems))
    }
}
