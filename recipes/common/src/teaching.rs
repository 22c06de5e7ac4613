//! Distilling from the `teacher` input.

use recipec_sdk::schema::{Distillation, Objective};
use recipec_sdk::{Code, Problem, RecipeContext, Result, TokenizerHandle};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::pretrained_decoder;

#[derive(Default, Deserialize, JsonSchema)]
pub struct Teaching {
    /// The share of the loss that is the divergence from `teacher`; 0.5 unless set.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub teacher_weight: Option<f64>,
    /// Softens both models' distributions in that divergence; 1 unless set.
    #[schemars(range(min = 0.05, max = 100))]
    pub teacher_temperature: Option<f64>,
}

impl Teaching {
    /// `tokenizer` is the student's.
    pub fn objective(
        &self,
        context: &mut RecipeContext,
        tokenizer: &TokenizerHandle,
    ) -> Result<Option<Objective>> {
        if context.bound("teacher").is_none() {
            let set = [
                ("teacher_weight", self.teacher_weight.is_some()),
                ("teacher_temperature", self.teacher_temperature.is_some()),
            ];
            context.refuse_unused(&set, "no `teacher` is bound");
            return Ok(None);
        }

        let mut teacher = pretrained_decoder(context, "teacher", 0, None)?;
        teacher.frozen = vec!["decoder".to_owned()];
        let own = context.tokenizer("hf-tokenizer", &context.input("teacher"))?;
        if own.vocabulary != tokenizer.vocabulary {
            let message = format!(
                "the teacher's vocabulary, of {} ids, is not the model's, of {}: some id is another token in each",
                own.vocab_size, tokenizer.vocab_size
            );
            let hint = "bind a teacher of the same family, or have it write the answers and train on those";
            return Err(Problem::error(Code::BadTokenizer, message)
                .at("teacher")
                .hint(hint)
                .into());
        }
        let (weight, temperature) =
            (self.teacher_weight.unwrap_or(0.5), self.teacher_temperature.unwrap_or(1.0));
        Ok(Some(Objective::Distillation(Distillation::new(teacher, weight, temperature))))
    }
}
