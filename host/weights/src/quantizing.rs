//! Which weights cannot take the usual 4-bit form, given how they are stored.

use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Pretrained, Quantization, Quantize, StoredWeights};
use recipec_store::Progress;
use recipec_store::inputs::Pinned;

use crate::listing::{Files, wanted};
use crate::pickle::OpenPickle;
use crate::places::places;

/// Adds them to the lists of `settings`. In `specs`, all that may be quantized is.
pub fn list_exceptions(
    settings: &mut Quantize,
    specs: &[ParameterSpec],
    (pretrained, stored, pinned): (&Pretrained, &StoredWeights, &Pinned),
    open_pickle: OpenPickle,
    progress: &dyn Progress,
) -> Result<()> {
    let is_quantized = stored.quantization == Some(Quantization::Bitsandbytes {});
    let list =
        || Files { folder: pinned.folder_with(&stored.files)?, open_pickle, progress }.list(stored);
    let tensors = is_quantized.then(list).transpose()?.unwrap_or_default();

    for mapping in wanted(pretrained, stored, specs).iter().filter(|it| it.stacked.is_none()) {
        let four_bit = tensors.get(&mapping.name).and_then(|tensor| tensor.four_bit());
        let all = places(mapping).into_iter().zip(&mapping.parameters);
        for ((name, place), _) in all.filter(|(_, spec)| spec.nf4.is_some()) {
            let list = match four_bit {
                // Its makers chose to keep it exact. With experts, transformers gave them no choice.
                None if is_quantized && !name.contains(".experts.") => &mut settings.unquantized,
                Some(parts) if place.is_whole_matrix() && !parts.is_nested() => {
                    &mut settings.plain_scales
                }
                _ if place.is_whole_matrix() => continue,
                _ if place.has_whole_blocks() => &mut settings.plain_scales,
                Some(_) => &mut settings.unquantized,
                None => continue,
            };
            list.insert(name);
        }
    }
    Ok(())
}
