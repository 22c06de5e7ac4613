//! Jinja that goes before an exported template, and hands it messages in the form that it had here.
//!
//! Callers give a message's content as a string or as typed parts, and most templates take only one.

use minijinja::Value;
use serde_json::json;

use super::{Messages, Template};
use crate::conversation::Conversation;

/// llama.cpp's Jinja has no `dict`, and gets the usual keys.
const REPLACING: &str = "  {%- if content == message.content -%}
    {%- set own = message -%}
  {%- elif dict is defined -%}
    {%- set own = dict(message, content=content) -%}
  {%- elif message.tool_calls -%}
    {%- set own = {'role': message.role, 'content': content, 'tool_calls': message.tool_calls, 'reasoning_content': message.reasoning_content} -%}
  {%- else -%}
    {%- set own = {'role': message.role, 'content': content, 'name': message.name, 'tool_call_id': message.tool_call_id, 'reasoning_content': message.reasoning_content} -%}
  {%- endif -%}\n";

impl Template {
    fn takes_either_form(&self) -> bool {
        let rendered = |roles: &[&str], content: &serde_json::Value| {
            let message = |role| Value::from_serialize(json!({ "role": role, "content": content }));
            let turns = roles.iter().map(message).collect();
            let messages = Messages { turns, ..self.messages(&Conversation::default()) };
            self.try_render(&messages, roles.len(), false).ok()
        };
        let text = json!("Which?");
        let parts = json!([{ "type": "text", "text": "Which?" }]);
        let roles = ["system", "user", "assistant"];
        self.takes_parts
            && [&roles[..], &roles[1..]]
                .iter()
                .all(|it| rendered(it, &text) == rendered(it, &parts))
    }

    /// `end` is added to each answer. The text is empty if the template needs no help.
    pub fn preamble(&self, end: &str) -> String {
        if end.is_empty() && self.takes_either_form() {
            return String::new();
        }
        let picture = json!(format!("{}\n", self.image_token));
        let end = Some(end).filter(|end| !end.is_empty());
        let is_text = match self.takes_parts {
            true => " and content | rejectattr('type', 'equalto', 'text') | list | length == 0",
            false => "",
        };
        let joining = format!(
            "  {{%- if content is not string{is_text} -%}}
    {{%- set parts = content -%}}
    {{%- set content -%}}
      {{%- for part in parts -%}}{{{{- part.text if part.text is string else {picture} -}}}}{{%- endfor -%}}
    {{%- endset -%}}
  {{%- endif -%}}\n"
        );
        let ending = end.map_or(String::new(), |end| {
            format!(
                "  {{%- if message.role == 'assistant' and content is string and not message.tool_calls -%}}
    {{%- set content = content.rstrip() ~ {} -%}}
  {{%- endif -%}}\n",
                json!(end)
            )
        });
        let typing = match self.takes_parts && !self.prefers_strings {
            true => {
                "  {%- set content = [{'type': 'text', 'text': content}] if content is string else content -%}\n"
            }
            false => "",
        };
        format!(
            "{{%- set as_trained = namespace(messages=[]) -%}}
{{%- for message in messages -%}}
  {{%- set content = message.content or '' -%}}
{joining}{ending}{typing}{REPLACING}  {{%- set as_trained.messages = as_trained.messages + [own] -%}}
{{%- endfor -%}}
{{%- set messages = as_trained.messages %}}\n"
        )
    }
}
