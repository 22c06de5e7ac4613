//! Rotary positions in a config.

use std::f64::consts::TAU;

use recipec_sdk::schema::{
    Axis, Decoder, Node, Operation, Positions, Rope, RopeFactors, RopeScaling,
};
use serde_json::{Value, json};

use crate::config::Config;

pub const SLIDING: &str = "sliding_attention";
pub const FULL: &str = "full_attention";
const ORIGINAL_LEN: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

/// What a section of RoPE parameters goes by, where it is silent.
#[derive(Clone, Copy)]
pub struct Usual {
    pub base: f64,
    pub head_dim: usize,
    pub max_len: usize,
    /// The share of a head that turns, in a family that can turn less than all.
    pub share: Option<f64>,
    /// It overrides the section's.
    pub original_len: Option<usize>,
    /// Older names for `longrope`.
    pub longrope_aliases: &'static [&'static str],
    /// Another name for `default`.
    pub default_alias: Option<&'static str>,
}

impl Usual {
    pub fn new(base: f64, head_dim: usize, max_len: usize) -> Self {
        Self {
            base,
            head_dim,
            max_len,
            share: None,
            original_len: None,
            longrope_aliases: &[],
            default_alias: None,
        }
    }

    pub fn partial(self, share: f64) -> Self {
        Self { share: Some(share), ..self }
    }
}

/// transformers 4 and 5 spell its key differently.
pub fn key(config: &Config) -> &'static str {
    config.either("rope_parameters", "rope_scaling")
}

/// For a family with one RoPE: the decoder's positions, and the node that applies them.
pub fn read(config: &Config, usual: Usual) -> (Positions, Rope) {
    read_with(config, &config.section(key(config)), usual)
}

/// The same, from a `section` that the caller has opened.
pub fn read_with(config: &Config, section: &Config, usual: Usual) -> (Positions, Rope) {
    let usual = Usual {
        base: config.number("rope_theta", usual.base),
        share: share(config, usual.share),
        original_len: config.optional_size(ORIGINAL_LEN).or(usual.original_len),
        ..usual
    };
    shared(read_section(section, usual), usual.max_len)
}

fn share(config: &Config, usual: Option<f64>) -> Option<f64> {
    if usual.is_none() {
        config.require(SHARE, 1.0);
    }
    usual.map(|usual| config.number(SHARE, usual))
}

/// The result has a base of its own.
pub fn read_section(section: &Config, usual: Usual) -> Rope {
    let key = section.either("type", "rope_type");
    let kind = section.text(key, "default");
    let mut rope =
        Rope::new(usual.head_dim).with_base(section.number("rope_theta", usual.base), None);
    if kind != "proportional" {
        let turning =
            share(section, usual.share).map(|share| (usual.head_dim as f64 * share) as usize);
        rope.rotary_dim = turning.filter(|&turning| turning != usual.head_dim);
    }
    // The host refuses a list of another length.
    let pairs = (rope.rotary_dim.unwrap_or(usual.head_dim) / 2).min(1 << 12);
    let original_len = || {
        let own = section.size(ORIGINAL_LEN, usual.max_len);
        usual.original_len.unwrap_or(own) as f64
    };
    let factor = || section.number("factor", usual.max_len as f64 / original_len());
    // Plain RoPE passes over it.
    section.ignore("factor");
    match kind {
        _ if kind == "default" || usual.default_alias == Some(kind) => {}
        "linear" if section.has("factor") => rope.scaling = Some(RopeScaling::linear(section.number("factor", 1.0))),
        "llama3" => {
            let shortest = original_len() / section.number("high_freq_factor", 4.0);
            let longest = original_len() / section.number("low_freq_factor", 1.0);
            rope.scaling = Some(RopeScaling::new(section.number("factor", 8.0), shortest, longest));
        }
        _ if kind == "longrope" || usual.longrope_aliases.contains(&kind) => {
            rope.factors = Some(longrope(section, pairs, factor(), original_len()));
        }
        "yarn" => rope.factors = Some(yarn(section, rope.base.unwrap_or_default(), pairs, factor(), original_len())),
        "proportional" => rope.factors = Some(proportional(section, pairs)),
        _ => section.refuse(key, "the types are default, linear with a `factor`, llama3, yarn, longrope and proportional"),
    }
    rope
}

/// Those of the full layers and of the sliding ones. transformers 5 keeps a section for each. In 4,
/// `rope_theta` and `rope_scaling` were for the full layers.
pub fn by_layer_type(config: &Config, usual: Usual, sliding_base: f64) -> [Rope; 2] {
    let sections = config.section("rope_parameters");
    let [full, sliding, older] =
        [sections.section(FULL), sections.section(SLIDING), config.section("rope_scaling")];
    // transformers 5 does not look for it here.
    [&full, &sliding, &older].iter().for_each(|section| section.require("truncate", true));
    let base = full.number("rope_theta", config.number("rope_theta", usual.base));
    let usual = Usual { base: older.number("rope_theta", base), ..usual };
    // It is laid over a section that has a `rope_type`, so its `type` would count for nothing.
    let own = read_section(if older.has("rope_type") { &older } else { &full }, usual);
    [own, read_section(&sliding, Usual { base: sliding_base, ..usual })]
}

