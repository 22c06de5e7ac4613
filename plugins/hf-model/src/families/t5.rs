//! T5, and its later form with a gated MLP and a head of its own.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Encoder, Export, Mlp, MlpKind, Model, Norm, NormKind,
    Positions, TensorRule,
};
use recipec_sdk::{ExportRequest, Starts};
use serde_json::{Value, json};

use crate::config::{Config, activation_name, activation_named};
use crate::family::{Described, Family};
use crate::tensors::rules;

pub const FAMILY: Family =
    Family { write, complete, ..Family::new(&["t5"], Some("T5ForConditionalGeneration"), read) };

/// `dense_act_fn` and `is_gated_act` override what `feed_forward_proj` implies.
fn feed_forward(config: &Config) -> (MlpKind, Activation) {
    let known = |value: &Value| match value.as_str()? {
        "gated-gelu" => Some((true, Activation::GeluTanh)),
        name => {
            Some((name.starts_with("gated-"), activation_named(name.trim_start_matches("gated-"))?))
        }
    };
    let (is_gated, activation) = config
        .read("feed_forward_proj", "an activation or its gated form", known)
        .unwrap_or((false, Activation::Relu));
    let kind = if config.flag("is_gated_act", is_gated) { MlpKind::Gated } else { MlpKind::Plain };
    (kind, config.activation("dense_act_fn", activation))
}

fn tensors(mlp: MlpKind) -> Vec<TensorRule> {
    let mut all: Vec<_> =
        rules("", "decoder.", &[("shared", "embedding"), ("lm_head", "head")]).collect();
    for (part, attentions) in [("encoder", 1), ("decoder", 2)] {
        let outer = [
            ("final_layer_norm", "final_norm"),
            ("block.0.layer.0.SelfAttention.relative_attention_bias", "distances"),
        ];
        all.extend(rules(&format!("{part}."), &format!("{part}."), &outer));
        let prefixes = |layer: usize, own: &str| {
            (format!("{part}.block.{{n}}.layer.{layer}."), format!("{part}.blocks.{{n}}.{own}"))
        };
        let kinds = [("SelfAttention", "attention"), ("EncDecAttention", "cross_attention")];
        for (layer, (module, own)) in kinds.into_iter().take(attentions).enumerate() {
            let (stored, own) = prefixes(layer, own);
            all.extend(rules(&stored, &own, &[("layer_norm", "_norm")]));
            all.extend(rules(
                &format!("{stored}{module}."),
                &own,
                &[("q", ".query"), ("k", ".key"), ("v", ".value"), ("o", ".output")],
            ));
        }
        let (stored, own) = prefixes(attentions, "mlp");
        let up = if mlp == MlpKind::Gated { "wi_1" } else { "wi" };
        all.extend(rules(&stored, &own, &[("layer_norm", "_norm")]));
        all.extend(rules(
            &format!("{stored}DenseReluDense."),
            &own,
            &[("wi_0", ".gate"), (up, ".up"), ("wo", ".down")],
        ));
    }
    all
}

fn head_scale(width: usize) -> f64 {
    (width as f64).sqrt().recip()
}

fn read(config: &Config) -> Described {
    let Described { mut parts, mut stored, export, .. } = Described::default();
    config.ignore("n_positions");
    let (kind, activation) = feed_forward(config);
    let width = config.size(config.either("d_model", "hidden_size"), 512);
    let heads = config.size(config.either("num_heads", "num_attention_heads"), 8);
    let layers = config.size(config.either("num_layers", "num_hidden_layers"), 6);
    let dropout = config.number("dropout_rate", 0.1);
    let mut attention =
        Attention::new(heads, heads, config.size(config.either("d_kv", "head_dim"), 64));
    let mut mlp = Mlp::new(kind, config.size("d_ff", 2048), activation);
    attention.scale = Some(1.0);
    mlp.dropout = dropout;
    let norm = Norm::new(NormKind::Rms, config.number("layer_norm_epsilon", 1e-6));
    let mut blocks = Blocks::new(layers, width, norm, attention, mlp);
    blocks.output_dropout = dropout;
    let positions = Positions::relative(
        config.size("relative_attention_num_buckets", 32),
        config.size("relative_attention_max_distance", 128),
    );

    let mut encoder = Encoder::new(None, positions.clone(), blocks.clone());
    blocks.layers = config.size("num_decoder_layers", config.size("num_layers", 6));
    let mut decoder = Decoder::new(config.size("vocab_size", 32_128), positions, blocks);
    encoder.set_dropout(dropout);
    decoder.set_dropout(dropout);
    // transformers 5 saves every T5 as tied, and tells the two forms apart by the scale. A head
    // that the files lack is tied all the same.
    decoder.tied_head =
        config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", true));
    decoder.head_scale = decoder.tied_head.then(|| head_scale(width));
    let mut starts = Starts::default();
    starts.prefix = config.text("prefix", "").to_owned();
    starts.target =
        config.number("decoder_start_token_id", config.number("pad_token_id", 0.0)) as u32;
    parts.encoder = Some(encoder);
    parts.decoder = Some(decoder);
    parts.starts = Some(starts);

    stored.tensors = tensors(kind);
    let copies = [
        ("encoder.embed_tokens", "embedding"),
        ("decoder.embed_tokens", "embedding"),
        ("shared", "head"),
    ];
    parts.other_layouts = rules("", "decoder.", &copies).collect();
    stored.ignore = ["*.embed_tokens", "lm_head", "*.EncDecAttention.relative_attention_bias"]
        .map(str::to_owned)
        .into();
    Described::new(parts, stored, export)
}

fn write(Model { encoder, decoder, .. }: &Model) -> Option<Value> {
    let Positions::Relative { buckets, max_distance, .. } = decoder.positions else { return None };
    let Blocks { layers, width, norm, attention, mlp, .. } = &decoder.blocks;
    let activation = activation_name(mlp.activation)?;
    let feed_forward = match (mlp.kind, mlp.activation) {
        (MlpKind::Gated, Activation::GeluTanh) => "gated-gelu".to_owned(),
        (MlpKind::Gated, _) => format!("gated-{activation}"),
        _ => activation.to_owned(),
    };
    Some(json!({
        "is_encoder_decoder": true,
        "vocab_size": decoder.vocab_size,
        "d_model": width,
        "d_kv": attention.head_dim,
        "d_ff": mlp.ffn,
        "num_layers": encoder.as_ref()?.blocks.layers,
        "num_decoder_layers": layers,
        "num_heads": attention.heads,
        "relative_attention_num_buckets": buckets,
        "relative_attention_max_distance": max_distance,
        "dropout_rate": decoder.blocks.residual_dropout,
        "layer_norm_epsilon": norm.eps,
        "feed_forward_proj": feed_forward,
        "dense_act_fn": activation,
        "tie_word_embeddings": decoder.tied_head || decoder.head_scale.is_some(),
        "scale_decoder_outputs": decoder.head_scale.is_some(),
    }))
}

fn complete(request: &ExportRequest, config: &mut Value, _: &mut Export) -> Option<()> {
    let special = request.tokenizer.special;
    config["pad_token_id"] = special.pad.or(special.eos).into();
    // transformers 4 knows only the first of these, and 5 saves it as true for every T5.
    let written = write(&request.export)?;
    for key in ["tie_word_embeddings", "scale_decoder_outputs"] {
        config[key] = written[key].clone();
    }
    Some(())
}
