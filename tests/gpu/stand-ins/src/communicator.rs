//! Collectives between processes. Each rank sends its whole input to all others, over Unix sockets.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use crate::error::{Result, Status};
use crate::gpu::{self, Call};
use crate::injection::Fault;
use crate::machine::MACHINE;
use crate::memory::Memory;
use crate::streams::{Clock, Progress};

const SYSTEM_ERROR: u32 = 2;
pub const INVALID_USAGE: u32 = 5;
const REMOTE_ERROR: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
}

/// What all ranks must agree on.
#[derive(Clone, Copy, Debug)]
pub struct Signature {
    pub kind: Kind,
    pub count: usize,
    pub element_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Collective {
    pub signature: Signature,
    pub input: u64,
    pub output: u64,
    pub stream: usize,
}

struct Contribution {
    signature: Vec<u8>,
    numbers: Vec<u8>,
}

#[derive(Default)]
struct Inbox {
    waiting: VecDeque<Arc<Contribution>>,
    received: usize,
    is_closed: bool,
}

#[derive(Default)]
struct Traffic {
    inboxes: Vec<Inbox>,
    /// The moment at which this rank contributes to each collective.
    issued: Vec<Clock>,
    /// Numbered as they are first used. Two collectives of one size that change places would
    /// otherwise pass, as they do in NCCL, and mix up their numbers.
    buffers: HashMap<u64, usize>,
    postponed: Option<Collective>,
    error: u32,
}

pub struct Communicator {
    pub gpu: usize,
    pub rank: usize,
    pub ranks: usize,
    outboxes: Vec<Sender<Arc<Contribution>>>,
    traffic: Arc<Mutex<Traffic>>,
}

fn write_frame(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&bytes.len().to_le_bytes()).and_then(|()| socket.write_all(bytes))
}

fn read_frame(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len)?;
    let mut bytes = vec![0; usize::from_le_bytes(len)];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

/// A socket to each other rank, with that rank's number.
fn connect(
    id: &str,
    gpu: usize,
    [rank, ranks]: [usize; 2],
) -> io::Result<Vec<(usize, UnixStream)>> {
    let path = |rank| format!("{id}-{rank}");
    let listener = UnixListener::bind(path(rank))?;
    let call = |earlier| loop {
        match UnixStream::connect(path(earlier)) {
            Ok(socket) => return Ok(socket),
            Err(_) => thread::sleep(Duration::from_millis(5)),
        }
    };
    let sockets = (0..rank).map(call).chain(listener.incoming().take(ranks - rank - 1));
    let sockets = sockets.collect::<io::Result<Vec<_>>>()?;
    fs::remove_file(path(rank))?;

    let own = [rank, ranks, MACHINE.visible[gpu]].map(|number| number as u8);
    sockets.iter().try_for_each(|socket| write_frame(socket, &own))?;
    let greet = |socket| match read_frame(&socket)?[..] {
        [peer, count, gpu] if peer != own[0] && count == own[1] && gpu != own[2] => {
            Ok((peer.into(), socket))
        }
        _ => Err(io::Error::other("two ranks share a number or a GPU, or count differently")),
    };
    sockets.into_iter().map(greet).collect()
}

/// A peer that has begun a collective is waiting for it, so this rank's streams run that far.
fn listen(peer: usize, socket: &UnixStream, traffic: &Mutex<Traffic>) {
    let mut is_open = true;
    while is_open {
        let frames = read_frame(socket).and_then(|first| Ok((first, read_frame(socket)?)));
        is_open = frames.is_ok();
        let mut gpus = gpu::lock();
        let traffic = &mut *traffic.lock().unwrap();
        let inbox = &mut traffic.inboxes[peer];
        let own = traffic.issued.get(inbox.received).filter(|_| is_open);
        gpus.hasten(own.unwrap_or(&Clock::default()));
        match frames {
            Ok((signature, numbers)) => {
                inbox.waiting.push_back(Contribution { signature, numbers }.into());
                inbox.received += 1;
            }
            Err(_) => inbox.is_closed = true,
        }
    }
}

impl Communicator {
    pub fn join(id: &str, gpu: usize, [rank, ranks]: [usize; 2]) -> io::Result<Self> {
        let inboxes = (0..ranks).map(|_| Inbox::default()).collect();
        let traffic = Arc::new(Mutex::new(Traffic { inboxes, ..Traffic::default() }));
        let mut outboxes = Vec::new();
        for (peer, socket) in connect(id, gpu, [rank, ranks])? {
            let (reader, traffic) = (socket.try_clone()?, traffic.clone());
            thread::spawn(move || listen(peer, &reader, &traffic));
            let (outbox, letters) = mpsc::channel::<Arc<Contribution>>();
            thread::spawn(move || {
                letters.iter().try_for_each(|letter| {
                    write_frame(&socket, &letter.signature)?;
                    write_frame(&socket, &letter.numbers)
                })
            });
            outboxes.push(outbox);
        }
        Ok(Self { gpu, rank, ranks, outboxes, traffic })
    }

