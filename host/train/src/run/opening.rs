//! From a plan to a rank that is ready for its next step.

use std::cell::LazyCell;

use recipec_data::Prepared;
use recipec_ops::Backend;
use recipec_plan::estimate::{Execution, Graphs, Job, Load};
use recipec_plan::rate::{RateCurve, total_steps};
use recipec_plan::schema::{DeviceCount, Shard};
use recipec_plan::wording::byte_size;
use recipec_plan::{Code, Plan, Problem, Problems, Result};
use recipec_store::{digest, files, layout};

use super::features::remember_features;
use super::referencing::{complete_reference, starting_model};
use super::resuming::resume;
use super::{Observer, Run, RunOptions};
use crate::checkpoint::Checkpoint;
use crate::devices::{Machine, Unit};
use crate::engine::Engine;
use crate::objective;
use crate::position::Position;
use crate::profile::Profile;
use crate::ranks::Team;
use crate::rehearsal::require_disk;
use crate::run_folder::{RunFolder, require_same_run};
use crate::saved::load_latest;
use crate::{Devices, Place, Trainer};

/// Within this, the estimate cannot rule a plan out, so the user may try it.
const ESTIMATE_ERROR: f64 = 0.15;

/// A rank that has done what it can do alone, and has met the others.
pub(super) struct Arrival {
    pub team: Team,
    unit: Unit,
    /// Before this rank took any.
    available_bytes: Option<u64>,
    backend: Backend,
    folder: Option<RunFolder>,
    remarks: Problems,
}

/// Refuses a plan that the device of `place` cannot hold, before anything is downloaded or written.
pub fn check_fit(prepared: &Prepared, devices: &Devices, place: &Place) -> Result<()> {
    fitting_unit(prepared, devices, place, &mut Problems::default()).map(drop)
}

fn job_on<'a>(
    unit: &Unit,
    (plan, graphs): (&'a Plan, &'a Graphs),
    ranks: usize,
    heaviest: &'a dyn Fn(usize) -> Load,
) -> Job<'a> {
    let on_gpu = matches!(unit, Unit::Gpu(..));
    Job::of_plan(plan, graphs, on_gpu, heaviest).on_ranks(ranks)
}

/// With the memory that it has available.
fn fitting_unit(
    Prepared { plan, dataset, .. }: &Prepared,
    devices: &Devices,
    place: &Place,
    remarks: &mut Problems,
) -> Result<(Unit, Option<u64>)> {
    let (machine, ranks) = (Machine::survey(), place.ranks);
    if ranks == 1 {
        // It tells why further GPUs stay idle.
        machine.ranks_to_start(devices, remarks)?;
    }
    let unit = machine.unit_of(devices, place, remarks)?;
    if let DeviceCount::Exactly(count) = plan.parallel.devices
        && count != ranks
    {
        let message = format!("the plan's device count is {count}, and it runs on {ranks}");
        remarks.push(Problem::note(Code::UnsupportedDevice, message).at("parallel.devices"));
    }
    let available_bytes = unit.available_bytes(place.local_ranks)?;
    if let Some(available) = available_bytes.map(|bytes| bytes as f64) {
        let graphs = Graphs::of(plan);
        let heaviest = dataset.heaviest(&plan.train);
        let job = job_on(&unit, (plan, &graphs), ranks, &heaviest);
        let may_fit = job.memory().peak <= available * (1.0 + ESTIMATE_ERROR);
        let misfit =
            job.misfit(available).map(|problem| with_other_users(problem, &unit, available));
        remarks
            .extend(misfit.map(|problem| if may_fit { problem.into_warning() } else { problem }));
    }
    remarks.require(Some((unit, available_bytes)))
}

fn with_other_users(mut problem: Problem, unit: &Unit, free: f64) -> Problem {
    /// More than the driver and a context take.
    const NOTICEABLE_BYTES: f64 = (1_u64 << 30) as f64;
    if let Unit::Gpu(number, gpu) = unit
        && gpu.memory_bytes as f64 - free > NOTICEABLE_BYTES
    {
        problem.message += &format!(
            "\nGPU {number} has {} in all; `nvidia-smi` shows which processes hold the rest",
            byte_size(gpu.memory_bytes as f64)
        );
    }
    problem
}

