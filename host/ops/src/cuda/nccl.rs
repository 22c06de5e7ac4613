//! Collectives between GPUs, on a stream of their own so that they overlap with the computation.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::cuda::cudarc::nccl::result::{self, NcclError};
use candle_core::cuda::cudarc::nccl::sys;
use candle_core::{DType, Device, Error, Result, Tensor};

use super::address;
use crate::{Collective, Collectives, Pending};

struct Communicator(sys::ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator.
unsafe impl Send for Communicator {}
// SAFETY: collectives start one at a time, and NCCL lets another thread ask for errors meanwhile.
unsafe impl Sync for Communicator {}

/// The events before a collective and after it.
struct Underway {
    ready: CudaEvent,
    done: CudaEvent,
}

/// It lasts until the process ends, because destroying it can wait for a rank that has died.
pub struct Nccl {
    communicator: Communicator,
    starting: Mutex<()>,
    /// The oldest comes first.
    underway: Mutex<VecDeque<Arc<Underway>>>,
    computation: Arc<CudaStream>,
    traffic: Arc<CudaStream>,
    rank: usize,
    ranks: usize,
}

fn failed(error: NcclError) -> Error {
    Error::msg(format!("NCCL reports {:?}; NCCL_DEBUG=WARN makes it say more", error.0))
}

pub(super) fn version() -> i32 {
    result::get_nccl_version().unwrap_or(0)
}

/// One rank makes this, and all join with it.
pub fn invitation() -> Result<Vec<u8>> {
    Ok(result::get_uniqueid().map_err(failed)?.internal.map(|byte| byte as u8).into())
}

impl Nccl {
    pub fn join(device: &Device, invitation: &[u8], [rank, ranks]: [usize; 2]) -> Result<Self> {
        let computation = device.as_cuda_device()?.cuda_stream();
        computation.context().bind_to_thread().w()?;
        let bytes: [u8; 128] = invitation.try_into().map_err(Error::wrap)?;
        let id = sys::ncclUniqueId { internal: bytes.map(|byte| byte as _) };
        let mut handle = std::ptr::null_mut();
        // SAFETY: it writes one handle.
        unsafe { result::comm_init_rank(&mut handle, ranks as i32, id, rank as i32) }
            .map_err(failed)?;
        let traffic = computation.context().new_stream().w()?;
        Ok(Self {
            communicator: Communicator(handle),
            starting: Mutex::default(),
            underway: Mutex::default(),
            computation,
            traffic,
            rank,
            ranks,
        })
    }

    fn underway(&self) -> MutexGuard<'_, VecDeque<Arc<Underway>>> {
        self.underway.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collectives for Nccl {
    fn start(&self, collective: Collective, buffer: &Tensor) -> Result<Pending> {
        use sys::ncclDataType_t::{ncclBfloat16, ncclFloat32, ncclUint32};
        let _only_this_thread = self.starting.lock().unwrap_or_else(PoisonError::into_inner);
        let count = buffer.elem_count();
        let part = buffer.elem_count() / self.ranks;
        let whole = address(buffer)?;
        let own = address(&buffer.narrow(0, self.rank * part, part)?)?;
        let kind = match buffer.dtype() {
            DType::BF16 => ncclBfloat16,
            DType::U32 => ncclUint32,
            _ => ncclFloat32,
        };
        let sum = sys::ncclRedOp_t::ncclSum;
        let handle = self.communicator.0;
        let stream = self.traffic.cu_stream().cast();

        let ready = self.computation.record_event(None).w()?;
        self.traffic.wait(&ready).w()?;
        // SAFETY: these are NCCL's in-place forms, and `Pending` keeps the buffer until the
        // computation's stream, which frees it, has waited for them.
        unsafe {
            match collective {
                Collective::AllReduce => {
                    result::all_reduce(whole, whole, count, kind, sum, handle, stream)
                }
                Collective::ReduceScatter => {
                    result::reduce_scatter(whole, own, part, kind, sum, handle, stream)
                }
                Collective::AllGather => result::all_gather(own, whole, part, kind, handle, stream),
            }
        }
        .map_err(failed)?;
        let events = Arc::new(Underway { ready, done: self.traffic.record_event(None).w()? });
        self.underway().push_back(events.clone());
        let computation = self.computation.clone();
        let buffer = buffer.clone();
        Ok(Pending::new(move || computation.wait(&events.done).w().map(|()| drop(buffer))))
    }

    fn poll(&self) -> Result<bool> {
        let mut status = sys::ncclResult_t::ncclSuccess;
        // SAFETY: it writes one status.
        let asked = unsafe { sys::ncclCommGetAsyncError(self.communicator.0, &mut status) };
        asked.result().and(status.result()).map_err(failed)?;

        self.computation.context().bind_to_thread().w()?;
        loop {
            let Some(oldest) = self.underway().front().cloned() else { return Ok(false) };
            if !oldest.done.try_is_complete().w()? {
                return oldest.ready.try_is_complete().w();
            }
            self.underway().pop_front();
        }
    }
}
