//! Streams, as queues that run only when, and as far as, someone waits for them.

use std::collections::VecDeque;

use crate::error::{Error, Result};
use crate::memory::{Accessor, Memory};

/// A stream's `count`th task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub stream: usize,
    pub count: u64,
}

/// A vector clock: for each stream, how many of its tasks come before this moment.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn follows(&self, position: Position) -> bool {
        self.0.get(position.stream).is_some_and(|&count| count >= position.count)
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }
}

pub enum Progress {
    Done,
    /// It is tried again later.
    Blocked,
}

pub type Work = Box<dyn FnMut(&mut Memory) -> Result<Progress> + Send>;

struct Task {
    clock: Clock,
    work: Work,
}

struct Stream {
    gpu: usize,
    queue: VecDeque<Task>,
    /// After all that it has been given.
    clock: Clock,
    done: u64,
    wanted: u64,
}

#[derive(Default)]
pub struct Streams {
    all: Vec<Stream>,
    /// What the host has waited for. All that it queues from now on comes after that.
    pub host: Clock,
}

impl Streams {
    pub fn create(&mut self, gpu: usize) -> usize {
        let clock = Clock(vec![0; self.all.len() + 1]);
        self.all.push(Stream { gpu, queue: VecDeque::new(), clock, done: 0, wanted: 0 });
        self.all.len() - 1
    }

    pub fn gpu_of(&self, stream: usize) -> Option<usize> {
        self.all.get(stream).map(|stream| stream.gpu)
    }

    pub fn end_of(&self, stream: usize) -> Clock {
        self.all[stream].clock.clone()
    }

    pub fn end_of_gpu(&self, gpu: usize) -> Clock {
        let mut end = Clock::default();
        self.all.iter().filter(|stream| stream.gpu == gpu).for_each(|own| end.join(&own.clock));
        end
    }

    pub fn wait(&mut self, stream: usize, moment: &Clock) {
        self.all[stream].clock.join(moment);
    }

    pub fn push(&mut self, number: usize, work: Work) {
        let stream = &mut self.all[number];
        stream.clock.join(&self.host);
        stream.clock.0[number] += 1;
        stream.queue.push_back(Task { clock: stream.clock.clone(), work });
    }

    pub fn want(&mut self, moment: &Clock) {
        for (stream, &count) in self.all.iter_mut().zip(&moment.0) {
            stream.wanted = stream.wanted.max(count);
        }
    }

    pub fn has_reached(&self, moment: &Clock) -> bool {
        self.all.iter().zip(&moment.0).all(|(stream, &count)| stream.done >= count)
    }

    fn is_ready(&self, number: usize) -> bool {
        let stream = &self.all[number];
        let is_met =
            |(other, &count): (usize, &u64)| other == number || self.all[other].done >= count;
        stream.done < stream.wanted && stream.queue[0].clock.0.iter().enumerate().all(is_met)
    }

    /// Runs one task, and says whether there was any. A fault comes with its GPU.
    pub fn advance(&mut self, memory: &mut Memory) -> std::result::Result<bool, (usize, Error)> {
        for number in (0..self.all.len()).rev() {
            if !self.is_ready(number) {
                continue;
            }
            let stream = &mut self.all[number];
            let (gpu, task) = (stream.gpu, &mut stream.queue[0]);
            let position = Position { stream: number, count: stream.done + 1 };
            memory.accessor = Accessor { gpu, position, clock: task.clock.clone() };
            match (task.work)(memory) {
                Ok(Progress::Blocked) => {}
                Ok(Progress::Done) => {
                    stream.queue.pop_front();
                    stream.done += 1;
                    return Ok(true);
                }
                Err(error) => {
                    self.halt(gpu);
                    return Err((gpu, error));
                }
            }
        }
        Ok(false)
    }

    /// Nothing runs after a fault.
    fn halt(&mut self, gpu: usize) {
        for stream in self.all.iter_mut().filter(|stream| stream.gpu == gpu) {
            stream
                .queue
                .iter_mut()
                .for_each(|task| task.work = Box::new(|_| Ok(Progress::Blocked)));
        }
    }
}
