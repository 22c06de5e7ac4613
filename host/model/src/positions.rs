//! What rotary and relative positions make of a batch's rows.

use std::f64::consts::TAU;

use recipec_ops::{Reach, Rotation};
use recipec_plan::schema::{Positions, RopeScaling};

use crate::rows::Rows;

pub(crate) fn place(mut rows: Rows, positions: &Positions, head_dim: usize, reach: Reach) -> Rows {
    match *positions {
        Positions::Learned { .. } => {}
        Positions::Rope { base, scaling, .. } => {
            let half = head_dim / 2;
            let plain = (0..half).map(|pair| base.powf(-(pair as f64) / half as f64));
            let frequencies: Vec<_> =
                plain.map(|frequency| scaled(frequency, scaling) as f32).collect();
            rows.rotation = Some(Rotation::new(&rows.positions, &frequencies));
        }
        Positions::Relative { buckets, max_distance } => {
            let longest =
                rows.sequences.iter().map(|sequence| sequence.keys.len()).max().unwrap_or(1) as i64;
            let bucket = |offset: i64| match reach {
                Reach::Everything => {
                    let after = if offset > 0 { buckets / 2 } else { 0 };
                    after + bucket_of(offset.unsigned_abs() as usize, buckets / 2, max_distance)
                }
                Reach::Causal { .. } => bucket_of((-offset).max(0) as usize, buckets, max_distance),
            };
            rows.buckets = (1 - longest..longest).map(|offset| bucket(offset) as u32).collect();
        }
    }
    rows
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
