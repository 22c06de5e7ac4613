//! cuBLASLt: products in bf16 with a bias or GELU. It has no algorithm for a batch of one row, so
//! that the way without it is taken too.

use std::collections::HashMap;
use std::sync::Mutex;

use super::cublas::blas_code;
use super::matrices::{BF16, COMPUTE_32F, F32, Matrix, Operand, product};
use super::{Out, give};
use crate::error::{Result, require};
use crate::gpu::Call;
use crate::memory::Access;
use crate::tally;

const ALGORITHM: u64 = 0xa160;
const WORKSPACE_BYTES: usize = 512;

/// Each attribute's number and size.
const BATCH_COUNT: (u32, usize) = (5, 4);
const BATCH_STRIDE: (u32, usize) = (6, 8);
const TRANSA: (u32, usize) = (3, 4);
const EPILOGUE: (u32, usize) = (7, 4);
const BIAS: (u32, usize) = (8, 8);
const BIAS_STRIDE: (u32, usize) = (10, 8);
const AUX: (u32, usize) = (11, 8);
const AUX_LEADING: (u32, usize) = (12, 8);
const MOST_WORKSPACE: (u32, usize) = (1, 8);
const REDUCTIONS: (u32, usize) = (3, 4);
const ALIGNMENTS: [(u32, usize); 4] = [(5, 4), (6, 4), (7, 4), (8, 4)];

#[derive(Default)]
struct Descriptor {
    /// Of a layout: its rows, its columns and its leading dimension.
    dims: [i32; 3],
    attributes: Mutex<HashMap<u32, u64>>,
}

#[repr(C)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    state: u32,
    rest: [u32; 5],
}

impl Descriptor {
    fn set(&self, known: &[(u32, usize)], name: u32, value: *const u8, size: usize) -> Result<()> {
        require(known.contains(&(name, size)), || format!("no attribute {name} has {size} bytes"))?;
        let mut bytes = [0; 8];
        // SAFETY: the caller gives that many bytes.
        unsafe { value.copy_to(bytes.as_mut_ptr(), size) };
        self.attributes.lock().unwrap().insert(name, u64::from_le_bytes(bytes));
        Ok(())
    }

    fn get(&self, (name, _): (u32, usize)) -> Option<u64> {
        self.attributes.lock().unwrap().get(&name).copied()
    }

    fn matrix(&self, name: char, address: u64, operation: u32, alignment: u64) -> Result<Matrix> {
        let ([rows, columns, leading], stride) = (self.dims, self.get(BATCH_STRIDE).unwrap_or(0));
        let is_aligned =
            [address, 2 * stride, 2 * leading as u64].iter().all(|it| it.is_multiple_of(alignment));
        require(is_aligned, || format!("{name} is less aligned than the algorithm was told"))?;
        let operand =
            Operand { address, kind: BF16, leading, operation, batch_stride: stride as i64 };
        Matrix::new(name, operand, if operation == 1 { [columns, rows] } else { [rows, columns] })
    }
}

fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x.powi(3))).tanh())
}

