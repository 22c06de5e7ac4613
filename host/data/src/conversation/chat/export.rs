//! What an exported template must add, to give the ids that were trained on.

use recipec_plan::Result;
use serde_json::json;

use super::Chat;
use crate::TextCodec;
use crate::conversation::{Conversation, Role, Turn};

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
        Ok(self.template.preamble(added_end) + &self.leading_token(codec)?)
    }

    /// Jinja for the leading token, if the template does not write it: transformers adds none to
    /// a chat. What a template starts with may depend on tools and on a system message.
    fn leading_token(&self, codec: &TextCodec) -> Result<String> {
        let Some(id) = codec.leading_id() else { return Ok(String::new()) };
        let question = if self.processor.is_some() { "<image>Which?" } else { "Which?" };
        let plain = Conversation::from(vec![Turn::new(Role::User, question)]);
        let mut with_system = plain.clone();
        let mut with_tools = plain.clone();
        with_system.turns.insert(0, Turn::new(Role::System, "Be brief."));
        let parameters = json!({ "type": "object", "properties": {}, "required": [] });
        let function = json!({ "name": "look", "description": "Looks", "parameters": parameters });
        with_tools.tools.push(json!({ "type": "function", "function": function }));

        let usual = self.missing_start(codec, id, &plain)?;
        let mut expression = json!(usual).to_string();
        for (conversation, condition) in
            [(with_system, "messages[0].role == 'system'"), (with_tools, "tools")]
        {
            if let Some(own) =
                self.missing_start(codec, id, &conversation).ok().filter(|own| *own != usual)
            {
                expression = format!("{} if {condition} else ({expression})", json!(own));
            }
        }
        // The comment takes the line end with it.
        Ok(if expression == r#""""# {
            String::new()
        } else {
            format!("{{{{- {expression} }}}}{{# BOS #}}\n")
        })
    }

    fn missing_start(&self, codec: &TextCodec, id: u32, asked: &Conversation) -> Result<String> {
        let prompt =
            self.template.render(&self.template.messages(asked), asked.turns.len(), true)?;
        let ids = codec.encode(&prompt)?;
        let token = codec.decode(&[id])?;
        if ids.first() == Some(&id) {
            return Ok(String::new());
        }
        // Some tokenizers put a space before a text, and not after a token.
        let needs_space = codec.encode(&format!("{token}{prompt}"))?.get(1..) != Some(&ids[..]);
        Ok(if needs_space { token + " " } else { token })
    }
}
