//! An export's model card. It may be published, so it names no local file.

use recipec_plan::schema::Source;
use recipec_plan::wording::{counted, printable};

use super::Exporter;

impl Exporter<'_> {
    fn repositories<'a>(&'a self, inputs: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
        let sources = inputs.filter_map(|input| self.plan.inputs.get(input)).flatten();
        let repository = |source: &'a Source| match source {
            Source::Hub { repository, .. } => Some(repository.trim_start_matches("datasets/")),
            _ => None,
        };
        sources.filter_map(repository).collect()
    }

    pub(super) fn card(&self, is_adapter: bool) -> String {
        let plan = &self.plan;
        let bases = self.repositories(plan.model.pretrained.iter().map(|it| &it.input));
        let data = self.repositories([&plan.data.train].into_iter());
        let mut lines = vec![
            "---".to_owned(),
            format!("library_name: {}", if is_adapter { "peft" } else { "transformers" }),
            "tags: [recipec]".to_owned(),
        ];
        let listed =
            [("base_model", bases), ("datasets", data)].into_iter().filter(|it| !it.1.is_empty());
        lines.extend(listed.map(|(key, names)| format!("{key}: {}", serde_json::json!(names))));
        lines.push("---\n".to_owned());

        let what = match &plan.model.lora {
            Some(lora) if is_adapter => format!("A LoRA adapter of rank {}", lora.rank),
            Some(lora) => format!("A model with merged LoRA adapters of rank {}", lora.rank),
            None if plan.model.pretrained.is_empty() => "A model from random weights".to_owned(),
            None => "A fine-tuned model".to_owned(),
        };
        lines.push(format!(
            "{what}, trained with recipec for {} of {}, at a peak rate of {:e}.",
            counted(self.stored.steps, "step"),
            counted(plan.train.global_batch as u64, "sample"),
            plan.optimizer.lr
        ));
        lines.extend(self.merged_base().filter(|_| !is_adapter).map(|text| format!("\n{text}")));
        printable(&lines.join("\n")) + "\n"
    }
}
