//! Each kind of strictness, on a program that deserves it and on one that does not.

use crate::error::Result;
use crate::memory::{Access, Memory};
use crate::ptx::{Geometry, Kernel};
use crate::streams::{Progress, Streams};

const THREADS: usize = 64;

/// Runs `body` in two warps. `%r0` is the thread's number, `%rd0` points at its word of the
/// result, and `%r1` at its word of shared memory.
fn run(body: &str) -> Result<Vec<u32>> {
    let module = format!(
        ".extern .shared .align 16 .b8 memory[];\n\
         .visible .entry test(.param .u64 out) {{
             mov.u32 %r0, %tid.x;
             ld.param.u64 %rd0, [out];
             mad.wide.u32 %rd0, %r0, 4, %rd0;
             mad.lo.s32 %r1, %r0, 4, memory;
             {body}
             ret;
         }}"
    );
    let kernel = Kernel::load(&module, "test", &mut |_| unreachable!())?;
    let (mut memory, mut streams) = (Memory::default(), Streams::default());
    let (out, stream) = (memory.reserve(), streams.create(0));
    let geometry =
        Geometry { grid: [1; 3], block: [THREADS as u32, 1, 1], shared_bytes: 4 * THREADS };
    let work = move |memory: &mut Memory| {
        memory.allocate(out, 4 * THREADS)?;
        kernel.run(&geometry, &out.to_le_bytes(), memory).map(|()| Progress::Done)
    };
    streams.push(stream, Box::new(work));
    streams.want(&streams.end_of(stream));
    streams.advance(&mut memory).map_err(|(_, error)| error)?;
    let bytes = memory.read(out, 4 * THREADS)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
}

#[test]
fn a_faulty_kernel_is_told_what_it_did() {
    for (body, told) in [
        ("st.global.u32 [%rd0+4], 1;", "Write of 4 bytes at 256 is out of bounds of 256"),
        ("ld.global.u32 %r2, [%rd0+-4];", "where nothing is allocated"),
        ("ld.global.v2.u32 {%r2, %r3}, [%rd0];", "is not aligned"),
        ("st.shared.u32 [%r1+4], 1;", "out of bounds of 256 in Shared memory"),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 ret; bar.sync 0;", "not all threads reach a barrier"),
        ("setp.eq.u32 %p0, %r0, 5; @%p0 ret; shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1;", "take part"),
        ("frobnicate.b32 %r2, %r0;", "frobnicate.b32 %r2, %r0: the interpreter lacks"),
    ] {
        let reason = run(body).unwrap_err().reason.unwrap();
        assert!(reason.contains(told), "{body}: {reason}");
    }
}

#[test]
fn what_is_read_too_early_is_nan() {
    let exchange = |barrier| {
        run(&format!(
            "st.shared.u32 [%r1], %r0; {barrier}
             xor.b32 %r1, %r1, 128; ld.shared.u32 %r2, [%r1]; st.global.u32 [%rd0], %r2;"
        ))
    };
    assert!(exchange("bar.sync 0;").unwrap().into_iter().eq((32..64).chain(0..32)));
    assert!(f32::from_bits(exchange("").unwrap()[0]).is_nan());

    let fetch = |wait| {
        run(&format!(
            "st.global.u32 [%rd0], 7; cp.async.ca.shared.global [%r1], [%rd0], 4, 4; {wait}
             ld.shared.u32 %r2, [%r1]; st.global.u32 [%rd0], %r2;"
        ))
    };
    assert_eq!(fetch("cp.async.wait_all;").unwrap(), [7; THREADS]);
    assert_eq!(fetch("").unwrap(), [u32::MAX; THREADS]);
    assert_eq!(run("").unwrap(), [u32::MAX; THREADS]);
}

#[test]
fn lanes_meet_again_after_a_branch_that_is_laid_out_last() {
    let found = run("mov.u32 %r2, %r0; setp.eq.u32 %p0, %r0, 3; @%p0 bra RARE;
         BACK: shfl.sync.bfly.b32 %r2, %r2, 1, 31, -1; st.global.u32 [%rd0], %r2; ret;
         RARE: mov.u32 %r2, 99; bra.uni BACK;");
    assert_eq!(found.unwrap()[..5], [1, 0, 99, 2, 5]);
}

/// One stream allocates and then frees, and another reads in between.
fn share(waits_to_read: bool, waits_to_free: bool) -> Result<()> {
    let (mut memory, mut streams) = (Memory::default(), Streams::default());
    let (address, owner, reader) = (memory.reserve(), streams.create(0), streams.create(0));
    let task = |work: fn(&mut Memory, u64) -> Result<()>| {
        Box::new(move |memory: &mut Memory| work(memory, address).map(|()| Progress::Done))
    };
    streams.push(owner, task(|memory, address| memory.allocate(address, 4)));
    assert!(!streams.advance(&mut memory).unwrap(), "nobody waits for it yet");
    // The order in which the work happens to run is a sound one.
    let mut finish = |streams: &mut Streams, stream| {
        streams.want(&streams.end_of(stream));
        streams.advance(&mut memory).map(drop).map_err(|(_, error)| error)
    };
    finish(&mut streams, owner)?;
    if waits_to_read {
        streams.wait(reader, &streams.end_of(owner));
    }
    streams.push(reader, task(|memory, at| memory.bytes(at, 4, Access::Read).map(drop)));
    finish(&mut streams, reader)?;
    if waits_to_free {
        streams.wait(owner, &streams.end_of(reader));
    }
    streams.push(owner, task(Memory::free));
    finish(&mut streams, owner)
}

#[test]
fn a_missing_wait_and_an_early_free_are_races() {
    share(true, true).unwrap();
    assert!(share(false, true).unwrap_err().reason.unwrap().contains("Read by stream 1 races"));
    assert!(share(true, false).unwrap_err().reason.unwrap().contains("Write by stream 0 races"));
}
