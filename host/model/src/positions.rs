//! The tables of rotary and relative positions.

use std::f64::consts::TAU;

use recipec_graph::RopeTable;
use recipec_plan::schema::RopeScaling;

/// For each pair of numbers that turns. `factors` may be empty.
pub(crate) fn frequencies(table: &RopeTable, factors: &[f64]) -> Vec<f32> {
    let half = table.rotary_dim / 2;
    let plain = (0..half).map(|pair| table.base.powf(-(pair as f64) / half as f64));
    let factors = factors.iter().chain(std::iter::repeat(&1.0));
    plain
        .zip(factors)
        .map(|(frequency, factor)| (scaled(frequency, table.scaling) * factor) as f32)
        .collect()
}

/// For each offset from a query to a key in a sequence of `longest`, from the most negative.
pub(crate) fn buckets(
    longest: usize,
    is_causal: bool,
    buckets: usize,
    max_distance: usize,
) -> Vec<u32> {
    let bucket = |offset: i64| {
        if is_causal {
            return bucket_of((-offset).max(0) as usize, buckets, max_distance);
        }
        let after = if offset > 0 { buckets / 2 } else { 0 };
        after + bucket_of(offset.unsigned_abs() as usize, buckets / 2, max_distance)
    };
    (1 - longest as i64..longest as i64).map(|offset| bucket(offset) as u32).collect()
}

/// It rounds as transformers does, which decides the distances on the edge of a bucket.
fn bucket_of(distance: usize, buckets: usize, max_distance: usize) -> usize {
    let exact = buckets / 2;
    if distance < exact {
        return distance;
    }
    let share =
        (distance as f32 / exact as f32).ln() / (max_distance as f64 / exact as f64).ln() as f32;
    (exact + (share * (buckets - exact) as f32) as usize).min(buckets - 1)
}

fn scaled(frequency: f64, scaling: Option<RopeScaling>) -> f64 {
    let Some(RopeScaling { factor, shortest, longest, .. }) = scaling else { return frequency };
    let (slowest, fastest) = (TAU / longest, TAU / shortest);
    let kept = ((frequency - slowest) / (fastest - slowest)).clamp(0.0, 1.0);
    frequency * (kept + (1.0 - kept) / factor)
}