    pub fn error(&self) -> u32 {
        self.traffic.lock().unwrap().error
    }

    /// Of the input, and of the output.
    pub fn bytes_of(&self, signature: Signature) -> [usize; 2] {
        let part = signature.count * signature.element_bytes;
        match signature.kind {
            Kind::AllReduce => [part, part],
            Kind::ReduceScatter => [part * self.ranks, part],
            Kind::AllGather => [part, part * self.ranks],
        }
    }

    pub fn start(&'static self, call: &mut Call, collective: Collective) -> Result<()> {
        let postponed = Fault::CollectiveOrder.strikes().then_some(collective);
        let earlier = std::mem::replace(&mut self.traffic.lock().unwrap().postponed, postponed);
        let now = postponed.is_none().then_some(collective);
        now.into_iter().chain(earlier).try_for_each(|collective| self.queue(call, collective))
    }

    fn queue(&'static self, call: &mut Call, collective: Collective) -> Result<()> {
        let (name, is_cut) = (format!("{:?}", collective.signature.kind), Fault::Link.strikes());
        call.queue(collective.stream, &name, move |memory| match is_cut {
            true => {
                self.fail(SYSTEM_ERROR);
                Ok(())
            }
            false => self.contribute(memory, collective),
        })?;
        let stream = call.stream(collective.stream)?;
        let contributed = call.gpus.streams.end_of(stream);
        let finish = move |memory: &mut Memory| {
            self.finish(memory, collective).map_err(|error| error.within(&name))
        };
        call.gpus.streams.push(stream, Box::new(finish));

        let mut traffic = self.traffic.lock().unwrap();
        if traffic.inboxes.iter().any(|inbox| inbox.received > traffic.issued.len()) {
            call.gpus.hasten(&contributed);
        }
        traffic.issued.push(contributed);
        Ok(())
    }

    fn contribute(&self, memory: &mut Memory, collective: Collective) -> Result<()> {
        let Signature { kind, count, element_bytes } = collective.signature;
        let buffer = {
            let buffers = &mut self.traffic.lock().unwrap().buffers;
            let next = buffers.len();
            *buffers.entry(collective.input.min(collective.output)).or_insert(next)
        };
        let own = Arc::new(Contribution {
            signature: format!("{kind:?} of {count} × {element_bytes} bytes in buffer {buffer}")
                .into(),
            numbers: memory.read(collective.input, self.bytes_of(collective.signature)[0])?,
        });
        self.outboxes.iter().for_each(|outbox| _ = outbox.send(own.clone()));
        self.traffic.lock().unwrap().inboxes[self.rank].waiting.push_back(own);
        Ok(())
    }

    /// As in NCCL, the collective then hangs, and only polling finds the error.
    fn fail(&self, error: u32) -> Progress {
        self.traffic.lock().unwrap().error = error;
        Progress::Blocked
    }

    fn finish(&self, memory: &mut Memory, collective: Collective) -> Result<Progress> {
        let mut traffic = self.traffic.lock().unwrap();
        let missing = || traffic.inboxes.iter().filter(|inbox| inbox.waiting.is_empty());
        if traffic.error == 0 && missing().any(|inbox| inbox.is_closed) {
            drop(traffic);
            return Ok(self.fail(REMOTE_ERROR));
        }
        if traffic.error != 0 || missing().next().is_some() {
            return Ok(Progress::Blocked);
        }
        let all = traffic.inboxes.iter_mut().filter_map(|inbox| inbox.waiting.pop_front());
        let all = Vec::from_iter(all);
        drop(traffic);

        let own = &all[self.rank].signature;
        if let Some(peer) = all.iter().position(|other| other.signature != *own) {
            let [own, other] = [own, &all[peer].signature].map(|it| String::from_utf8_lossy(it));
            let reason = format!(
                "collectives are out of order: rank {} has {own}, and rank {peer} has {other}",
                self.rank
            );
            Status::INVALID_VALUE.because(reason).report();
            return Ok(self.fail(INVALID_USAGE));
        }
        let len = self.bytes_of(collective.signature)[1];
        let result = match collective.signature.kind {
            Kind::AllGather => all.iter().flat_map(|part| &part.numbers).copied().collect(),
            Kind::AllReduce => sum(&all, 0, len),
            Kind::ReduceScatter => sum(&all, self.rank * len, len),
        };
        memory.write(collective.output, &result).map(|()| Progress::Done)
    }
}

/// Of f32 numbers. The order is not that of the CPU's ranks, as nothing may depend on it.
fn sum(all: &[Arc<Contribution>], start: usize, len: usize) -> Vec<u8> {
    let mut sums = vec![-0.0; len / 4];
    for part in all.iter().rev() {
        let numbers = part.numbers[start..start + len].as_chunks().0;
        sums.iter_mut().zip(numbers).for_each(|(sum, bytes)| *sum += f32::from_le_bytes(*bytes));
    }
    sums.into_iter().flat_map(f32::to_le_bytes).collect()
}
