//! What a family's file provides.

use recipec_sdk::schema::{Export, Model, StoredWeights};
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
}