/// Free memory changes from day to day, and shardings round differently. So `auto` stays what it
/// came to before, for as long as that fits.
fn settled(job: Job, available: f64, earlier: Option<Execution>) -> Execution {
    let Execution { ranks, shard, precision } = job.execution;
    let may_stay = |earlier: &Execution| {
        (ranks, shard, precision) == (earlier.ranks, Shard::Auto, earlier.precision)
            && Job { execution: *earlier, ..job }.memory().peak <= available
    };
    earlier.filter(may_stay).unwrap_or_else(|| job.settled(available).execution)
}

impl Arrival {
    pub fn new(prepared: &Prepared, options: &RunOptions) -> Result<Self> {
        let plan = &prepared.plan;
        let RunOptions { place, hardware, out, .. } = options;
        let mut remarks = Problems::default();
        let (unit, available_bytes) =
            fitting_unit(prepared, &hardware.devices, place, &mut remarks)?;
        if place.rank == 0 {
            let last = total_steps(&plan.train, prepared.dataset.samples_per_epoch());
            require_disk(prepared, out, last.min(options.stop_after.unwrap_or(last)))?;
        }
        let backend = unit.open_checked(plan, hardware.kernels, &mut remarks)?;
        prepared.inputs.fetch(options.environment)?;
        let folder = (place.rank == 0).then(|| RunFolder::claim(out, plan)).transpose()?;

        let settings = (
            env!("CARGO_PKG_VERSION"),
            options.stop_after,
            hardware.kernels,
            backend.device().is_cpu(),
        );
        let fingerprint = digest::of_bytes(format!("{settings:?}{}", plan.to_text()).as_bytes());
        let team = Team::join(
            place,
            out,
            &fingerprint,
            plan.parallel.stall_seconds,
            options.report.clone(),
        )?;
        Ok(Self { team, unit, available_bytes, backend, folder, remarks })
    }

    pub fn open<'a>(
        self,
        prepared: &'a Prepared,
        options: &'a RunOptions,
        observer: &'a dyn Observer,
    ) -> Result<Run<'a>> {
        let Self { team, unit, available_bytes, backend, folder, remarks } = self;
        let (plan, environment) = (&prepared.plan, options.environment);
        let mut problems = Problems::default();
        problems.extend(team.exchange(remarks)?.into_iter().flatten());
        let latest = team.decided_by_first(|| {
            load_latest(options.out, &mut problems, |checkpoint| {
                require_same_run(&checkpoint.plan()?, plan, checkpoint.folder())?;
                checkpoint.verify(|| team.progress()).map(|()| files::name_of(checkpoint.folder()))
            })
        })?;
        let checkpoints = options.out.join(layout::CHECKPOINTS);
        let latest = latest.map(|name| Checkpoint::open(&checkpoints.join(name))).transpose()?;

        let graphs = Graphs::of(plan);
        let heaviest = LazyCell::new(|| prepared.dataset.heaviest(&plan.train));
        let heaviest = |samples| heaviest(samples);
        let least = team.exchange(available_bytes)?.into_iter().flatten().min();
        let execution = settled(
            job_on(&unit, (plan, &graphs), options.place.ranks, &heaviest),
            least.map_or(f64::INFINITY, |bytes| bytes as f64),
            latest.as_ref().map(Checkpoint::execution),
        );
        let profile = options.is_profiled.then(Profile::default);
        let backend =
            profile.iter().fold(backend, |backend, profile| backend.timed(&profile.timings));
        let engine = Engine::joined(backend, &unit, team.clone(), execution)?;

        let total_steps = total_steps(&plan.train, prepared.dataset.samples_per_epoch());
        let start = Position::start(RateCurve::new(&plan.optimizer, total_steps));
        let position = latest.as_ref().map_or(start, Checkpoint::position);
        let (reference, untrained) = complete_reference(
            prepared,
            options,
            (&engine, folder.as_ref()),
            (position, total_steps),
        )?;
        let untrained = untrained.filter(|_| latest.is_none());
        let objective = objective::open(prepared, &engine, reference, environment)?;
        let (position, mut model) = match (latest, untrained) {
            (Some(checkpoint), _) => {
                resume(checkpoint, prepared, options, (&engine, &*objective), &mut problems)?
            }
            (None, Some(model)) => (start, model),
            (None, None) => (start, starting_model(prepared, &engine, environment)?),
        };
        remember_features(&mut model, prepared, environment.cache, total_steps);
        let trainer = Trainer::new(plan, model, objective);
        problems.iter().for_each(|problem| observer.problem(problem));
        Ok(Run {
            prepared,
            options,
            observer,
            team,
            unit,
            folder,
            trainer,
            position,
            total_steps,
            saved_step: position.step,
            bad_places: Default::default(),
            profile,
        })
    }
}
