//! What the built-in recipes share: parameters, fresh blocks, templates and embedded samples.

mod format;
mod fresh;
mod peft;
mod pretraining;
mod settings;
pub mod shapes;
pub mod sight;
pub mod sums;
mod teaching;
pub mod templates;
mod tuning;

pub use format::Format;
pub use fresh::{Shape, Sizes, Style};
pub use pretraining::{Preset, Size, on_text, require_known_family, text_tokenizer};
pub use settings::{Pace, conversations, embed, held_out, usual_draft};
pub use teaching::Teaching;
pub use tuning::{Quantization, Rates, Tuning, pretrained_decoder, set_balance};

/// Keeps products of sizes within a guest's 32 bits.
pub const MAX: usize = 1 << 24;

/// The digits of `number` in mixed bases, from the lowest. Samples pick their words by them.
pub fn digits_of(mut number: usize) -> impl FnMut(usize) -> usize {
    move |base| {
        let digit = number % base;
        number /= base;
        digit
    }
}
