//! Prompts for what a user asks a model.

use recipec_plan::{Code, Problem, Result};

use super::Chat;
use crate::conversation::{Conversation, Role, Turn, mark_pictures, picture_count};
use crate::{Sample, TextCodec};

/// What comes before a question.
#[derive(Default)]
pub struct Before {
    /// For a conversation that has none of its own.
    pub system: Option<String>,
    /// Questions, each with its answer.
    pub exchanges: Vec<[String; 2]>,
}

impl Chat {
    /// The start of an answer to `question`. Pictures come first, unless `<image>` marks them.
    pub fn prompt(
        &self,
        codec: &TextCodec,
        (before, question): (&Before, &str),
        files: &[(String, Vec<u8>)],
    ) -> Result<Sample> {
        let is_bare = question.is_empty() && !files.is_empty();
        let question = if is_bare { &self.reader.caption_prompt } else { question };
        let read = if self.processor.is_some() { Turn::new } else { Turn::of_text };
        let exchange = |[asked, answer]: &[String; 2]| {
            [read(Role::User, asked), Turn::of_text(Role::Assistant, answer)]
        };
        let mut turns = Vec::from_iter(before.exchanges.iter().flat_map(exchange));
        turns.push(read(Role::User, question));
        mark_pictures(&mut turns, files.len());
        if picture_count(&turns) != files.len() {
            let message = format!(
                "the prompt marks {} pictures, and {} are given",
                picture_count(&turns),
                files.len()
            );
            return Err(Problem::error(Code::Conflict, message)
                .hint("write one `<image>` for each `--image`, or none")
                .into());
        }
        Ok(self.ask(codec, (before.system.as_deref(), turns.into()), files)?)
    }

    /// Refuses what the template would leave out.
    pub(in crate::conversation) fn ask(
        &self,
        codec: &TextCodec,
        (system, mut asked): (Option<&str>, Conversation),
        files: &[(String, Vec<u8>)],
    ) -> Result<Sample, Problem> {
        if let Some(system) = system.filter(|_| asked.turns[0].role != Role::System) {
            asked.turns.insert(0, Turn::of_text(Role::System, system));
        }
        if asked.turns.len() > 1 || !asked.tools.is_empty() {
            let mut answered = asked.clone();
            answered.turns.push(Turn::stand_in());
            self.refuse_omissions(&answered, asked.turns.len())?;
        }
        self.question(codec, asked, files)
    }
}
