//! How long the arithmetic takes, at an assumed share of a device's speed.

use recipec_plan::schema::{DeviceCount, Parallel, Train};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Result};
use recipec_train::{LocalDevice, local_device};
use serde_json::json;

use super::Page;
use crate::training_display::clock;

/// NVIDIA's figures for dense bf16 products with f32 sums, in TFLOP/s. A longer name comes first.
const GPUS: [(&str, f64); 12] = [
    ("b200", 2250.0),
    ("h200", 989.0),
    ("h100pcie", 756.0),
    ("h100", 989.0),
    ("a100", 312.0),
    ("l40s", 362.0),
    ("l40", 181.0),
    ("l4", 121.0),
    ("a10", 125.0),
    ("rtx5090", 210.0),
    ("rtx4090", 165.0),
    ("rtx3090", 71.0),
];
const GPU_SHARE: f64 = 0.35;
const CPU_SHARE: f64 = 0.7;

fn gpu_in(name: &str, is_whole: bool) -> Option<(&'static str, f64)> {
    let name = name.to_lowercase().replace([' ', '-', '_'], "");
    GPUS.into_iter().find(|(known, _)| if is_whole { name == *known } else { name.contains(known) })
}

/// `flops` are those of `what`, without recomputation.
pub(super) fn duration(
    page: &mut Page,
    (what, flops): (&str, f64),
    (train, parallel): (&Train, &Parallel),
    gpu: Option<&str>,
) -> Result<()> {
    let devices = if let DeviceCount::Exactly(count) = parallel.devices { count } else { 1 };
    let on_gpus = |(name, peak): (&str, f64)| {
        let share = 100.0 * GPU_SHARE;
        let assumed =
            format!("{share}% of its {peak} TFLOP/s in bf16; no run on a GPU has been timed");
        (format!("{devices} × {name}"), devices as f64 * GPU_SHARE * peak * 1e12, assumed)
    };
    let names = || listed(GPUS.map(|(name, _)| name));
    page.heading("Time");
    let (device, rate, assumed) = match gpu {
        Some(name) => on_gpus(gpu_in(name, true).ok_or_else(|| {
            Problem::error(Code::InvalidValue, format!("the speed of `{name}` is not known"))
                .at("--gpu")
                .hint(format!(
                    "name the nearest, as in `--gpu h100`: {}",
                    GPUS.map(|it| it.0).join(", ")
                ))
        })?),
        None => match local_device()? {
            LocalDevice::Cpu(peak) => {
                let share = 100.0 * CPU_SHARE;
                let assumed = format!(
                    "{share}% of the {:.0} GFLOP/s that a product has just reached",
                    peak / 1e9
                );
                ("this machine's CPU".to_owned(), CPU_SHARE * peak, assumed)
            }
            LocalDevice::Gpu(name) if let Some(known) = gpu_in(&name, false) => on_gpus(known),
            LocalDevice::Gpu(name) => {
                page.text(format!("the speed of {name} is not known; `--gpu` takes {}", names()));
                return Ok(());
            }
        },
    };
    let seconds = flops * if train.recompute { 4.0 / 3.0 } else { 1.0 } / rate;
    page.text(format!("about {} for {what} on {device}", clock(seconds)));
    page.text(format!("assuming {assumed}"));
    page.field(
        "duration",
        json!({ "seconds": seconds, "of": what, "device": device, "assumes": assumed }),
    );
    Ok(())
}
