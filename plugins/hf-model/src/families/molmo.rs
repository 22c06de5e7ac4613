//! Molmo-7B-D. Its code fixes the tower's sizes, so they are the defaults here.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Connector, Decoder, Mlp, MlpKind, Norm, NormKind, TensorRule,
    Vision,
};
use serde_json::Value;

use crate::config::Config;
use crate::family::{Described, Family};
use crate::rope;
use crate::tensors::rules;

pub const FAMILY: Family = Family::new(&["molmo"], None, read);

const ATTENTION: [(&str, &str); 4] =
    [("wq", "query"), ("wk", "key"), ("wv", "value"), ("wo", "output")];

fn tensors() -> Vec<TensorRule> {
    let text = "model.transformer.";
    let eyes = "model.vision_backbone.";
    let outer = [
        ("wte.embedding", "embedding.weight"),
        ("wte.new_embedding", "input_only_embedding.weight"),
        ("ln_f", "final_norm"),
        ("ff_out", "head"),
    ];
    let mut all: Vec<_> = rules(text, "decoder.", &outer).collect();
    let stored = format!("{text}blocks.{{n}}.");
    let own = "decoder.blocks.{n}.";
    all.extend(rules(
        &stored,
        own,
        &[
            ("attn_norm", "attention_norm"),
            ("attn_out", "attention.output"),
            ("ff_norm", "mlp_norm"),
            ("ff_out", "mlp.down"),
        ],
    ));
    let joined = |name: &str, parts: &[&str]| {
        TensorRule::new(
            format!("{stored}{name}"),
            parts.iter().map(|part| format!("{own}{part}")).collect(),
        )
    };
    all.push(joined("att_proj", &["attention.query", "attention.key", "attention.value"]));
    all.push(joined("ff_proj", &["mlp.up", "mlp.gate"]));

    let projector = [
        ("pad_embed", "padding.weight"),
        ("image_projector.w1", "gate"),
        ("image_projector.w3", "input"),
        ("image_projector.w2", "output"),
    ];
    all.extend(rules(eyes, "connector.", &projector));
    all.extend(rules(&format!("{eyes}image_pooling_2d."), "connector.pooling.", &ATTENTION));
    let outer = [
        ("class_embedding", "class_token"),
        ("positional_embedding", "positions.weight"),
        ("patch_embedding", "patches"),
        ("pre_ln", "input_norm"),
    ];
    all.extend(rules(&format!("{eyes}image_vit."), "vision.", &outer));
    let stored = format!("{eyes}image_vit.transformer.resblocks.{{n}}.");
    let own = "vision.blocks.{n}.";
    all.extend(rules(
        &stored,
        own,
        &[
            ("attention_norm", "attention_norm"),
            ("ffn_norm", "mlp_norm"),
            ("feed_forward.w1", "mlp.up"),
            ("feed_forward.w2", "mlp.down"),
        ],
    ));
    all.extend(rules(&format!("{stored}attention."), &format!("{own}attention."), &ATTENTION));
    all
}

fn read(config: &Config) -> Described {
    let Described { mut parts, mut stored, export, .. } = Described::default();
    for key in ["attention_layer_norm", "norm_after", "weight_tying", "tie_word_embeddings"] {
        config.require(key, false);
    }
    config.require("use_position_ids", true);
    config.require("layer_norm_type", "rms");
    config.require("clip_qkv", Value::Null);
    let width = config.size("hidden_size", 4096);
    let heads = config.size("num_attention_heads", 32);
    let mut attention =
        Attention::new(heads, config.size("num_key_value_heads", heads), width / heads);
    attention.qkv_bias = config.flag("qkv_bias", false);
    let ffn = config.size("intermediate_size", 11_008) / 2;
    let norm = Norm::new(NormKind::Rms, config.number("layer_norm_eps", 1e-5));
    let blocks = Blocks::new(
        config.size("num_hidden_layers", 32),
        width,
        norm,
        attention,
        Mlp::new(MlpKind::Gated, ffn, Activation::Silu),
    );
    let positions = rope::read(
        config,
        rope::Usual::new(
            1e4,
            blocks.attention.head_dim,
            config.size("max_position_embeddings", 2048),
        ),
    )
    .0;
    let mut decoder = Decoder::new(config.size("embedding_size", 50_304), positions, blocks);
    decoder.input_only_rows = config.size("additional_vocab_size", 128);

    let vision = tower(config);
    let mut connector = Connector::default();
    connector.merge = 2;
    connector.pooling = Some(vision.blocks.attention.clone());
    connector.activation = Some(Activation::Silu);
    connector.gated_ffn = Some(ffn);
    connector.marks_padding = true;
    connector.adds = true;
    parts.vision = Some(vision);
    parts.connector = Some(connector);
    parts.decoder = Some(decoder);
    stored.tensors = tensors();
    Described::new(parts, stored, export)
}

fn tower(config: &Config) -> Vision {
    let tower = config.section("vision_backbone");
    // They follow from the sizes, which the weights are checked against.
    tower.ignore("image_num_pos image_pos_patch_size");
    let width = tower.size("image_emb_dim", 1024);
    let heads = tower.size("image_num_heads", 16);
    let layers = tower.size("image_num_layers", 23);
    let mut norm = Norm::new(NormKind::Layer, tower.number("image_norm_eps", 1e-5));
    let mut attention = Attention::new(
        heads,
        tower.size("image_num_key_value_heads", heads),
        tower.size("image_head_dim", 64),
    );
    let mut mlp = Mlp::new(
        MlpKind::Plain,
        tower.size("image_mlp_dim", 4096),
        tower.activation("image_mlp_activations", Activation::QuickGelu),
    );
    norm.bias = true;
    attention.qkv_bias = true;
    attention.output_bias = true;
    mlp.bias = true;
    let square = |size: &Value| {
        size[0].as_u64().filter(|_| size[0] == size[1]).and_then(|side| side.try_into().ok())
    };
    let side = tower.read("image_default_input_size", "a square", square).unwrap_or(336);
    let mut vision = Vision::new(
        side,
        tower.size("image_patch_size", 14),
        Blocks::new(layers, width, norm, attention, mlp),
    );
    vision.class_token = true;
    vision.input_norm = true;
    vision.channels_last = true;
    vision.without_final_norm = true;

    // It counts the outputs of blocks, from 0 or back from -1.
    let skipped = |index: &Value| {
        usize::try_from(
            index
                .as_i64()
                .map(|index| if index < 0 { -1 - index } else { layers as i64 - 1 - index })?,
        )
        .ok()
    };
    let all_skipped = |list: &Value| {
        list.as_array()?
            .iter()
            .map(skipped)
            .collect::<Option<Vec<_>>>()
            .filter(|list| !list.is_empty())
    };
    let mut outputs =
        config.read("vit_layers", "a list of blocks", all_skipped).unwrap_or(vec![1, 8]);
    vision.features.skipped_layers = outputs.remove(0);
    vision.features.earlier_outputs = outputs;
    vision.features.drop_first = true;
    vision
}
