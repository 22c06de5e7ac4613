//! Schedules and splits, against values worked out from NeMo's and Megatron's formulas.

use recipec_plan::rate::RateCurve;
use recipec_plan::split::Split;
use serde_json::{Value, json};

fn assert_rates(schedule: Value, total_steps: u64, expected: &[f64]) {
    let optimizer = serde_json::from_value(json!({ "lr": 1.0, "schedule": schedule })).unwrap();
    let curve = RateCurve::new(&optimizer, total_steps);
    for (step, expected) in (1..).zip(expected) {
        assert!(
            (curve.at(step) - expected).abs() < 1e-4,
            "{schedule}, step {step}: {}",
            curve.at(step)
        );
    }
}

#[test]
fn schedules() {
    assert_rates(json!({ "warmup_steps": 3 }), 5, &[0.25, 0.5, 0.75, 1.0, 1.0, 1.0]);
    let cosine = json!({ "kind": "cosine", "warmup_steps": 1, "min_lr": 0.2 });
    assert_rates(cosine, 5, &[0.5, 1.0, 0.8828, 0.6, 0.3172, 0.2, 0.2]);
    let with_tail =
        json!({ "kind": "cosine", "warmup_steps": 2, "constant_steps": 2, "min_lr_ratio": 0.1 });
    assert_rates(with_tail, 6, &[0.0, 0.5, 1.0, 0.55, 0.1, 0.1]);
    assert_rates(json!({ "kind": "linear" }), 4, &[1.0, 0.75, 0.5, 0.25, 0.0, 0.0]);
    let inverse_sqrt = json!({ "kind": "inverse_sqrt", "warmup_ratio": 0.15, "min_lr": 0.6 });
    assert_rates(
        inverse_sqrt,
        10,
        &[0.3333, 0.6667, 1.0, 0.8660, 0.7746, 0.5_f64.sqrt(), 0.6547, 0.6124, 0.6],
    );
}

#[test]
fn splits_round_ties_to_even() {
    assert_eq!(Split::parse("90,5,5").unwrap().ranges(1000), [0..900, 900..950, 950..1000]);
    assert_eq!(Split::parse("0.5, 0.5").unwrap().ranges(5), [0..2, 2..5, 5..5]);
    assert_eq!(Split::parse("1,0,1").unwrap().ranges(7), [0..4, 4..4, 4..7]);
    for text in ["", "0,1", "1,-1", "1,2,3,4", "nan", "inf"] {
        assert!(Split::parse(text).is_err(), "{text}");
    }
}
