//! The facts of each operation, stated once: what it accepts, the rows and width of its result, its
//! parameters, what it costs and keeps, and the kernels to check.
//!
//! After a fault each still gives a value, so that the rest of the model is checked too.

pub(crate) mod attention;
pub(crate) mod columns;
pub(crate) mod experts;
pub(crate) mod linear;
pub(crate) mod norm;
pub(crate) mod pointwise;
pub(crate) mod recurrence;
pub(crate) mod rope;
pub(crate) mod rows;

use recipec_schema::Code;
use recipec_schema::schema::Operation;

use crate::context::Context;
use crate::node::ValueId;

/// `inputs` are not empty.
pub(crate) fn lower(context: &mut Context, operation: &Operation, inputs: &[ValueId]) -> ValueId {
    match (operation, inputs) {
        (Operation::Linear(spec), &[x]) => linear::linear(context, x, *spec),
        (Operation::Norm(spec), &[x]) => norm::norm(context, x, *spec),
        (Operation::Weight { shape }, &[x]) => pointwise::weight(context, x, shape),
        (Operation::Activation { function }, &[x]) => pointwise::activation(context, x, *function),
        (Operation::Add {}, &[a, b]) => pointwise::add(context, a, b),
        (Operation::Multiply {}, &[a, b]) => pointwise::multiply(context, a, b),
        (Operation::Scale { factor }, &[x]) => pointwise::scale(context, x, *factor as f32),
        (Operation::StoredScale {}, &[x]) => pointwise::stored_scale(context, x),
        (Operation::Clamp {}, &[x]) => pointwise::clamp(context, x),
        (Operation::Standardize {}, &[x]) => pointwise::standardize(context, x),
        (&Operation::ScaleByPosition { beta, length }, &[x]) => {
            pointwise::scale_by_position(context, x, beta as f32, length)
        }
        (Operation::Dropout { probability }, &[x]) => pointwise::dropout(context, x, *probability),
        (&Operation::Slice { start, width, heads }, &[x]) => {
            columns::slice(context, x, heads, start..start + width)
        }
        (Operation::Join { heads }, [_, _, ..]) => columns::join(context, inputs, *heads),
        (Operation::LayerSlice { width }, &[x]) => columns::layer_slice(context, x, *width),
        (Operation::Repeat { times }, &[x]) => columns::repeat(context, x, *times),
        (Operation::Embedding { width }, &[x]) => rows::embedding(context, x, *width),
        (&Operation::Convolution { taps, bias }, &[x]) => {
            recurrence::convolution(context, x, taps, bias)
        }
        (&Operation::Recurrence { heads, key_heads }, [_, _, _, _] | [_, _, _, _, _]) => {
            recurrence::recurrence(context, inputs, heads, key_heads)
        }
        (Operation::Rope(spec), &[x]) => rope::rope(context, x, spec),
        (Operation::Attention(spec), &[q, k, v]) => attention::attention(context, [q, k, v], *spec),
        (Operation::Experts { mlp }, [_] | [_, _]) => experts::experts(context, inputs, mlp),
        (Operation::Merge {}, &[x]) => rows::merge(context, x),
        (Operation::Mean {}, &[x]) => rows::mean(context, x),
        (Operation::MarkPadding {}, &[x]) => rows::mark_padding(context, x),
        _ => {
            let expected = match operation {
                Operation::Add {} | Operation::Multiply {} => "two",
                Operation::Join { .. } => "at least two",
                Operation::Attention(_) => "queries, keys and values",
                Operation::Recurrence { .. } => {
                    "queries, keys, values, step sizes and perhaps strengths"
                }
                Operation::Experts { .. } => "its rows, and perhaps the router's logits",
                _ => "one",
            };
            let message = format!("its operation cannot take {} inputs", inputs.len());
            context.refuse(Code::BadGraph, "", message, format!("give it {expected}"));
            inputs[0]
        }
    }
}
