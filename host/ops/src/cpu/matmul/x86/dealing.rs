//! Runs a product's few long tasks, so that all threads end together and none falls asleep.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;

/// Counts a task as ended even if it panics.
struct Ending<'a>(&'a AtomicUsize);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// Each thread takes the tasks of its own queue in order, and then those that others have not begun.
/// Then it waits awake, because waking it would delay this op and the next. So `run` must not use the pool.
pub(super) fn for_each_task<Task: Sync>(queues: &[Vec<Task>], run: impl Fn(&Task) + Sync) {
    let count: usize = queues.iter().map(Vec::len).sum();
    let begun = Vec::from_iter(queues.iter().map(|_| AtomicUsize::new(0)));
    let ended = AtomicUsize::new(0);
    (0..queues.len()).into_par_iter().with_max_len(1).for_each(|own| {
        for queue in (own..queues.len()).chain(0..own) {
            while let Some(task) = queues[queue].get(begun[queue].fetch_add(1, Relaxed)) {
                let _ending = Ending(&ended);
                run(task);
            }
        }
        while ended.load(Relaxed) < count {
            std::thread::yield_now();
        }
    });
}
