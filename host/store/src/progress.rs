//! Reports on work that may take a while.

#[derive(Clone, Copy, Debug)]
pub enum Amount {
    Bytes(u64),
    Records(u64),
}

/// One task at a time.
pub trait Progress: Send + Sync {
    fn begin(&self, task: &str, total: Amount);
    fn advance(&self, done: u64);
    fn end(&self);
}

pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: Amount) {}
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}

/// Ends its task when dropped, so that an error leaves no bar behind.
pub struct Task<'a>(&'a dyn Progress);

impl<'a> Task<'a> {
    pub fn begin(progress: &'a dyn Progress, name: &str, total_bytes: u64) -> Self {
        progress.begin(name, Amount::Bytes(total_bytes));
        Self(progress)
    }

    pub fn of_records(progress: &'a dyn Progress, name: &str, total: u64) -> Self {
        progress.begin(name, Amount::Records(total));
        Self(progress)
    }

    pub fn advance(&self, done: u64) {
        self.0.advance(done);
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}
