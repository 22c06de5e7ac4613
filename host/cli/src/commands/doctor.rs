//! `doctor`.

use recipec_plan::wording::byte_size;
use recipec_plan::{Code, Problem, Result};
use recipec_train::doctor::{ExaminedDevice, KernelCheck, examine};
use serde_json::json;

use crate::arguments::Doctor;
use crate::console::Console;

pub fn doctor(arguments: &Doctor, console: &Console) -> Result<()> {
    let found = console.reporting(|problems| examine(&arguments.devices, problems))?;
    let mut lines = vec![format!("recipec {}", env!("CARGO_PKG_VERSION"))];
    lines.extend(found.libraries.iter().map(|(name, version)| format!("{name} {version}")));
    lines.extend(found.no_gpu.iter().map(|reason| format!("no GPU: {reason}")));
    lines.extend(found.devices.iter().flat_map(describe));
    console.result(&lines.join("\n"), &json!(found))?;

    let checks = || found.devices.iter().flat_map(|device| &device.checks);
    match checks().filter(|check| !check.passed).count() {
        0 => Ok(()),
        failed => Err(Problem::error(
            Code::KernelMismatch,
            format!("{failed} of {} checks failed", checks().count()),
        )
        .hint("`run` replaces a tuned kernel that fails; please report this, with the output above")
        .into()),
    }
}

fn describe(device: &ExaminedDevice) -> Vec<String> {
    let ExaminedDevice { device, name, capability, memory_bytes, free_bytes, checks } = device;
    let capability = capability.map(|[major, minor]| format!("compute capability {major}.{minor}"));
    let memory = memory_bytes.map(|bytes| byte_size(bytes as f64));
    let free = free_bytes.map(|bytes| format!("{} free", byte_size(bytes as f64)));
    let facts = [Some(name.clone()), capability, memory, free];
    let title = format!("\n{device}: {}", Vec::from_iter(facts.into_iter().flatten()).join(", "));
    let heading = format!(
        "  {:<53}error, as a share of what is allowed",
        "against the portable form on the CPU"
    );
    let row =
        |KernelCheck { op, precision, passed, disagreement, portable_because }: &KernelCheck| {
            let precision = format!("{precision:?}").to_lowercase();
            let verdict = if *passed { "ok" } else { "FAILED" };
            let remark = portable_because.as_ref().map(|reason| format!("  portable: {reason}"));
            format!(
                "  {precision:<5}{op:<48}{disagreement:.3}  {verdict}{}",
                remark.unwrap_or_default()
            )
        };
    [title, heading].into_iter().chain(checks.iter().map(row)).collect()
}
