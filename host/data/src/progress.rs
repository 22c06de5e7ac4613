//! Reports on work that may take a while.

/// One task at a time, measured in bytes.
pub trait Progress: Send + Sync {
    fn begin(&self, task: &str, total_bytes: u64);
    fn advance(&self, bytes: u64);
    fn end(&self);
}

pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}

/// Ends its task when dropped, so that an error leaves no bar behind.
pub(crate) struct Task<'a>(&'a dyn Progress);

impl<'a> Task<'a> {
    pub fn begin(progress: &'a dyn Progress, name: &str, total_bytes: u64) -> Self {
        progress.begin(name, total_bytes);
        Self(progress)
    }

    pub fn advance(&self, bytes: u64) {
        self.0.advance(bytes);
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}