/// Moves its base and scaling into positions for the whole decoder, which it then goes by.
pub fn shared(mut rope: Rope, max_len: usize) -> (Positions, Rope) {
    let base = rope.base.take().unwrap_or_default();
    let positions = Positions::scaled_rope(base, Some(max_len), rope.scaling.take());
    (positions.with_factors(rope.factors.take()), rope)
}

/// The base of an image encoder's RoPE.
pub fn tower_base(tower: &Config, usual: f64) -> f64 {
    let section = tower.section(key(tower));
    if !["default", "axial"].contains(&section.text("rope_type", "axial")) {
        section.refuse("rope_type", "an image encoder's must be axial");
    }
    section.number("rope_theta", tower.number("rope_theta", usual))
}

/// The frequencies of so many `pairs`, for one axis.
pub fn along(axis: Axis, base: f64, pairs: usize) -> impl Iterator<Item = (Axis, f64)> {
    (0..pairs.min(1 << 12)).map(move |pair| (axis, base.powf(-(pair as f64) / pairs as f64)))
}

/// How many pairs of a head turn in a decoder.
pub fn pairs_in(decoder: &Decoder) -> usize {
    let Some(graph) = &decoder.blocks.graph else { return decoder.blocks.attention.head_dim / 2 };
    let turning = |node: &Node| match &node.op {
        Operation::Rope(rope) => Some(rope.rotary_dim.unwrap_or(rope.head_dim)),
        _ => None,
    };
    graph.kinds.values().flatten().find_map(turning).unwrap_or(0) / 2
}

/// What YaRN multiplies by, for a stretch by `factor`.
pub fn mscale(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

fn yarn(section: &Config, base: f64, pairs: usize, factor: f64, original_len: f64) -> RopeFactors {
    // transformers reads neither.
    section.ignore("finetuned max_position_embeddings");
    let nonzero = |key| section.optional_number(key).filter(|number| *number != 0.0);
    let pair_that_turns = |key, usual| {
        pairs as f64 * (original_len / (nonzero(key).unwrap_or(usual) * TAU)).ln() / base.ln()
    };
    let (mut first, mut last) =
        (pair_that_turns("beta_fast", 32.0), pair_that_turns("beta_slow", 1.0));
    if section.flag("truncate", true) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs as f64 - 1.0));
    let span = if first == last { 0.001 } else { last - first };
    let blend = |pair| {
        let stretched = ((pair as f64 - first) / span).clamp(0.0, 1.0);
        1.0 - stretched + stretched / factor
    };
    let magnitude = match nonzero("mscale").zip(nonzero("mscale_all_dim")) {
        Some((own, all)) => mscale(factor, own) / mscale(factor, all),
        None => mscale(factor, 1.0),
    };
    RopeFactors::new((0..pairs).map(blend).collect(), section.number("attention_factor", magnitude))
}

fn longrope(section: &Config, pairs: usize, factor: f64, original_len: f64) -> RopeFactors {
    let frequencies = |key| {
        let expected = format!("a list of {pairs} positive numbers");
        let inverse =
            |value: &Value| value.as_f64().filter(|divisor| *divisor > 0.0).map(f64::recip);
        let list = section.list(key, &expected, inverse);
        if !section.has(key) || list.as_ref().is_some_and(|list| list.len() != pairs) {
            section.refuse(key, &format!("it must be {expected}"));
        }
        list.unwrap_or_default()
    };
    let magnitude = (1.0 + factor.max(1.0).ln() / original_len.ln()).sqrt();
    RopeFactors::new(frequencies("short_factor"), section.number("attention_factor", magnitude))
        .with_long(original_len as usize, frequencies("long_factor"))
}

/// The pairs span the whole head, and only the fastest turn.
fn proportional(section: &Config, pairs: usize) -> RopeFactors {
    let turning = (section.number(SHARE, 1.0) * pairs as f64) as usize;
    let factor = section.number("factor", 1.0);
    RopeFactors::new(
        (0..pairs).map(|pair| if pair < turning { factor.recip() } else { 0.0 }).collect(),
        1.0,
    )
}

/// `rope_scaling` as transformers 4 spells it, which 5 reads too.
pub fn written(scaling: RopeScaling) -> Value {
    if scaling == RopeScaling::linear(scaling.factor) {
        return json!({ "rope_type": "linear", "factor": scaling.factor });
    }
    let length = scaling.longest.round();
    json!({
        "rope_type": "llama3",
        "factor": scaling.factor,
        "low_freq_factor": length / scaling.longest,
        "high_freq_factor": length / scaling.shortest,
        "original_max_position_embeddings": length as u64,
    })
}
