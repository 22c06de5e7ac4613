//! What an exported template must add, to give the ids that were trained on.

use recipec_plan::Result;
use serde_json::json;

use super::Chat;
use crate::TextCodec;
use crate::conversation::{Role, Turn};

impl Chat {
    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    /// Jinja to put before a template.
    pub(crate) fn export_preamble(&self, codec: &TextCodec) -> Result<String> {
        let added_end = match &self.serving {
            Some(serving) => &serving.ending.added,
            None => self.brackets.added_end.as_deref().unwrap_or_default(),
        };
        let start = self
            .missing_start(codec)?
            .map(|text| format!("{{{{- {} }}}}{{# BOS #}}\n", json!(text)));
        Ok(self.template.preamble(added_end) + &start.unwrap_or_default())
    }

    /// The leading token, if the template does not write it. transformers adds none to a chat.
    fn missing_start(&self, codec: &TextCodec) -> Result<Option<String>> {
        let Some(id) = codec.leading_id() else { return Ok(None) };
        let question = if self.processor.is_some() { "<image>Which?" } else { "Which?" };
        let prompt = self.render(&[Turn::new(Role::User, question)], true)?;
        let (ids, token) = (codec.encode(&prompt)?, codec.decode(&[id])?);
        if ids.first() == Some(&id) {
            return Ok(None);
        }
        // Some tokenizers put a space before a text, and not after a token.
        let needs_space = codec.encode(&format!("{token}{prompt}"))?.get(1..) != Some(&ids[..]);
        Ok(Some(if needs_space { token + " " } else { token }))
    }
}
