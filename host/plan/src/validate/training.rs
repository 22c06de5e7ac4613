//! Batches, the optimizer and the schedule.

use crate::estimate::stated_memory;
use crate::optimizer_state::Rule;
use crate::overrides::ALTERNATIVES;
use crate::parameters::ParameterSpec;
use crate::rate::{RateCurve, batch_after, samples_in};
use crate::schema::{DeviceCount, OptimizerKind, ScheduleKind};
use crate::wording::{suggestion, use_multiple};
use crate::{Code, Plan, Problem, Problems};

const HIGHEST_RATE: f64 = 10.0;

pub(super) fn check(plan: &Plan, specs: &[ParameterSpec], problems: &mut Problems) {
    check_alternatives(plan, problems);
    check_batch(plan, problems);
    check_optimizer(plan, problems);
    check_groups(plan, specs, problems);
    problems.extend(idle_setting(plan, specs));
    problems.recover(stated_memory(&plan.parallel));
}

fn idle_setting(plan: &Plan, specs: &[ParameterSpec]) -> Option<Problem> {
    let (model, optimizer) = (&plan.model, &plan.optimizer);
    let is_muon = optimizer.kind == OptimizerKind::Muon;
    let (at, message, hint) = if model.quantize.is_some() && model.lora.is_none() {
        (
            "model.quantize",
            "4-bit weights cannot be trained",
            "train adapters beside them, with `--set lora_rank=16`",
        )
    } else if model.quantize.is_some()
        && specs.iter().all(|spec| spec.is_trained || !spec.is_projection)
    {
        ("model.quantize", "no projection is frozen, so none is quantized", "leave `freeze` out")
    } else if optimizer.momentum.is_some() && !is_muon {
        (
            "optimizer.momentum",
            "only Muon has this momentum",
            "AdamW's is the first of `optimizer.betas`",
        )
    } else if is_muon && specs.iter().all(|spec| Rule::of(optimizer, spec) != Some(Rule::Muon)) {
        ("optimizer.kind", "no matrix inside a layer is trained, so Muon has none", "use `adamw`")
    } else {
        return None;
    };
    Some(Problem::error(Code::NoEffect, message).at(at).hint(hint))
}

fn check_alternatives(plan: &Plan, problems: &mut Problems) {
    let (train, schedule) = (&plan.train, &plan.optimizer.schedule);
    let both_given = [
        train.steps.is_some() && train.epochs.is_some(),
        schedule.warmup_steps.is_some() && schedule.warmup_ratio.is_some(),
        schedule.min_lr.is_some() && schedule.min_lr_ratio.is_some(),
    ];
    for ((section, [one, other]), _) in ALTERNATIVES.iter().zip(both_given).filter(|pair| pair.1) {
        let message = format!("`{one}` and `{other}` are alternatives, and both are set");
        problems.push(Problem::error(Code::Conflict, message).at(section).hint("make one null"));
    }
    if train.steps.is_none() && train.epochs.is_none() {
        let message = "the run has no length: `train.steps` and `train.epochs` are both unset";
        problems
            .push(Problem::error(Code::MissingKey, message).at("train").hint("set one of them"));
    }
}

fn check_batch(plan: &Plan, problems: &mut Problems) {
    let full = plan.train.global_batch;
    if let Some(ramp) = plan
        .train
        .rampup
        .filter(|ramp| ramp.start >= full || !(full - ramp.start).is_multiple_of(ramp.increment))
    {
        let message = format!(
            "a batch of {} does not grow to {full} in steps of {}",
            ramp.start, ramp.increment
        );
        let problem = Problem::error(Code::NotDivisible, message).at("train.rampup");
        problems
            .push(problem.hint("start below `train.global_batch`, by a multiple of `increment`"));
    }
    if let Some(last) =
        plan.train.steps.map(|steps| batch_after(&plan.train, samples_in(&plan.train, steps - 1)))
        && last < full as u64
    {
        let problem = Problem::warning(
            Code::NoEffect,
            format!("the run ends at a batch of {last}, and never reaches {full}"),
        );
        problems.push(problem.at("train.rampup.samples").hint("lower it, or train for longer"));
    }
    let DeviceCount::Exactly(devices) = plan.parallel.devices else { return };
    let global = plan.train.global_batch;
    let micro = plan.train.micro_batch;
    if !global.is_multiple_of(micro * devices) {
        let smaller =
            (1..micro.min(global)).rev().find(|size| global.is_multiple_of(size * devices));
        let smaller =
            smaller.map(|size| format!(", or keep it with `--set train.micro_batch={size}`"));
        let message = format!(
            "{global} is not divisible by `train.micro_batch` × `parallel.devices`, {micro} × {devices}"
        );
        problems.push(
            Problem::error(Code::NotDivisible, message)
                .at("train.global_batch")
                .hint(use_multiple(global, micro * devices) + &smaller.unwrap_or_default()),
        );
    }
}

