//! Qwen2.5-VL: Qwen2-VL whose tower has RMSNorm, a gated MLP, and windows in most layers.

use recipec_sdk::schema::{Activation, Mlp, MlpKind, NormKind};

use super::qwen2_vl::{MERGER, Tower, complete_for, joined, tensors};
use crate::config::Config;
use crate::family::{Described, Family};
use crate::tower;

pub const FAMILY: Family = Family::multimodal(
    &["qwen2_5_vl"],
    "Qwen2_5_VLForConditionalGeneration",
    read,
    |request, config, export| complete_for("Qwen2_5_VLProcessor", request, config, export),
);

const MLP: [(&str, &str); 3] = [("gate_proj", "gate"), ("up_proj", "up"), ("down_proj", "down")];

fn read(config: &Config) -> Described {
    let own = config.section("vision_config");
    // It is for video.
    own.ignore("tokens_per_second");
    let tower = Tower::read(&own, own.size("hidden_size", 3584), NormKind::Rms, [32, 14]);
    let activation = own.activation("hidden_act", Activation::Silu);
    let mlp = Mlp::new(MlpKind::Gated, own.size("intermediate_size", 3420), activation);
    // A window is a whole number of merged squares.
    let side = own.size("window_size", 112) / tower.token_side() * tower.merge;
    let listed = own.layer_set("fullatt_block_indexes");
    let is_full =
        |layer| listed.as_ref().map_or([7, 15, 23, 31].contains(&layer), |has| has(layer));

    let vision = tower.vision(mlp, |layer| (!is_full(layer)).then_some(side));
    let connector = tower::connector(tower.merge, tower.merger(own.size("out_hidden_size", 3584)));
    joined(config, vision, connector, tensors("visual.", &MLP, &MERGER))
}
