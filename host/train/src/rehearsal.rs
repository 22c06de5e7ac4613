//! Finds out before the first step whether the run will be able to save.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use recipec_data::{Prepared, read_plan};
use recipec_plan::estimate::Disk;
use recipec_plan::wording::{byte_size, counted};
use recipec_plan::{Code, Problem, Result, identity};
use recipec_store::files::{self, IoContext, TEMPORARY_PREFIX};
use recipec_store::layout;
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;

use crate::snapshot::small_files;

fn free_bytes(path: &Path) -> Option<f64> {
    // Some network file systems report no size at all.
    let disk = path
        .ancestors()
        .find_map(|folder| statvfs(folder).ok())
        .filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail as f64 * disk.f_frsize as f64)
}

/// What the disk of `path` would have left, if the checkpoints up to step `last` went there too.
pub(crate) fn spare_disk(Prepared { plan, dataset, .. }: &Prepared, path: &Path, last: u64) -> u64 {
    let count = Disk::most_at_once(plan, dataset.validates(), 0, [0, last]);
    let needed = count as f64 * Disk::of(&plan.model, &plan.optimizer).checkpoint();
    (free_bytes(path).unwrap_or(f64::INFINITY) - needed) as u64
}

/// Refuses a run to step `last` whose checkpoints the disk of `out` cannot hold.
pub(crate) fn require_disk(
    Prepared { plan, dataset, .. }: &Prepared,
    out: &Path,
    last: u64,
) -> Result<()> {
    let saved = layout::saved_steps(out)?;
    let present = saved.iter().filter(|(_, folder)| !layout::is_kept(folder)).count() as u64;
    let done = saved.first().map_or(0, |(step, _)| *step);
    let out = files::resolved(out)?;
    let Some(free) = free_bytes(&out).filter(|_| done < last) else { return Ok(()) };
    let each = Disk::of(&plan.model, &plan.optimizer).checkpoint();
    let more = Disk::most_at_once(plan, dataset.validates(), present, [done, last]) - present;
    if more as f64 * each <= free {
        return Ok(());
    }
    let message = format!(
        "the run needs room for {} of {}, and the disk has {} free",
        counted(more, "more checkpoint"),
        byte_size(each),
        byte_size(free)
    );
    let hint = match (present + (free / each) as u64)
        .saturating_sub(1 + u64::from(plan.checkpoint.keep_best))
    {
        keep @ 1.. if free >= each => {
            format!("keep fewer with `--set checkpoint.keep={keep}`, or choose another `--out`")
        }
        _ => "free some space, or choose another `--out`".to_owned(),
    };
    Err(Problem::error(Code::DiskFull, message).at(out.display()).hint(hint).into())
}

/// Saves a checkpoint whose tensors only take up their room, reads its plan back, and removes it.
pub(crate) fn rehearse_saving(prepared: &Prepared, run: &Path) -> Result<()> {
    let folder = run.join(layout::CHECKPOINTS).join(format!("{TEMPORARY_PREFIX}rehearsal"));
    let Disk { weights, optimizer } = Disk::of(&prepared.plan.model, &prepared.plan.optimizer);
    files::create_folder_atomically(&folder, |staging| {
        for (name, text) in small_files(prepared, &folder)? {
            fs::write(staging.join(name), text).or_cannot("save a checkpoint", run)?;
        }
        [(layout::WEIGHTS, weights), (layout::OPTIMIZER, optimizer)].into_iter().try_for_each(
            |(name, bytes)| reserve(&staging.join(name), bytes).or_cannot("save a checkpoint", run),
        )
    })?;
    let read = read_plan(&folder.join(layout::PLAN));
    files::remove_folder_atomically(&folder)?;
    let changes = identity::differences(&prepared.plan, &read?);
    let message = format!("a saved plan reads back otherwise:\n{}", changes.join("\n"));
    let problem = Problem::error(Code::Internal, message).hint("please report this, with the plan");
    if changes.is_empty() { Ok(()) } else { Err(problem.into()) }
}

/// It meets quotas and limits on a file's size, as writing would.
fn reserve(path: &Path, bytes: u64) -> io::Result<()> {
    let file = File::create(path)?;
    match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => file.set_len(bytes),
        reserved => Ok(reserved?),
    }
}
