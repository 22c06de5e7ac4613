//! Qwen3-VL. The tower also has a table of positions, stretched to each picture. Some of its layers
//! have mergers of their own, whose rows are added after the decoder's first layers.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{
    Activation, Axis, Export, Mlp, MlpKind, NormKind, PatchPositions, nodes,
};
use serde_json::Value;

use super::qwen2_vl::{Tower, complete_for, mrope_section, tensors};
use super::qwen3::{self, QWEN3};
use crate::config::Config;
use crate::decoder::Defaults;
use crate::family::{Described, Family};
use crate::tensors::rules;
use crate::{rope, tower};

pub const FAMILY: Family =
    Family::multimodal(&["qwen3_vl"], "Qwen3VLForConditionalGeneration", read, complete);

pub(super) const QWEN3_VL: Defaults = Defaults { max_len: 128_000, rope_base: 5e5, ..QWEN3 };
pub(super) const BODY: &str = "model.language_model.";
const MLP: [(&str, &str); 2] = [("linear_fc1", "up"), ("linear_fc2", "down")];
const MERGER: [(&str, &str); 3] =
    [("norm", "norm"), ("linear_fc1", "hidden"), ("linear_fc2", "output")];

/// The tower's layers that have a merger, each with that merger's number, from the first on.
fn deepstack(config: &Config, layers: usize) -> Vec<(usize, usize)> {
    const KEY: &str = "deepstack_visual_indexes";
    let listed =
        config.list(KEY, "a list of layers", |layer| usize::try_from(layer.as_u64()?).ok());
    let mut taps = Vec::from_iter(listed.unwrap_or(vec![8, 16, 24]).into_iter().zip(0..));
    taps.sort_unstable();
    if taps.iter().any(|(layer, _)| *layer >= layers)
        || taps.windows(2).any(|pair| pair[0].0 == pair[1].0)
    {
        config.refuse(KEY, "it must list different layers of the tower");
        taps.clear();
    }
    taps
}

/// The pairs go by time, row and column in turn, and by time once an axis has had its share.
fn interleaved(pairs: usize, [_, rows, columns]: [usize; 3]) -> Vec<Axis> {
    let axis = |pair: usize| match pair % 3 {
        1 if pair < 3 * rows => Axis::Row,
        2 if pair < 3 * columns => Axis::Column,
        _ => Axis::Time,
    };
    (0..pairs.min(1 << 12)).map(axis).collect()
}

/// Adds the tower to a language model whose `mrope_section` is usually `section`.
pub(super) fn joined(
    config: &Config,
    mut described: Described,
    section: [usize; 3],
    has_deepstack: bool,
) -> Described {
    let own = config.section("vision_config");
    let tower = Tower::read(&own, own.size("hidden_size", 1152), NormKind::Layer, [27, 16]);
    let activation = own.activation("hidden_act", Activation::GeluTanh);
    let mut vision = tower
        .vision(Mlp::new(MlpKind::Plain, own.size("intermediate_size", 4304), activation), |_| {
            None
        });
    let positions = own.size("num_position_embeddings", 2304);
    if positions.isqrt().pow(2) != positions {
        own.refuse("num_position_embeddings", "it must be a square");
    }
    vision.patch_bias = true;
    vision.patch_positions = PatchPositions::Interpolated {};
    vision.image_size = positions.isqrt().saturating_mul(vision.patch_size);

    own.ignore("deepstack_visual_indexes");
    let taps = if has_deepstack { deepstack(&own, tower.layers) } else { Vec::new() };
    let outputs = own.size("out_hidden_size", 3584);
    let graph = nodes(|x| {
        for (layer, number) in &taps {
            let prefix = format!("deepstack.{number}.");
            let squares = x.read(&format!("hidden_states.{}", layer + 1)).merge();
            tower
                .project(squares.norm(&format!("{prefix}norm"), tower.norm), &prefix, outputs)
                .publish();
        }
        tower.project(x.norm("norm", tower.norm).merge(), "", outputs)
    });
    let mut connector = tower::connector(tower.merge, graph);
    let mut tensors = tensors("model.visual.", &MLP, &MERGER);
    for (_, number) in taps {
        connector.deepstack.push(format!("deepstack.{number}.output"));
        let stored = format!("model.visual.deepstack_merger_list.{number}.");
        tensors.extend(rules(&stored, &format!("connector.deepstack.{number}."), &MERGER));
    }

    let text = config.section("text_config");
    // transformers interleaves them whatever this says.
    text.section(rope::key(&text)).ignore("mrope_interleaved");
    let pairs = described.parts.decoder.as_ref().map_or(0, rope::pairs_in);
    connector.rope_axes = interleaved(pairs, mrope_section(&text, section));
    described.tie_head(config.flag("tie_word_embeddings", false));
    described.with_tower(vision, connector, tensors)
}

fn read(config: &Config) -> Described {
    let mut text = qwen3::read_with(&config.section("text_config"), &QWEN3_VL, None);
    text.parts
        .decoder
        .iter_mut()
        .for_each(|decoder| decoder.family = Some("qwen3_vl_text".to_owned()));
    joined(config, text.nested(BODY, ""), [24, 20, 20], true)
}

pub(super) fn complete(
    request: &ExportRequest,
    config: &mut Value,
    export: &mut Export,
) -> Option<()> {
    complete_for("Qwen3VLProcessor", request, config, export)
}
