//! The tensors that a model description implies, and the optimizer's treatment of each.

use recipec_schema::schema::{Model, Optimizer, Part, Pretrained};

use crate::nf4;

/// How a fresh parameter is filled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    Constant(f32),
    Normal { std: f64 },
}

impl Init {
    pub(crate) const ZERO: Self = Self::Constant(0.0);
    pub(crate) const ONE: Self = Self::Constant(1.0);

    /// With the standard deviation of a fresh `Linear` in PyTorch.
    pub(crate) fn like_pytorch(inputs: usize) -> Self {
        Self::Normal { std: (3.0 * inputs as f64).sqrt().recip() }
    }
}

#[derive(Clone, Debug)]
pub struct ParameterSpec {
    /// The name in checkpoints and in `optimizer.groups`.
    pub name: String,
    /// Linear weights are `[outputs, inputs]`.
    pub shape: Vec<usize>,
    pub init: Init,
    pub part: Part,
    /// Rows at the end that stored weights lack.
    pub added_rows: usize,
    /// False if it is frozen or takes no part in the loss.
    pub is_trained: bool,
    /// A half of a LoRA adapter, which no stored model has.
    pub is_adapter: bool,
    /// A projection's matrix, or a half of its adapter.
    pub is_projection: bool,
    /// Present if it is kept in four bits.
    pub nf4: Option<nf4::Layout>,
    /// Stored with the weights, but no parameter to PyTorch. It is never trained, and stays on the
    /// host in f32.
    pub is_buffer: bool,
    /// Whether its one number is stored without an axis.
    pub is_scalar: bool,
    /// Whether weight decay applies, unless a group says otherwise.
    pub decays: bool,
    /// Its block, counted over all the blocks that the forward pass goes through.
    pub block: Option<usize>,
}

/// Whether `pattern` is `name` or a dotted prefix of it, with `*` for any text.
pub fn matches(name: &str, pattern: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(mut rest) = name.strip_prefix(pieces.next().unwrap_or_default()) else {
        return false;
    };
    let at_boundary = |rest: &str| rest.is_empty() || rest.starts_with('.');
    let Some(last) = pieces.next_back() else { return at_boundary(rest) };
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    rest.match_indices(last).any(|(start, _)| at_boundary(&rest[start + last.len()..]))
}

impl ParameterSpec {
    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size as u64))
    }

    pub fn matches(&self, pattern: &str) -> bool {
        matches(&self.name, pattern)
    }

    /// Whether only products and lookups read it, and not from four bits.
    pub fn is_plain_matrix(&self) -> bool {
        let is_table =
            ["decoder.embedding.weight", "decoder.head.weight"].contains(&self.name.as_str());
        (self.is_projection || is_table) && self.nf4.is_none()
    }

    /// What the two halves of its adapter would be called.
    pub fn adapter_names(&self) -> Option<[String; 2]> {
        let layer = self.name.strip_suffix(".weight")?;
        Some(["lora_a", "lora_b"].map(|half| format!("{layer}.{half}")))
    }

    pub fn comes_from(&self, pretrained: &Pretrained) -> bool {
        !self.is_adapter && pretrained.parts.contains(&self.part)
    }

    /// A checkpoint refers to frozen pretrained weights instead of copying them.
    pub fn is_saved(&self, model: &Model) -> bool {
        self.is_trained || !model.pretrained.iter().any(|pretrained| self.comes_from(pretrained))
    }

    /// The factor on the learning rate, and the weight decay.
    pub fn lr_scale_and_decay(&self, optimizer: &Optimizer) -> (f64, f64) {
        let usual_decay = if self.decays { optimizer.weight_decay } else { 0.0 };
        match optimizer.groups.iter().find(|group| self.matches(&group.parameters)) {
            Some(group) => (group.lr_scale, group.weight_decay.unwrap_or(usual_decay)),
            None => (1.0, usual_decay),
        }
    }
}
