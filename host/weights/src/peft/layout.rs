//! Which tensors a model's adapter has, and its config. It needs no weights, so `build` knows it.

use std::collections::HashSet;

use recipec_plan::parameters::{ParameterSpec, matches};
use recipec_plan::schema::{Export, Lora, Model};
use recipec_plan::tensor_map::{Mapping, expand, with_new_prefix};
use serde_json::{Map, Value, json};

pub const PREFIX: &str = "base_model.model.";
pub(super) const TIED_HEAD: &str = "lm_head";
pub(super) const EMBEDDING: &str = "decoder.embedding.weight";

pub struct Layout<'a> {
    /// Each after the name that its halves' names start with.
    pub adapted: Vec<(String, Mapping<'a>)>,
    /// What is saved whole, each after its name.
    pub saved: Vec<(String, Mapping<'a>)>,
    /// `adapter_config.json`, without the base.
    pub config: Value,
}

pub(super) fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(module, _)| module)
}

/// As the loaded model holds and names the parameters.
pub(super) fn loaded_mappings<'a>(export: &Export, specs: &'a [ParameterSpec]) -> Vec<Mapping<'a>> {
    let stacks = expand(&export.stacks, specs);
    let stacked: HashSet<_> =
        stacks.iter().flat_map(|stack| &stack.parameters).map(|spec| &spec.name).collect();
    let mut mappings = expand(&export.tensors, specs);
    mappings.retain(|mapping| !stacked.contains(&mapping.parameters[0].name));
    let renamed = |mapping: Mapping<'a>| Mapping {
        name: with_new_prefix(&export.module_renames, &mapping.name),
        ..mapping
    };
    mappings.into_iter().chain(stacks).map(renamed).collect()
}

/// peft wraps a module once for each of its stacks, so the first ends up innermost.
fn with_stems(adapted: Vec<Mapping>) -> Vec<(String, Mapping)> {
    let stem = |(place, mapping): (usize, &Mapping)| {
        let module = module_of(&mapping.name);
        let later = adapted[place + 1..].iter().take_while(|_| mapping.stacked.is_some());
        let wrappers = later.filter(|it| it.stacked.is_some() && module_of(&it.name) == module);
        format!("{PREFIX}{module}{}", ".base_layer".repeat(wrappers.count()))
    };
    let stems = Vec::from_iter(adapted.iter().enumerate().map(stem));
    stems.into_iter().zip(adapted).collect()
}

impl<'a> Layout<'a> {
    /// The error says why this model has no adapter to write.
    pub fn of(model: &Model, specs: &'a [ParameterSpec]) -> Result<Self, String> {
        let lora = model.lora.as_ref().ok_or("the run has no `lora_rank`")?;
        let export = model.export.as_ref().ok_or("transformers has no such architecture")?;
        if !matches!(&model.pretrained[..], [base] if base.stored.is_some() && base.parts == model.parts())
        {
            return Err("it does not start from one stored model".to_owned());
        }
        if let Some(spec) = specs.iter().find(|spec| spec.added_rows > 0 && !spec.is_trained) {
            return Err(format!("`{}` gains rows, and is frozen", spec.name));
        }

        let names: HashSet<_> = specs.iter().map(|spec| &spec.name).collect();
        let has_adapter = |spec: &&&ParameterSpec| {
            spec.adapter_names().is_some_and(|[down, _]| names.contains(&down))
        };
        let mappings = loaded_mappings(export, specs);
        let mut sorted = Sorted::default();
        for mapping in &mappings {
            let counts =
                Vec::from_iter(mapping.matrices().map(|it| it.iter().filter(has_adapter).count()));
            if counts.iter().any(|count| *count != counts[0]) {
                return Err(format!(
                    "`{}` stacks experts, so all of them need the same adapters",
                    mapping.name
                ));
            }
            sorted.add(mapping, counts[0], export, lora);
        }
        sorted.check(export)?;

        let named = |mapping: &Mapping<'a>| (format!("{PREFIX}{}", mapping.name), mapping.clone());
        let mut saved =
            Vec::from_iter(mappings.iter().filter(|it| sorted.saves(&it.name)).map(named));
        // peft unties a saved embedding, which would leave the head as it was.
        let is_tied = !specs.iter().any(|spec| spec.name == "decoder.head.weight");
        let table = saved.iter().find(|(_, it)| is_tied && it.parameters[0].name == EMBEDDING);
        if let Some((_, table)) = table.cloned() {
            saved.push((format!("{PREFIX}{TIED_HEAD}.weight"), table));
            sorted.whole.push(TIED_HEAD.to_owned());
        }
        let config = sorted.config(lora);
        Ok(Self { adapted: with_stems(sorted.adapted), saved, config })
    }
}

