//! The C functions, each with the preconditions of its manual.

use crate::error::{Result, Status};

/// Exports functions whose bodies return a `Result`. `$code` gives the library's number for a failure.
macro_rules! export {
    ($code:path; $(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            crate::api::answer(stringify!($name), $code, || $body)
        }
    )*};
}

mod cublas;
mod cublas_lt;
mod curand;
mod devices;
mod launches;
mod matrices;
mod memory;
mod nccl;
mod runtime;
mod streams;

fn answer(name: &str, code: fn(Status) -> u32, body: impl FnOnce() -> Result<()>) -> u32 {
    let Err(error) = body() else { return 0 };
    let error = error.within(name);
    error.report();
    code(error.status)
}

fn driver_code(status: Status) -> u32 {
    status as u32
}

/// Where a function leaves a result.
type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

fn give<T>(out: Out<T>, value: T) -> Result<()> {
    out.write(value);
    Ok(())
}

/// Objects are never freed, so that a handle stays safe to follow.
fn handle<T>(object: T) -> &'static T {
    Box::leak(Box::new(object))
}

/// What the linker puts in the place of each function that the program imports and never calls.
#[unsafe(no_mangle)]
extern "C" fn stand_in_lacks_this() -> ! {
    Status::NOT_SUPPORTED.because("a function that is not written yet was called").report();
    std::process::abort()
}
