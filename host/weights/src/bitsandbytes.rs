//! The tensors in which bitsandbytes stores a 4-bit matrix.

use recipec_plan::nf4::{BLOCK, NESTED_BLOCK};
use safetensors::Dtype;
use serde_json::Value;

/// What follows the name of a matrix's codes, in the names of the others.
pub(crate) const SCALES: &str = "absmax";
pub(crate) const VALUES: &str = "quant_map";
pub(crate) const NESTED_SCALES: &str = "nested_absmax";
pub(crate) const NESTED_VALUES: &str = "nested_quant_map";
/// Bytes of JSON, for either kind of code.
pub(crate) const STATES: [&str; 2] =
    ["quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"];
const MOST_STATE_BYTES: usize = 1 << 12;

/// Each tensor that goes with so many `bytes` of codes, with its type and its length.
pub(crate) fn companions(bytes: usize, is_nested: bool) -> Vec<(&'static str, Dtype, usize)> {
    let blocks = (2 * bytes).div_ceil(BLOCK);
    let values = (VALUES, Dtype::F32, 16);
    match is_nested {
        false => vec![values, (SCALES, Dtype::F32, blocks)],
        true => vec![
            values,
            (SCALES, Dtype::U8, blocks),
            (NESTED_SCALES, Dtype::F32, blocks.div_ceil(NESTED_BLOCK)),
            (NESTED_VALUES, Dtype::F32, 256),
        ],
    }
}

pub(crate) fn can_be_state(dtype: Dtype, shape: &[usize]) -> bool {
    dtype == Dtype::U8 && matches!(shape, [..=MOST_STATE_BYTES])
}

pub(crate) struct State {
    /// Outputs and inputs, even where the plain weights are stored the other way round.
    pub shape: [usize; 2],
    pub offset: f32,
}

impl State {
    pub fn parse(bytes: &[u8], is_nested: bool) -> Option<Self> {
        let state: Value = serde_json::from_slice(bytes).ok()?;
        (state["blocksize"] == BLOCK && (!is_nested || state["nested_blocksize"] == NESTED_BLOCK))
            .then_some(())?;
        let offset = if is_nested { state["nested_offset"].as_f64()? as f32 } else { 0.0 };
        Some(Self { shape: serde_json::from_value(state["shape"].clone()).ok()?, offset })
    }
}
