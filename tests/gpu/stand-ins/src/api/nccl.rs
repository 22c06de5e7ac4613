//! NCCL.

use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, process};

use super::{Out, give, handle};
use crate::communicator::{Collective, Communicator, INVALID_USAGE, Kind, Signature};
use crate::error::{Result, Status, require};
use crate::gpu::Call;

const VERSION: i32 = 22_800;
const F32: u32 = 7;
const BF16: u32 = 9;
const U32: u32 = 3;
const SUM: u32 = 0;

fn nccl_code(status: Status) -> u32 {
    const UNHANDLED_CUDA_ERROR: u32 = 1;
    const INVALID_ARGUMENT: u32 = 4;
    match status {
        Status::INVALID_VALUE => INVALID_ARGUMENT,
        Status::NOT_SUPPORTED => INVALID_USAGE,
        _ => UNHANDLED_CUDA_ERROR,
    }
}

/// The start of the sockets' paths.
#[repr(C)]
struct UniqueId([u8; 128]);

fn start(
    communicator: &'static Communicator,
    kind: Kind,
    [input, output]: [u64; 2],
    count: usize,
    number_kind: u32,
    reduction: u32,
    stream: usize,
) -> Result<()> {
    let mut call = Call::begin()?;
    call.require_own(communicator.gpu, "communicator")?;
    let element_bytes = match (number_kind, kind, reduction) {
        (F32, _, SUM) | (U32, Kind::AllGather, _) => 4,
        (BF16, Kind::AllGather, _) => 2,
        other => return Err(Status::NOT_SUPPORTED.because(format!("{other:?} is not written yet"))),
    };
    let signature = Signature { kind, count, element_bytes };
    let [read, written] = communicator.bytes_of(signature).map(|len| len as u64);
    let own = (communicator.rank * count * element_bytes) as u64;
    let is_in_place = match kind {
        Kind::AllReduce => input == output,
        Kind::ReduceScatter => output == input + own,
        Kind::AllGather => input == output + own,
    };
    let are_apart = input + read <= output || output + written <= input;
    require(is_in_place || are_apart, || "the buffers overlap, but not as in place".into())?;
    communicator.start(&mut call, Collective { signature, input, output, stream })
}

export! {
    nccl_code;

    fn ncclGetVersion(version: Out<i32>) {
        give(version, VERSION)
    }

    fn ncclGetUniqueId(id: Out<UniqueId>) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let path = env::temp_dir().join(format!("nccl-{}-{}", process::id(), now.subsec_nanos()));
        let mut bytes = path.into_os_string().into_encoded_bytes();
        bytes.resize(size_of::<UniqueId>(), 0);
        give(id, UniqueId(std::array::from_fn(|index| bytes[index])))
    }

    fn ncclCommInitRank(out: Out<&Communicator>, ranks: i32, id: UniqueId, rank: i32) {
        let gpu = Call::begin()?.gpu;
        require((0..ranks).contains(&rank), || format!("there is no rank {rank} of {ranks}"))?;
        let id = String::from_utf8_lossy(&id.0);
        let joined = Communicator::join(id.trim_end_matches('\0'), gpu, [rank as _, ranks as _]);
        give(out, handle(joined.map_err(|error| Status::NOT_SUPPORTED.because(error.to_string()))?))
    }

    fn ncclCommGetAsyncError(communicator: &Communicator, error: Out<u32>) {
        give(error, communicator.error())
    }

    fn ncclAllReduce(
        input: u64, output: u64, count: usize, number_kind: u32, reduction: u32,
        communicator: &'static Communicator, stream: usize,
    ) {
        start(communicator, Kind::AllReduce, [input, output], count, number_kind, reduction, stream)
    }

    fn ncclReduceScatter(
        input: u64, output: u64, count: usize, number_kind: u32, reduction: u32,
        communicator: &'static Communicator, stream: usize,
    ) {
        let buffers = [input, output];
        start(communicator, Kind::ReduceScatter, buffers, count, number_kind, reduction, stream)
    }

    fn ncclAllGather(
        input: u64, output: u64, count: usize, number_kind: u32,
        communicator: &'static Communicator, stream: usize,
    ) {
        start(communicator, Kind::AllGather, [input, output], count, number_kind, SUM, stream)
    }
}
