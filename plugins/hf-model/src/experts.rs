//! What the configs and the weights of mixtures of experts share.

use recipec_sdk::schema::{ExpertGroups, Experts, Mlp, MlpKind, Scoring, TensorRule};

use crate::branches::resized;
use crate::config::Config;
use crate::family::Described;

/// Like `dense`, but so many and of this inner width.
pub fn routed(dense: &Mlp, ffn: usize, experts: Experts) -> Mlp {
    let mut mlp = resized(dense, ffn);
    mlp.bias = false;
    mlp.experts = Some(experts);
    mlp
}

/// transformers adds the balancing loss only where the config asks for the router's logits.
pub fn balance(config: &Config) -> f64 {
    let coefficient = config.number("router_aux_loss_coef", 0.001);
    if config.flag("output_router_logits", false) { coefficient } else { 0.0 }
}

/// Those of a family that routes as DeepSeek-V3 does.
pub struct SigmoidRouting {
    pub count: usize,
    pub top_k: usize,
    pub groups: usize,
    pub top_groups: usize,
    pub scale: f64,
}

impl SigmoidRouting {
    pub fn read(&self, config: &Config) -> Experts {
        // transformers has no balancing loss for these, and one way to route.
        config.ignore("output_router_logits aux_loss_alpha seq_aux ep_size topk_method");
        config.require("scoring_func", "sigmoid");
        let count = config.size(config.either("n_routed_experts", "num_local_experts"), self.count);
        let mut experts = Experts::new(count, config.size("num_experts_per_tok", self.top_k));
        experts.scoring = Scoring::Sigmoid;
        experts.choice_bias = true;
        experts.renormalize = config.flag("norm_topk_prob", true);
        experts.scale = Some(config.number("routed_scaling_factor", self.scale));
        let groups = ExpertGroups::new(
            config.size("n_group", self.groups),
            config.size("topk_group", self.top_groups),
            2,
        );
        experts.groups = Some(groups).filter(|groups| groups.count != groups.top_k);
        experts
    }
}

/// One tensor for these `parts` of all the experts of the node `mlp`.
pub fn stack(name: String, parts: &[&str]) -> TensorRule {
    let own = parts.iter().map(|part| format!("decoder.blocks.{{n}}.mlp.experts.{{e}}.{part}"));
    TensorRule::new(name, own.collect())
}

/// As transformers 5 holds the experts of `module`, in the order of its parameters.
pub fn stacks(module: &str, kind: MlpKind) -> Vec<TensorRule> {
    let widening = match kind {
        MlpKind::Plain => stack(format!("{module}.up_proj"), &["up.weight"]),
        _ => stack(format!("{module}.gate_up_proj"), &["gate.weight", "up.weight"]),
    };
    vec![widening, stack(format!("{module}.down_proj"), &["down.weight"])]
}

/// Adds the rules for the router and the experts in `module`. Those are stored singly or stacked.
pub fn add_rules(described: &mut Described, module: &str, kind: MlpKind) {
    let own = |name: &str| vec![format!("decoder.blocks.{{n}}.mlp.{name}")];
    let tensors = &mut described.stored.tensors;
    tensors.push(TensorRule::new(format!("{module}.gate"), own("router")));
    tensors.push(TensorRule::new(
        format!("{module}.gate.e_score_correction_bias"),
        own("choice_bias"),
    ));
    for part in ["gate", "up", "down"] {
        tensors.push(stack(format!("{module}.experts.{{e}}.{part}_proj"), &[part]));
    }
    described.export.stacks = stacks(&format!("{module}.experts"), kind);
    described.parts.other_layouts.clone_from(&described.export.stacks);
}

/// The rules for an MLP in `module` that every token goes through, as the nodes `shared_expert`.
pub fn shared_rules(module: &str) -> impl Iterator<Item = TensorRule> {
    let rule = move |part| {
        TensorRule::new(
            format!("{module}.{part}_proj"),
            vec![format!("decoder.blocks.{{n}}.shared_expert.{part}")],
        )
    };
    ["gate", "up", "down"].into_iter().map(rule)
}