export! {
    blas_code;

    fn cublasLtCreate(handle: Out<usize>) {
        give(handle, Call::begin()?.gpu + 1)
    }

    fn cublasLtMatrixLayoutCreate(layout: Out<Box<Descriptor>>, kind: u32, rows: u64, columns: u64, leading: i64) {
        require(kind == BF16, || format!("the type is {kind}"))?;
        give(layout, Descriptor { dims: [rows as i32, columns as i32, leading as i32], ..Default::default() }.into())
    }

    fn cublasLtMatmulDescCreate(operation: Out<Box<Descriptor>>, compute_kind: u32, scale_kind: u32) {
        require([compute_kind, scale_kind] == [COMPUTE_32F, F32], || "it does not compute in f32".into())?;
        give(operation, Box::default())
    }

    fn cublasLtMatmulPreferenceCreate(preference: Out<Box<Descriptor>>) {
        give(preference, Box::default())
    }

    fn cublasLtMatrixLayoutDestroy(_: Box<Descriptor>) { Ok(()) }
    fn cublasLtMatmulDescDestroy(_: Box<Descriptor>) { Ok(()) }
    fn cublasLtMatmulPreferenceDestroy(_: Box<Descriptor>) { Ok(()) }

    fn cublasLtMatrixLayoutSetAttribute(layout: &Descriptor, name: u32, value: *const u8, size: usize) {
        layout.set(&[BATCH_COUNT, BATCH_STRIDE], name, value, size)
    }

    fn cublasLtMatmulDescSetAttribute(operation: &Descriptor, name: u32, value: *const u8, size: usize) {
        operation.set(&[TRANSA, EPILOGUE, BIAS, BIAS_STRIDE, AUX, AUX_LEADING], name, value, size)
    }

    fn cublasLtMatmulPreferenceSetAttribute(preference: &Descriptor, name: u32, value: *const u8, size: usize) {
        preference.set(&[&[MOST_WORKSPACE, REDUCTIONS][..], &ALIGNMENTS].concat(), name, value, size)
    }

    fn cublasLtMatmulAlgoGetHeuristic(
        _: usize, _: &Descriptor, _: &Descriptor, b: &Descriptor, _: &Descriptor, _: &Descriptor,
        preference: &Descriptor, _: i32, found: Out<Heuristic>, count: Out<i32>,
    ) {
        const IN_COMPUTE_TYPE: u64 = 2;
        require(preference.get(REDUCTIONS) == Some(IN_COMPUTE_TYPE), || "it may sum in bf16".into())?;
        let mut algorithm = [ALGORITHM; 8];
        algorithm[1..5].copy_from_slice(&ALIGNMENTS.map(|name| preference.get(name).unwrap_or(256)));
        let workspace_bytes = WORKSPACE_BYTES.min(preference.get(MOST_WORKSPACE).unwrap_or(0) as usize);
        found.write(Heuristic { algorithm, workspace_bytes, state: 0, rest: [0; 5] });
        give(count, i32::from(b.dims[1] > 1))
    }

    fn cublasLtMatmul(
        handle: usize, operation: &Descriptor, alpha: &f32,
        a: u64, a_layout: &Descriptor, b: u64, b_layout: &Descriptor,
        beta: &f32, _: u64, _: &Descriptor, d: u64, d_layout: &Descriptor,
        algorithm: &[u64; 8], workspace: u64, workspace_bytes: usize, stream: usize,
    ) {
        let mut call = Call::begin()?;
        call.require_own(handle - 1, "handle")?;
        require(algorithm[0] == ALGORITHM && [*alpha, *beta] == [1.0, 0.0], || "it is not a plain product".into())?;
        let members = [a_layout, b_layout, d_layout].map(|layout| layout.get(BATCH_COUNT).unwrap_or(1) as i32);
        let ([m, n, _], k) = (d_layout.dims, b_layout.dims[0]);
        let fits = (a_layout.dims[0], a_layout.dims[1], b_layout.dims[1]) == (k, m, n);
        require(fits && operation.get(TRANSA) == Some(1) && members == [members[0]; 3], || "the shapes disagree".into())?;
        let (a, b) = (a_layout.matrix('A', a, 1, algorithm[1])?, b_layout.matrix('B', b, 0, algorithm[2])?);
        let d = d_layout.matrix('D', d, 0, algorithm[4])?;

        let (epilogue, number) = (operation.get(EPILOGUE).unwrap_or(1), |name| operation.get(name).unwrap_or(0));
        require([1, 4, 160, 164].contains(&epilogue), || format!("epilogue {epilogue} is unknown"))?;
        let plain = |address, leading, batch_stride| Operand { address, kind: BF16, leading, operation: 0, batch_stride };
        let bias = (epilogue & 4 != 0).then(|| Matrix::new('b', plain(number(BIAS), m, number(BIAS_STRIDE) as i64), [m, 1]));
        let aux = (epilogue & 128 != 0).then(|| {
            require(number(AUX_LEADING).is_multiple_of(8) && members[0] == 1, || "GELU's input cannot lie so".into())?;
            Matrix::new('X', plain(number(AUX), number(AUX_LEADING) as i32, 0), [m, n])
        });
        let (bias, aux) = (bias.transpose()?, aux.transpose()?);
        tally::note(&format!("launch epilogue-{epilogue}-of-{}", members[0]));
        call.queue(stream, "matmul", move |memory| {
            memory.bytes(workspace, workspace_bytes, Access::Write)?;
            for member in 0..members[0] {
                let mut sums = product(&a.read(memory, member)?, &b.read(memory, member)?, [m as usize, k as usize]);
                if let Some(bias) = bias {
                    let bias = bias.read(memory, member)?;
                    sums.iter_mut().zip(bias.iter().cycle()).for_each(|(sum, bias)| *sum += bias);
                }
                if let Some(aux) = aux {
                    aux.write(memory, member, &sums)?;
                    sums.iter_mut().for_each(|sum| *sum = gelu(*sum));
                }
                d.write(memory, member, &sums)?;
            }
            Ok(())
        })
    }
}