/// The loaded model's modules, by what the adapter does with them.
#[derive(Default)]
struct Sorted<'a> {
    adapted: Vec<Mapping<'a>>,
    targets: Vec<String>,
    whole: Vec<String>,
    ranks: Map<String, Value>,
    alphas: Map<String, Value>,
    /// A module that transformers fuses with its like, and that has no adapter.
    plain_fused: Option<String>,
}

impl<'a> Sorted<'a> {
    /// Where a matrix joins several projections, so many `adapters` are joined too.
    fn add(&mut self, mapping: &Mapping<'a>, adapters: usize, export: &Export, lora: &Lora) {
        let module = module_of(&mapping.name).to_owned();
        let fused = export.fused_modules.iter().find(|name| module.ends_with(&format!(".{name}")));
        let is_trained = mapping.parameters.iter().any(|spec| spec.is_trained);
        if is_trained && !self.whole.contains(&module) {
            self.whole.push(module.clone());
        }
        if adapters == 0 {
            if fused.is_some() && (is_trained || self.plain_fused.is_none()) {
                self.plain_fused = Some(module);
            }
            return;
        }
        if adapters > 1 {
            let target = if mapping.stacked.is_some() { &mapping.name } else { &module };
            let rank = adapters * lora.rank;
            self.ranks.insert(target.clone(), rank.into());
            self.alphas.insert(target.clone(), (lora.scale() * rank as f64).into());
        }
        let target = fused.cloned().unwrap_or(module);
        if mapping.stacked.is_none() && !self.targets.contains(&target) {
            self.targets.push(target);
        }
        self.adapted.push(mapping.clone());
    }

    fn stacks(&self) -> impl Iterator<Item = &String> {
        self.adapted.iter().filter(|it| it.stacked.is_some()).map(|it| &it.name)
    }

    /// A module is saved with all that lies within it.
    fn saves(&self, name: &str) -> bool {
        self.whole.iter().any(|module| matches(name, module))
    }

    fn check(&self, export: &Export) -> Result<(), String> {
        let adapts_fused = self.targets.iter().any(|target| export.fused_modules.contains(target));
        if let Some(module) =
            self.plain_fused.as_ref().filter(|it| adapts_fused || self.whole.contains(it))
        {
            return Err(format!(
                "transformers fuses `{module}` with its like, so all of them need an adapter, or none may change"
            ));
        }
        let stacks = self.stacks().map(|name| module_of(name));
        match self.targets.iter().map(String::as_str).chain(stacks).find(|it| self.saves(it)) {
            Some(module) => Err(format!("`{module}` trains both whole and through an adapter")),
            None => Ok(()),
        }
    }

    fn config(&self, lora: &Lora) -> Value {
        let is_within =
            |module: &String| self.whole.iter().any(|it| it != module && matches(module, it));
        let outermost = Vec::from_iter(self.whole.iter().filter(|module| !is_within(module)));
        let mut config = json!({
            "peft_type": "LORA",
            "inference_mode": true,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": lora.dropout,
            "bias": "none",
            "fan_in_fan_out": self.adapted.iter().any(|it| it.transposed && it.stacked.is_none()),
            "target_modules": self.targets,
            "rank_pattern": self.ranks,
            "alpha_pattern": self.alphas,
            "modules_to_save": Some(outermost).filter(|modules| !modules.is_empty()),
        });
        if self.stacks().next().is_some() {
            config["target_parameters"] = self.stacks().cloned().collect();
        }
        config
    }
}
