//! Runs a product's few long tasks, without letting a thread fall asleep.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;

/// Counts a task as ended even if it panics.
struct Ending<'a>(&'a AtomicUsize);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// A thread that is done first waits awake, because waking it would delay this op and the next.
/// So `task` must not use the pool.
pub(super) fn for_each_task(count: usize, task: impl Fn(usize) + Sync) {
    let [begun, ended] = [0, 0].map(AtomicUsize::new);
    (0..count).into_par_iter().with_max_len(1).for_each(|number| {
        begun.fetch_add(1, Relaxed);
        let ending = Ending(&ended);
        task(number);
        drop(ending);
        while begun.load(Relaxed) == count && ended.load(Relaxed) < count {
            std::thread::yield_now();
        }
    });
}
