//! `STAND_IN_FAULT="FAULT GPU KERNEL COUNT"` makes one thing go wrong on that GPU, at the first
//! chance from that kernel's COUNTth launch on.

use std::env;
use std::sync::{LazyLock, Mutex};

use crate::machine::MACHINE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    // Mistakes of the program, which the stand-ins have to catch.
    /// The kernel's first pointer is 16 bytes too far on.
    OutOfBounds,
    /// The next wait of one stream for another is left out.
    MissingWait,
    /// The next product's `ldb` is too large by one.
    LeadingDimension,
    /// The next two collectives change places.
    CollectiveOrder,

    // Failures of the machine, which the program has to explain.
    /// The kernel never ends.
    Hang,
    /// The next collective never ends, and NCCL has an asynchronous error.
    Link,
    /// Another process takes all memory that is free.
    OutOfMemory,
}

struct Injection {
    fault: Fault,
    gpu: usize,
    kernel: String,
    launches_left: u64,
}

static INJECTION: LazyLock<Mutex<Option<Injection>>> =
    LazyLock::new(|| env::var("STAND_IN_FAULT").ok().map(|text| parse(&text)).into());

fn parse(text: &str) -> Injection {
    let [fault, gpu, kernel, count] = Vec::from_iter(text.split(' '))[..] else {
        panic!("STAND_IN_FAULT is not `FAULT GPU KERNEL COUNT`")
    };
    let fault = match fault {
        "out-of-bounds" => Fault::OutOfBounds,
        "missing-wait" => Fault::MissingWait,
        "leading-dimension" => Fault::LeadingDimension,
        "collective-order" => Fault::CollectiveOrder,
        "hang" => Fault::Hang,
        "link" => Fault::Link,
        "out-of-memory" => Fault::OutOfMemory,
        _ => panic!("STAND_IN_FAULT names no fault"),
    };
    Injection {
        fault,
        gpu: gpu.parse().expect("the GPU in STAND_IN_FAULT"),
        kernel: kernel.to_owned(),
        launches_left: count.parse().expect("the count in STAND_IN_FAULT"),
    }
}

pub fn count_launch(gpu: usize, kernel: &str) {
    if let Some(injection) = INJECTION.lock().unwrap().as_mut()
        && (injection.gpu, &*injection.kernel) == (MACHINE.visible[gpu], kernel)
    {
        injection.launches_left = injection.launches_left.saturating_sub(1);
    }
}

impl Fault {
    /// True at most once.
    pub fn strikes(self) -> bool {
        let is_due = |own: &mut Injection| own.fault == self && own.launches_left == 0;
        INJECTION.lock().unwrap().take_if(is_due).is_some()
    }
}