fn check_optimizer(plan: &Plan, problems: &mut Problems) {
    let optimizer = &plan.optimizer;
    for (index, beta) in optimizer.betas.iter().enumerate() {
        if !(0.0..1.0).contains(beta) {
            problems.push(
                Problem::error(Code::InvalidValue, format!("{beta} is out of range"))
                    .at(format!("optimizer.betas[{index}]"))
                    .hint("use a number from 0 to below 1"),
            );
        }
    }
    check_steps_stay_finite(plan, problems);
    let schedule = &optimizer.schedule;
    if let Some(minimum) = schedule.min_lr.filter(|&minimum| minimum > 0.0) {
        let at = "optimizer.schedule.min_lr";
        if minimum > optimizer.lr {
            let message =
                format!("the minimum {minimum} is above `optimizer.lr`, {}", optimizer.lr);
            let hint = "lower it, or set `optimizer.schedule.min_lr_ratio`, which follows the peak";
            problems.push(Problem::error(Code::Conflict, message).at(at).hint(hint));
        } else if schedule.kind == ScheduleKind::Constant && schedule.constant_steps == 0 {
            let message = format!("a constant rate never falls to the minimum {minimum}");
            let hint = "choose another `optimizer.schedule.kind`";
            problems.push(Problem::warning(Code::NoEffect, message).at(at).hint(hint));
        }
    }
    // A length in epochs is checked once the data has been counted.
    if let Some(steps) = plan.train.steps {
        RateCurve::new(optimizer, steps).check(problems);
    }
}

/// AdamW moves a weight by about the rate, and multiplies it by 1 − rate × decay.
fn check_steps_stay_finite(plan: &Plan, problems: &mut Problems) {
    let optimizer = &plan.optimizer;
    let usual = ("optimizer".to_owned(), 1.0, optimizer.weight_decay);
    let groups = optimizer.groups.iter().enumerate().map(|(index, group)| {
        let decay = group.weight_decay.unwrap_or(optimizer.weight_decay);
        (format!("optimizer.groups[{index}]"), group.lr_scale, decay)
    });
    for (at, scale, decay) in [usual].into_iter().chain(groups) {
        let rate = optimizer.lr * scale;
        let (field, message) = if rate > HIGHEST_RATE {
            let field = if at == "optimizer" { "lr" } else { "lr_scale" };
            (field, format!("a rate of {rate:e} would wipe out the weights in one step"))
        } else if rate * decay > 1.0 {
            let message = format!(
                "a decay of {decay} at a rate of {rate:e} would flip the weights' signs in each step"
            );
            ("weight_decay", message)
        } else {
            continue;
        };
        let hint = "rates are usually from 1e-5 to 1e-2, and decays from 0 to 0.1";
        problems.push(
            Problem::error(Code::InvalidValue, message).at(format!("{at}.{field}")).hint(hint),
        );
        return;
    }
}

fn check_groups(plan: &Plan, specs: &[ParameterSpec], problems: &mut Problems) {
    let (all, frozen): (Vec<_>, Vec<_>) = specs.iter().partition(|spec| spec.is_trained);
    let mut unclaimed: Vec<_> = all.iter().collect();
    for (index, group) in plan.optimizer.groups.iter().enumerate() {
        let pattern = &group.parameters;
        let before = unclaimed.len();
        unclaimed.retain(|spec| !spec.matches(pattern));
        if unclaimed.len() < before {
            continue;
        }
        let problem = if all.iter().any(|spec| spec.matches(pattern)) {
            Problem::error(Code::NoEffect, format!("earlier groups take all of `{pattern}`"))
                .hint("put the narrower group first")
        } else if frozen.iter().any(|spec| spec.matches(pattern)) {
            Problem::error(
                Code::NoEffect,
                format!("`{pattern}` is frozen, so its rate has no effect"),
            )
            .hint("leave it out of `freeze`; `--set freeze=[]` trains everything")
        } else {
            Problem::error(
                Code::UnknownReference,
                format!("no trained parameter matches `{pattern}`"),
            )
            .hint(suggestion(pattern, all.iter().map(|spec| &spec.name)))
        };
        problems.push(problem.at(format!("optimizer.groups[{index}].parameters")));
    }
    // Adapters that match nothing are the cause, and are reported as such.
    let lacks_adapters = plan.model.lora.is_some() && !all.iter().any(|spec| spec.is_adapter);
    if !lacks_adapters && all.iter().all(|spec| spec.lr_scale_and_decay(&plan.optimizer).0 == 0.0) {
        problems.push(
            Problem::error(Code::ZeroRate, "every parameter is frozen or has an `lr_scale` of 0")
                .at(if all.iter().any(|spec| spec.is_trained) {
                    "optimizer.groups"
                } else {
                    "model.frozen"
                })
                .hint("leave some part of the model to train"),
        );
    }
}
