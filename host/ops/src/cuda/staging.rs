//! Uploads through pinned memory. A copy from ordinary memory may wait for the GPU's queue.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, PinnedHostSlice, result};
use candle_core::{Result, Tensor, WithDType};

use super::address;

const SMALLEST_BYTES: usize = 1 << 16;
/// Beyond this, the host waits for a buffer: it is far enough ahead of the GPU.
const BUFFERS_OF_A_SIZE: usize = 32;
const BYTES_OF_A_SIZE: usize = 1 << 28;

/// Buffers, with the end of each one's last copy. The longest unused comes first.
#[derive(Default)]
pub(super) struct Staging(Vec<(PinnedHostSlice<u8>, CudaEvent)>);

impl Staging {
    pub fn upload<T: WithDType>(
        &mut self,
        values: &[T],
        target: &Tensor,
        stream: &CudaStream,
    ) -> Result<()> {
        let (context, bytes) = (stream.context(), size_of_val(values));
        let size = bytes.next_power_of_two().max(SMALLEST_BYTES);
        context.bind_to_thread().w()?;
        let mut fitting = (0..self.0.len()).filter(|&place| self.0[place].0.len() == size);
        let (oldest, others) = (fitting.next(), fitting.count());
        let are_enough = others + 1 >= (BYTES_OF_A_SIZE / size).clamp(2, BUFFERS_OF_A_SIZE);
        let (mut buffer, copied) =
            match oldest.filter(|&place| are_enough || self.0[place].1.is_complete()) {
                Some(place) => self.0.remove(place),
                // SAFETY: only bytes that were written are read.
                None => (unsafe { context.alloc_pinned(size) }.w()?, context.new_event(None).w()?),
            };
        copied.synchronize().w()?;
        let staged = &mut buffer.as_mut_slice().w()?[..bytes];
        // SAFETY: numbers have no padding, `target` has their size, and the buffer is left alone
        // until `copied` has happened.
        unsafe {
            staged.copy_from_slice(std::slice::from_raw_parts(values.as_ptr().cast(), bytes));
            result::memcpy_htod_async(address(target)? as u64, staged, stream.cu_stream()).w()?;
        }
        copied.record(stream).w()?;
        self.0.push((buffer, copied));
        Ok(())
    }
}
