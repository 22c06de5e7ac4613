//! What a family's file provides.

use recipec_sdk::schema::{Connector, Export, Model, StoredWeights, TensorRule, Vision};
use recipec_sdk::{ExportRequest, ModelParts};
use serde_json::Value;

use crate::config::Config;

pub struct Family {
    /// Its values of `model_type`. The first is the one that is exported.
    pub model_types: &'static [&'static str],
    /// The class that loads an export, if transformers has one.
    pub architecture: Option<&'static str>,
    pub read: fn(&Config) -> Described,
    /// The config of a model that did not start from one of this family. It need not check that the
    /// model fits: the config is read back and compared.
    pub write: fn(&Model) -> Option<Value>,
    /// Adds to an export what is not in the model: tokens' ids, and further files.
    pub complete: fn(&ExportRequest, &mut Value, &mut Export) -> Option<()>,
    /// Whether it can be the language model inside another family.
    pub can_be_nested: bool,
}

impl Family {
    /// It is exported only from its source's config.
    pub const fn new(
        model_types: &'static [&'static str],
        architecture: Option<&'static str>,
        read: fn(&Config) -> Described,
    ) -> Self {
        let (write, complete) =
            (|_: &Model| None, |_: &ExportRequest, _: &mut Value, _: &mut Export| Some(()));
        Self { model_types, architecture, read, write, complete, can_be_nested: false }
    }

    pub const fn multimodal(
        model_types: &'static [&'static str],
        architecture: &'static str,
        read: fn(&Config) -> Described,
        complete: fn(&ExportRequest, &mut Value, &mut Export) -> Option<()>,
    ) -> Self {
        Self { complete, ..Self::new(model_types, Some(architecture), read) }
    }

    pub const fn language_model(
        model_types: &'static [&'static str],
        architecture: &'static str,
        read: fn(&Config) -> Described,
    ) -> Self {
        Self { can_be_nested: true, ..Self::new(model_types, Some(architecture), read) }
    }
}

/// What a config means.
#[derive(Default)]
pub struct Described {
    pub parts: ModelParts,
    pub stored: StoredWeights,
    /// Without its tensors, which are the stored ones, and without its config.
    pub export: Export,
    /// Whether it is only the language model of a larger one, whose other parts are carried.
    pub is_partial: bool,
}

impl Described {
    pub fn new(parts: ModelParts, stored: StoredWeights, export: Export) -> Self {
        Self { parts, stored, export, is_partial: false }
    }

    /// Joins an image encoder to a language model.
    pub fn with_tower(
        mut self,
        vision: Vision,
        connector: Connector,
        tensors: impl IntoIterator<Item = TensorRule>,
    ) -> Self {
        self.parts.vision = Some(vision);
        self.parts.connector = Some(connector);
        self.stored.tensors.extend(tensors);
        self
    }

    pub fn tie_head(&mut self, is_tied: bool) {
        self.parts.decoder.iter_mut().for_each(|decoder| decoder.tied_head = is_tied);
    }

    /// Leaves out any image encoder, whose tensors are then carried.
    pub fn keep_language_model(&mut self) {
        if self.parts.decoder.is_none() || self.parts.vision.take().is_none() {
            return;
        }
        self.parts.connector = None;
        self.is_partial = true;
        let StoredWeights { tensors, ignore, carried, .. } = &mut self.stored;
        let others = tensors.extract_if(.., |rule| !rule.parameters[0].starts_with("decoder."));
        carried.extend(others.map(|rule| rule.name.replace("{n}", "*")));
        carried.extend(ignore.extract_if(.., |pattern| !pattern.ends_with("lm_head")));
    }

    /// For a language model inside a larger one, where its body and its head have these prefixes.
    pub fn nested(mut self, body: &str, head: &str) -> Self {
        self.rename_tensors("model.", body);
        self.rename_tensors("lm_head", &format!("{head}lm_head"));
        self.stored.renames.clear();
        self
    }

    /// Replaces a prefix of the stored names.
    pub fn rename_tensors(&mut self, old: &str, new: &str) {
        let Self { parts, stored, export, .. } = self;
        let rules =
            stored.tensors.iter_mut().chain(&mut parts.other_layouts).chain(&mut export.stacks);
        for name in
            rules.map(|rule| &mut rule.name).chain(&mut stored.ignore).chain(&mut stored.carried)
        {
            if name.starts_with(old) {
                name.replace_range(..old.len(), new);
            }
        }
    }
}
