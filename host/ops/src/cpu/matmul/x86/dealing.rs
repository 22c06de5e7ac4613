//! Shares a product's few long tasks, so that all threads end together and none falls asleep.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rayon::prelude::*;

/// Hands out a task's pieces, step by step. Cores differ in speed, so any thread may take some.
#[repr(align(128))]
pub(super) struct Progress {
    steps: usize,
    /// Of each step.
    pieces: usize,
    begun: AtomicUsize,
    ended: AtomicUsize,
}

/// It has ended when it is dropped, even by a panic.
pub(super) struct Piece<'a> {
    progress: &'a Progress,
    pub step: usize,
    pub index: usize,
}

impl Progress {
    pub fn new(steps: usize, pieces: usize) -> Self {
        Self { steps, pieces, begun: AtomicUsize::new(0), ended: AtomicUsize::new(0) }
    }

    pub fn take(&self) -> Option<Piece<'_>> {
        let number = self.begun.fetch_add(1, Relaxed);
        let (step, index) = (number / self.pieces, number % self.pieces);
        (step < self.steps).then(|| Piece { progress: self, step, index })
    }

    fn wants_help(&self) -> bool {
        let begun = self.begun.load(Relaxed);
        begun == 0 || (self.pieces > 1 && begun < self.steps * self.pieces)
    }

    /// Awake, because waking a thread would delay this op and the next.
    fn wait_for(&self, steps: usize) {
        while self.ended.load(Acquire) < steps * self.pieces {
            std::thread::yield_now();
        }
    }
}

impl Piece<'_> {
    pub fn wait_for_earlier_steps(&self) {
        self.progress.wait_for(self.step);
    }
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        self.progress.ended.fetch_add(1, Release);
    }
}

/// Each thread works through its own tasks, and then helps with the others', from their last.
/// `work` gets how many the thread has had, and the task. It takes its pieces until none is left,
/// and must not use the pool.
pub(super) fn work_through(tasks: &[Progress], threads: usize, work: impl Fn(usize, usize) + Sync) {
    if threads == 1 {
        return (0..tasks.len()).for_each(|task| work(task, task));
    }
    (0..threads).into_par_iter().with_max_len(1).for_each(|thread| {
        let own = share(tasks.len(), 1, thread, threads);
        let others = (own.end..tasks.len()).chain(0..own.start).rev();
        let wanted = own.chain(others).filter(|&task| tasks[task].wants_help());
        wanted.enumerate().for_each(|(turn, task)| work(turn, task));
        tasks.iter().for_each(|task| task.wait_for(task.steps));
    });
}

/// One of `count` nearly equal parts of `0..len`, cut at multiples of `unit`.
pub(super) fn share(len: usize, unit: usize, index: usize, count: usize) -> Range<usize> {
    let edge = |index: usize| (len.div_ceil(unit) * index / count * unit).min(len);
    edge(index)..edge(index + 1)
}
