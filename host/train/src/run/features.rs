//! Decides whether a run keeps its frozen image encoder's features in the cache.

use recipec_data::Prepared;
use recipec_ops::{Isa, Op};
use recipec_plan::identity;
use recipec_store::{Area, Blobs, Cache};

use crate::rehearsal::spare_disk;
use crate::replica::Replica;

/// Raise it whenever the same pictures would give other bits.
const CACHE_VERSION: u32 = 2;

/// A GPU computes them about as fast as they could be read.
pub(super) fn remember_features(
    model: &mut Replica,
    prepared: &Prepared,
    cache: &Cache,
    last_step: u64,
) {
    let (Prepared { plan, dataset, .. }, engine) = (prepared, &model.state.engine);
    let repeats = dataset.samples_in_run(&plan.train) > dataset.samples_per_epoch();
    if !(repeats && engine.backend.device().is_cpu() && engine.backend.is_tuned(Op::Linear)) {
        return;
    }
    model.network.remember_features(|| {
        let kernels =
            (env!("CARGO_PKG_VERSION"), CACHE_VERSION, Isa::in_use(), engine.backend.dtype());
        let room =
            (spare_disk(prepared, cache.root(), last_step) / 2, engine.execution.ranks as u64);
        Blobs::open(
            cache,
            Area::Features,
            &format!("{kernels:?}{}", identity::of_start(plan)),
            room,
        )
    });
}
