//! One kernel, as `KERNEL` in `gpu/kernels/entry.cuh` defines it.

use std::ffi::c_void;
use std::sync::Arc;

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaFunction, CudaModule, CudaStream, result, sys};

use super::{address, trace};
use crate::gpu::{Argument, Launch};

/// What a kernel gets without asking.
const USUAL_SHARED_BYTES: u32 = 48 << 10;

pub(super) struct Kernel {
    function: CudaFunction,
    /// The kind of each parameter.
    signature: Vec<u8>,
    number: u64,
    shared_limit: u32,
}

impl Kernel {
    pub fn load(module: &Arc<CudaModule>, name: &str, stream: &Arc<CudaStream>) -> Result<Self> {
        let signature = module.get_global(&format!("{name}_signature"), stream).w()?;
        Ok(Self {
            function: module.load_function(name).w()?,
            signature: stream.clone_dtoh(&signature).w()?,
            number: trace::number_for(name),
            shared_limit: USUAL_SHARED_BYTES,
        })
    }

    pub fn launch(
        &mut self,
        launch: &Launch,
        last_started: u64,
        stream: &CudaStream,
    ) -> Result<()> {
        let Launch { blocks: [across, down], threads, shared_bytes, arguments, .. } = *launch;
        self.require_fitting(arguments)?;
        if shared_bytes > self.shared_limit {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            self.function.set_attribute(limit, shared_bytes as i32).w()?;
            self.shared_limit = shared_bytes;
        }

        let mut words = vec![last_started, self.number];
        for argument in arguments {
            words.push(argument.word(|tensor| Ok(address(tensor)? as u64))?);
        }
        let first = words.as_mut_ptr();
        let mut pointers = [0, 1, 2].map(|word| first.wrapping_add(word).cast::<c_void>());
        // SAFETY: the arguments fit the signature, and the stand-ins check the kernels' accesses.
        unsafe {
            result::launch_kernel(
                self.function.cu_function(),
                (across, down, 1),
                (threads, 1, 1),
                shared_bytes,
                stream.cu_stream(),
                &mut pointers,
            )
        }
        .w()
    }

    fn require_fitting(&self, arguments: &[Argument]) -> Result<()> {
        if arguments.len() != self.signature.len() {
            candle_core::bail!(
                "it takes {} arguments, not {}",
                self.signature.len(),
                arguments.len()
            );
        }
        match arguments.iter().zip(&self.signature).position(|(given, &kind)| !given.fits(kind)) {
            Some(index) => candle_core::bail!("argument {} has the wrong type", index + 1),
            None => Ok(()),
        }
    }
}
