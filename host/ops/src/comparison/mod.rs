//! Compares a backend's ops with their portable forms on the CPU. The property tests, the check
//! at start-up and `recipec doctor` all use it.

mod draw;
mod exercise;
mod experts;
mod losses;
mod optimizers;
mod sequences;

use candle_core::{DType, Device, Result, Tensor};

use crate::{Backend, Need, Op, is_out_of_memory};

const F32_TOLERANCE: f64 = 2e-5;
/// Kernels may round in other places than the portable form, each by up to 2⁻⁸.
const BF16_TOLERANCE: f64 = 1e-2;
/// Some true results are zero and hold only noise, so each tensor is allowed this share of what
/// all the op's results together are.
const NOISE_SHARE: f64 = 0.05;
/// One wrong number would drown in a large tensor's norm, so the worst one counts too.
const WORST_NUMBER_FACTOR: f64 = 4.0;

/// The Euclidean norm, and the largest size.
fn sizes(numbers: impl Iterator<Item = f32>) -> [f64; 2] {
    let (squares, largest) = numbers
        .map(f64::from)
        .fold((0.0, 0.0), |(squares, largest), x| (squares + x * x, x.abs().max(largest)));
    [f64::sqrt(squares), largest]
}

fn numbers(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// The largest error in any result of the op, as a share of what is allowed: up to 1 agrees.
pub fn disagreement(backend: &Backend, need: &Need, rows: usize, seed: u64) -> Result<f64> {
    let reference = Backend::portable(Device::Cpu, backend.dtype());
    let expected = exercise::exercise(&reference, need, rows, seed)?;
    let found = exercise::exercise(backend, need, rows, seed)?;
    let form = |tensor: &Tensor| (tensor.dims().to_vec(), tensor.dtype());
    if !found.iter().map(form).eq(expected.iter().map(form)) {
        return Ok(f64::INFINITY);
    }
    let all = expected.iter().map(numbers).collect::<Result<Vec<_>>>()?;
    let [overall_norm, overall_largest] = sizes(all.iter().flatten().copied());
    let mut worst = 0.0;
    for (found, expected) in found.iter().zip(&all) {
        // These gradients are in f32, but are sums over gradients that were rounded on the way.
        let is_gradient = [Op::HeadLoss, Op::Experts].contains(&Op::of(need)) && found.rank() >= 2;
        let is_rough = (if is_gradient { backend.dtype() } else { found.dtype() }) == DType::BF16;
        let tolerance = if is_rough { BF16_TOLERANCE } else { F32_TOLERANCE };
        let [norm, largest] = sizes(expected.iter().copied());
        let [error, largest_error] =
            sizes(numbers(found)?.iter().zip(expected).map(|(a, b)| a - b));
        if !error.is_finite() {
            return Ok(f64::INFINITY);
        }
        let of_norm = error / (norm + NOISE_SHARE * overall_norm);
        let of_largest = largest_error / (largest + NOISE_SHARE * overall_largest);
        worst = f64::max(worst, of_norm.max(of_largest / WORST_NUMBER_FACTOR) / tolerance);
    }
    Ok(worst)
}

/// What a check found for one op.
#[derive(Clone, Debug)]
pub struct Finding {
    pub need: Need,
    pub form: Form,
    /// Of the form that will run, as a share of what is allowed.
    pub disagreement: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    Tuned,
    /// As was asked for.
    Portable,
    /// The tuned kernels do not cover it, for this reason.
    Uncovered(String),
    /// The tuned kernel failed the check, in this way.
    Replaced(String),
}

impl Finding {
    pub fn agrees(&self) -> bool {
        self.disagreement <= 1.0
    }
}

/// Checks each op on the backend's device, and gives up any tuned kernel that is wrong.
pub fn check(backend: &mut Backend, needs: &[Need]) -> Result<Vec<Finding>> {
    let measure = |backend: &Backend, need: &Need| disagreement(backend, need, need.rows(), 0);
    let (mut faults, mut agreed) = (Vec::new(), Vec::new());
    for need in needs.iter().filter(|need| backend.is_tuned(Op::of(need))) {
        match measure(backend, need) {
            Ok(share) if share <= 1.0 => agreed.push((need, share)),
            Ok(share) => faults
                .push((Op::of(need), format!("its error is {share:.1} times what is allowed"))),
            // Neither a full device nor one that has faulted can go on with another form.
            Err(error) if is_out_of_memory(&error) || backend.device().synchronize().is_err() => {
                return Err(error);
            }
            Err(error) => faults.push((Op::of(need), error.to_string())),
        }
    }
    faults.iter().for_each(|(op, _)| backend.use_portable(*op));
    let finding = |need: &Need| {
        let op = Op::of(need);
        let form = match faults.iter().find(|(faulty, _)| *faulty == op) {
            Some((_, fault)) => Form::Replaced(fault.clone()),
            None if !backend.is_tuned(op) => Form::Portable,
            None => backend.kernels(op).lacks(need).map_or(Form::Tuned, Form::Uncovered),
        };
        let known = agreed.iter().find(|(other, _)| *other == need && backend.is_tuned(op));
        let disagreement = known.map_or_else(|| measure(backend, need), |(_, share)| Ok(*share))?;
        Ok(Finding { need: *need, form, disagreement })
    };
    needs.iter().map(finding).collect()
}
