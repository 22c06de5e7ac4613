//! The sections that follow from a model's description.

use recipec_data::Prepared;
use recipec_plan::Result;
use recipec_plan::estimate::{Disk, Execution, Graphs, Job, Memory, stated_memory};
use recipec_plan::schema::{Model, Parallel};
use recipec_plan::wording::{byte_size, grouped};
use serde_json::{Value, json};

use super::Page;

/// What an `auto` sharding is settled for, where the plan does not say.
const USUAL_DEVICE_BYTES: f64 = 80.0 * (1 << 30) as f64;

type Kind = (&'static str, fn(&Memory) -> f64);

const KINDS: [Kind; 7] = [
    ("weights", |memory| memory.weights),
    ("gradients", |memory| memory.gradients),
    ("optimizer", |memory| memory.optimizer),
    ("activations", |memory| memory.activations),
    ("scratch", |memory| memory.scratch),
    ("runtime", |memory| memory.runtime),
    ("peak", |memory| memory.peak),
];

pub(super) fn parameters(page: &mut Page, model: &Model, graphs: &Graphs) {
    let graph = &graphs.model;
    let mut parts: Vec<(&str, [u64; 2])> = Vec::new();
    for spec in graph.parameters.iter().filter(|spec| !spec.is_buffer) {
        let name = if spec.is_adapter { "adapters" } else { spec.part.name() };
        let place = parts.iter().position(|(known, _)| *known == name).unwrap_or(parts.len());
        parts.resize(parts.len().max(place + 1), (name, [0; 2]));
        let count = &mut parts[place].1[usize::from(!spec.is_trained)];
        *count = count.saturating_add(spec.elements());
    }
    let (all, trained) = graph.parameter_counts();
    page.field("parameters", all);
    page.field("trained_parameters", trained);
    let entry = |&(name, [trained, frozen]): &(&str, [u64; 2])| {
        (name.to_owned(), json!({ "trained": trained, "frozen": frozen }))
    };
    page.field("parts", parts.iter().map(entry).collect::<Value>());

    parts.extend((parts.len() > 1).then_some(("all", [trained, all - trained])));
    let mut rows = vec![["", "parameters", "trained", "frozen"].map(str::to_owned).to_vec()];
    for (name, [trained, frozen]) in parts {
        rows.push(vec![
            name.to_owned(),
            grouped(trained.saturating_add(frozen)),
            grouped(trained),
            grouped(frozen),
        ]);
    }
    page.heading("Model");
    page.table(&rows);
    let quantized =
        graph.parameters.iter().filter(|spec| spec.nf4.is_some()).map(|spec| spec.elements()).sum();
    if quantized > 0 {
        page.text(format!("{} of the frozen ones take four bits", grouped(quantized)));
        page.field("quantized_parameters", quantized);
    }
    if let Some((count, _)) = graphs.teacher.as_ref().map(|teacher| teacher.parameter_counts()) {
        page.text(format!("{} more are the teacher's", grouped(count)));
        page.field("teacher_parameters", count);
    }
    let carried = model.carried_parameters();
    if carried > 0 {
        page.text(format!(
            "{} more are never loaded, and are copied into an export",
            grouped(carried)
        ));
        page.field("carried_parameters", carried);
    }
}

/// `jobs` are on the CPU and on a GPU.
pub(super) fn memory(page: &mut Page, jobs: [Job; 2], parallel: &Parallel) -> Result<()> {
    let (stated, [cpu, gpu]) = (stated_memory(parallel)?, jobs);
    let jobs = [cpu, gpu].map(|job| job.settled(stated.unwrap_or(USUAL_DEVICE_BYTES)));
    let memories = jobs.map(|job| job.memory());
    let [cpu_bytes, gpu_bytes] =
        memories.map(|memory| KINDS.map(|(name, of)| (name, of(&memory) as u64)));
    page.field(
        "memory_bytes",
        json!({ "cpu": Value::from_iter(cpu_bytes), "gpu": Value::from_iter(gpu_bytes) }),
    );
    page.field("execution", json!({ "cpu": jobs[0].execution, "gpu": jobs[1].execution }));
    page.field("micro_batch", gpu.samples_at_once());

    let ranks = gpu.execution.ranks;
    let samples = gpu.samples_at_once();
    let devices =
        if ranks == 1 { "one device".to_owned() } else { format!("each of {ranks} devices") };
    let recomputed = if gpu.recompute { ", recomputed" } else { "" };
    page.heading(format!("Peak memory of {devices}, with a micro-batch of {samples}{recomputed}"));
    let setting = |name: &str, of: fn(Execution) -> String| {
        vec![
            name.to_owned(),
            of(jobs[0].execution).to_lowercase(),
            of(jobs[1].execution).to_lowercase(),
        ]
    };
    let size = |(name, of): Kind| {
        vec![name.to_owned(), byte_size(of(&memories[0])), byte_size(of(&memories[1]))]
    };
    let mut rows = vec![
        ["", "CPU", "GPU"].map(str::to_owned).to_vec(),
        setting("precision", |own| format!("{:?}", own.precision)),
    ];
    rows.extend((ranks > 1).then(|| setting("shard", |own| format!("{:?}", own.shard))));
    rows.extend(KINDS.map(size));
    page.table(&rows);
    stated
        .and_then(|available| gpu.misfit(available))
        .map_or(Ok(()), |problem| Err(problem.at("parallel.memory").into()))
}

/// `run` comes with its steps.
pub(super) fn disk(page: &mut Page, each: Disk, run: Option<(&Prepared, u64)>) {
    let each = each.checkpoint();
    page.heading("Disk");
    page.text(format!("{} for a checkpoint", byte_size(each)));
    page.field("checkpoint_bytes", each as u64);
    if let Some((Prepared { plan, dataset, .. }, steps)) = run {
        let most = Disk::most_at_once(plan, dataset.validates(), 0, [0, steps]);
        page.text(format!("{} at most, for {most} at once", byte_size(most as f64 * each)));
        page.field("disk_bytes", (most as f64 * each) as u64);
    }
}
