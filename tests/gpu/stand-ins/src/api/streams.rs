//! Streams and events.

use std::sync::Mutex;

use super::{Out, driver_code, give, handle};
use crate::error::{Result, Status};
use crate::gpu::{Call, FIRST_STREAM};
use crate::injection::Fault;
use crate::streams::Clock;

struct Event {
    gpu: usize,
    /// Where it was last recorded, or `None` once it is destroyed.
    moment: Mutex<Option<Clock>>,
}

impl Event {
    fn moment(&self) -> Result<Clock> {
        let destroyed = || Status::INVALID_HANDLE.because("the event was destroyed");
        self.moment.lock().unwrap().clone().ok_or_else(destroyed)
    }
}

/// Asking makes nothing run.
fn query(call: &Call, moment: &Clock) -> Result<()> {
    if call.gpus.streams.has_reached(moment) { Ok(()) } else { Err(Status::NOT_READY.into()) }
}

export! {
    driver_code;

    fn cuStreamCreate(stream: Out<usize>, _: u32) {
        let Call { gpu, mut gpus } = Call::begin()?;
        give(stream, FIRST_STREAM + gpus.streams.create(gpu))
    }

    // What is queued still runs, so a fault in it is still found.
    fn cuStreamDestroy_v2(stream: usize) {
        Call::begin()?.wait_for_stream(stream).map(drop)
    }

    fn cuStreamSynchronize(stream: usize) {
        Call::begin()?.wait_for_stream(stream).map(drop)
    }

    fn cuStreamQuery(stream: usize) {
        let call = Call::begin()?;
        query(&call, &call.gpus.streams.end_of(call.stream(stream)?))
    }

    fn cuStreamWaitEvent(stream: usize, event: &Event, _: u32) {
        let mut call = Call::begin()?;
        let (stream, moment) = (call.stream(stream)?, event.moment()?);
        if !Fault::MissingWait.strikes() {
            call.gpus.streams.wait(stream, &moment);
        }
        Ok(())
    }

    fn cuEventCreate(event: Out<&Event>, _: u32) {
        give(event, handle(Event { gpu: Call::begin()?.gpu, moment: Some(Clock::default()).into() }))
    }

    fn cuEventDestroy_v2(event: &Event) {
        Call::begin()?;
        event.moment().map(|_| *event.moment.lock().unwrap() = None)
    }

    fn cuEventRecord(event: &Event, stream: usize) {
        let call = Call::begin()?;
        call.require_own(event.gpu, "event")?;
        let end = call.gpus.streams.end_of(call.stream(stream)?);
        event.moment().map(|_| *event.moment.lock().unwrap() = Some(end))
    }

    fn cuEventQuery(event: &Event) {
        query(&Call::begin()?, &event.moment()?)
    }

    fn cuEventSynchronize(event: &Event) {
        Call::begin()?.wait_for(&event.moment()?).map(drop)
    }
}
