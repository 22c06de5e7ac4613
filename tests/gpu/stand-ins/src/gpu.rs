//! The state of all GPUs, and the thread that does their work.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::thread;

use crate::error::{Result, Status};
use crate::machine::MACHINE;
use crate::memory::Memory;
use crate::streams::{Clock, Progress, Streams};

/// A GPU's primary context.
pub struct Context {
    pub users: usize,
    /// Every later call gets it.
    fault: Option<Status>,
    /// The most that this process can have.
    pub limit: usize,
    /// Counted as the calls come, since a stream reuses what it has freed.
    pub sizes: HashMap<u64, usize>,
    pub used: usize,
}

pub struct Gpus {
    pub contexts: Vec<Context>,
    pub streams: Streams,
    pub memory: Memory,
}

thread_local! {
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

static CHANGED: Condvar = Condvar::new();
static GPUS: LazyLock<Mutex<Gpus>> = LazyLock::new(|| {
    thread::spawn(work);
    let context = |_| Context {
        users: 0,
        fault: None,
        limit: MACHINE.free_bytes,
        sizes: HashMap::new(),
        used: 0,
    };
    let contexts = MACHINE.visible.iter().map(context).collect();
    Mutex::new(Gpus { contexts, streams: Streams::default(), memory: Memory::default() })
});

pub fn lock() -> MutexGuard<'static, Gpus> {
    GPUS.lock().unwrap()
}

fn work() {
    let mut gpus = lock();
    loop {
        let Gpus { contexts, streams, memory } = &mut *gpus;
        match streams.advance(memory) {
            Ok(true) => {}
            Ok(false) => {
                CHANGED.notify_all();
                gpus = CHANGED.wait(gpus).unwrap();
            }
            Err((gpu, error)) => {
                error.report();
                contexts[gpu].fault = Some(error.status);
            }
        }
    }
}

impl Gpus {
    /// Lets the streams run up to `moment`, and tries blocked work again.
    pub fn hasten(&mut self, moment: &Clock) {
        self.streams.want(moment);
        CHANGED.notify_all();
    }
}

/// A call's hold on the GPU of its thread.
pub struct Call {
    pub gpu: usize,
    pub gpus: MutexGuard<'static, Gpus>,
}

impl Call {
    pub fn begin() -> Result<Self> {
        let gpus = lock();
        let Some(gpu) = CURRENT.get().filter(|&gpu| gpus.contexts[gpu].users > 0) else {
            return Err(Status::INVALID_CONTEXT.because("this thread has no context"));
        };
        Self { gpu, gpus }.sound()
    }

    fn sound(mut self) -> Result<Self> {
        self.context().fault.map_or(Ok(self), |status| Err(status.into()))
    }

    pub fn context(&mut self) -> &mut Context {
        &mut self.gpus.contexts[self.gpu]
    }

    pub fn require_own(&self, gpu: usize, what: &str) -> Result<()> {
        let reason = || format!("the {what} is of GPU {gpu}, and this thread is on {}", self.gpu);
        if gpu == self.gpu { Ok(()) } else { Err(Status::INVALID_CONTEXT.because(reason())) }
    }

    /// The handles below `FIRST_STREAM` are CUDA's default streams.
    pub fn stream(&self, handle: usize) -> Result<usize> {
        let number = handle.wrapping_sub(FIRST_STREAM);
        let unknown = || Status::INVALID_HANDLE.because(format!("no stream {handle} was created"));
        self.require_own(self.gpus.streams.gpu_of(number).ok_or_else(unknown)?, "stream")?;
        Ok(number)
    }

    pub fn queue(
        &mut self,
        stream: usize,
        name: impl Into<String>,
        mut work: impl FnMut(&mut Memory) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (stream, name) = (self.stream(stream)?, name.into());
        let work = move |memory: &mut Memory| {
            work(memory).map(|()| Progress::Done).map_err(|error| error.within(&name))
        };
        self.gpus.streams.push(stream, Box::new(work));
        Ok(())
    }

    pub fn wait_for(mut self, moment: &Clock) -> Result<Self> {
        self.gpus.hasten(moment);
        while !self.gpus.streams.has_reached(moment) {
            self = self.sound()?;
            self.gpus = CHANGED.wait(self.gpus).unwrap();
        }
        self.gpus.streams.host.join(moment);
        Ok(self)
    }

    pub fn wait_for_stream(self, stream: usize) -> Result<Self> {
        let end = self.gpus.streams.end_of(self.stream(stream)?);
        if !self.gpus.streams.has_reached(&end) {
            crate::tally::note("wait");
        }
        self.wait_for(&end)
    }

    pub fn wait_for_gpu(self) -> Result<Self> {
        let end = self.gpus.streams.end_of_gpu(self.gpu);
        self.wait_for(&end)
    }
}

pub const FIRST_STREAM: usize = 16;
