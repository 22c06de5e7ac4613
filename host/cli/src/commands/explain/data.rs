//! The sections that follow from a plan's data.

use std::collections::BTreeMap;

use recipec_data::{HeldOut, Ledger, Passage, Prepared, Preview};
use recipec_plan::Result;
use recipec_plan::estimate::{Arithmetic, Load};
use recipec_plan::rate::total_steps;
use recipec_plan::wording::{counted, grouped};
use serde_json::{Value, json};

use super::Page;

const RANKS: [(&str, f64); 5] =
    [("min", 0.0), ("median", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn account(page: &mut Page, ledger: &Ledger) {
    let Ledger { found, train, validation, test, left_out, unread } = ledger;
    if *found == 0 {
        return;
    }
    page.text(format!(
        "{} found = {} trained + {} held out + {} left out",
        counted(*found, "record"),
        grouped(*train),
        grouped(validation + test),
        grouped(left_out.values().sum())
    ));
    for (reason, count) in left_out {
        page.text(format!("  {} left out: {reason}", grouped(*count)));
    }
    for (field, count) in unread {
        page.text(format!("  not read in {}: {field}", counted(*count, "record")));
    }
}

pub(super) fn lengths(page: &mut Page, Prepared { plan, dataset, .. }: &Prepared) {
    let mut counts = BTreeMap::new();
    let mut read = Load::default();
    let mut cut = 0;
    let mut lost = 0;
    for (extent, count) in dataset.extents() {
        *counts.entry(extent.load.length() + extent.lost).or_insert(0) += count;
        read = [read, extent.load.times(count)].into_iter().sum();
        cut += u64::from(extent.lost > 0) * count;
        lost += extent.lost * count;
    }
    let samples: u64 = counts.values().sum();
    let length_at = |share: f64| {
        let rank = (share * samples as f64).ceil() as u64;
        let mut seen = 0;
        let reached = counts.iter().find(|(_, count)| {
            seen += **count;
            seen >= rank
        });
        reached.map_or(0, |(length, _)| *length)
    };
    let lengths = RANKS.map(|(name, share)| (name, length_at(share)));
    let [validation, test] =
        [HeldOut::Validation, HeldOut::Test].map(|part| dataset.held_out_samples(part));
    let skipped: u64 = plan.skipped.iter().map(|kind| kind.count).sum();

    page.heading(match plan.data.scan_samples {
        Some(tried) => format!("Data, judged by up to {} records of each source", grouped(tried)),
        None => "Data".to_owned(),
    });
    let train = counted(samples, "sample");
    let [held, tested] = [validation, test].map(grouped);
    page.text(format!("{train} for training, {held} for validation and {tested} for test"));
    page.text(format!(
        "{} tokens in an epoch, of which {} are supervised",
        grouped(read.length()),
        percent(read.supervised, read.length())
    ));
    page.text(format!(
        "lengths: {}",
        lengths.map(|(name, length)| format!("{name} {}", grouped(length))).join(", ")
    ));
    page.text(match cut {
        0 => format!("nothing is lost at a `seq_len` of {}", plan.data.seq_len),
        _ => format!(
            "a `seq_len` of {} cuts {} samples ({}), which lose {} tokens ({} of all)",
            plan.data.seq_len,
            grouped(cut),
            percent(cut, samples),
            grouped(lost),
            percent(lost, lost + read.length())
        ),
    });
    account(page, dataset.ledger());
    let data = json!({
        "samples": { "train": samples, "validation": validation, "test": test },
        "tokens": read.length(),
        "supervised_tokens": read.supervised,
        "lengths": Value::from_iter(lengths),
        "truncated_samples": cut,
        "lost_tokens": lost,
        "skipped_records": skipped,
        "ledger": dataset.ledger(),
    });
    page.field("data", data);
}

/// Returns the run's steps and FLOPs.
pub(super) fn run(page: &mut Page, Prepared { plan, dataset, .. }: &Prepared) -> (u64, f64) {
    let steps = total_steps(&plan.train, dataset.samples_per_epoch());
    let epochs = dataset.samples_in_run(&plan.train) as f64 / dataset.samples_per_epoch() as f64;
    let rates = Arithmetic::of(plan);
    let mut flops = 0.0;
    let mut tokens = 0.0;
    for (extent, count) in dataset.extents() {
        flops += count as f64 * rates.for_record(extent.load, epochs);
        tokens += epochs * (count * extent.load.length()) as f64;
    }
    page.heading("Run");
    page.text(format!(
        "{} of {}, {epochs:.2} epochs",
        counted(steps, "step"),
        counted(plan.train.global_batch as u64, "sample")
    ));
    page.text(format!("{} tokens, {flops:.2e} FLOPs", grouped(tokens.round() as u64)));
    page.field("total_steps", steps);
    page.field("epochs", epochs);
    page.field("tokens", tokens.round() as u64);
    page.field("flops", flops);
    (steps, flops)
}

pub(super) fn sample(page: &mut Page, Prepared { plan, dataset, .. }: &Prepared) -> Result<()> {
    let mut previews = dataset.first_samples().map(|sample| dataset.preview_of(plan, &sample?));
    show(page, "sample", "The first sample", previews.next().transpose()?.unwrap_or_default());
    if plan.preference().is_some_and(|settings| settings.loss.is_paired()) {
        show(
            page,
            "rejected_sample",
            "Its other side",
            previews.next().transpose()?.unwrap_or_default(),
        );
    }
    Ok(())
}

fn show(page: &mut Page, field: &str, title: &str, preview: Preview) {
    page.field(field, json!(preview));
    let preview = preview.shortened();
    page.heading(format!(
        "{title}{}: {} tokens, of which the {} within ⟦ ⟧ are supervised",
        preview.verdict.map_or(String::new(), |verdict| format!(", {verdict}")),
        preview.tokens,
        preview.supervised_tokens
    ));
    preview.source.iter().for_each(|source| page.text(format!("source: {source}")));
    let marked = |Passage { text, supervised }: &Passage| match supervised {
        true => format!("⟦{text}⟧"),
        false => text.clone(),
    };
    page.text(String::from_iter(preview.passages.iter().map(marked)));
}
