//! Why a call, or work on a stream, has failed.

use std::ffi::CStr;

macro_rules! statuses {
    ($($name:ident = $number:literal,)*) => {
        /// `CUresult`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub enum Status {
            $($name = $number,)*
        }

        impl Status {
            pub fn name_of(number: u32) -> Option<&'static CStr> {
                let name = match number {
                    $($number => concat!("CUDA_ERROR_", stringify!($name), "\0"),)*
                    _ => return None,
                };
                CStr::from_bytes_with_nul(name.as_bytes()).ok()
            }
        }
    };
}

statuses! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    JIT_COMPILATION_DISABLED = 223,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ASSERT = 710,
    ILLEGAL_INSTRUCTION = 715,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub status: Status,
    /// What the program did wrong. A correct one may meet an error too, which then has no reason.
    pub reason: Option<String>,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Status {
    #[cold]
    pub fn because(self, reason: impl Into<String>) -> Error {
        Error { status: self, reason: Some(reason.into()) }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self { status, reason: None }
    }
}

impl Error {
    pub fn within(self, place: &str) -> Self {
        Self { reason: self.reason.map(|reason| format!("{place}: {reason}")), ..self }
    }

    pub fn report(&self) {
        if let Some(reason) = &self.reason {
            // One write, so that the lines of two ranks do not mix.
            let line = format!("stand-in: {reason}\n");
            eprint!("{line}");
        }
    }
}

/// A precondition that the manual states.
pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Status::INVALID_VALUE.because(otherwise())) }
}
