//! LLaVA's two prompt formats, as chat templates. `IMAGE` stands for the picture's token.

use recipec_sdk::schema::Conversations;

use crate::parameters::Template;

/// The picture, the caption and a line end. The question is left out.
const PLAIN: &str = r#"
{%- set turns = messages | rejectattr("role", "equalto", "system") | list -%}
{%- if turns | length > 2 -%}{{- raise_exception("`plain` takes one question and one answer") -}}{%- endif -%}
{%- for turn in turns -%}
  {%- for part in turn.content -%}
    {%- if part.type == "image" -%}IMAGE{%- elif turn.role == "assistant" -%}{{- part.text -}}{%- endif -%}
  {%- endfor -%}
  {%- if turn.role == "assistant" -%}{{- "\n" -}}{%- endif -%}
{%- endfor -%}"#;

/// Vicuna's format, with the system message that it was trained on. Pictures lead their turn.
const V1: &str = r#"
{%- if messages[0].role != "system" -%}
  {{- "A chat between a curious user and an artificial intelligence assistant. " -}}
  {{- "The assistant gives helpful, detailed, and polite answers to the user's questions. " -}}
{%- endif -%}
{%- for turn in messages -%}
  {{- {"system": "", "user": "USER: ", "assistant": "ASSISTANT: "}[turn.role] -}}
  {%- for part in turn.content if part.type == "image" -%}{{- "IMAGE\n" -}}{%- endfor -%}
  {{- turn.content | selectattr("type", "equalto", "text") | map(attribute="text") | join("") | trim -}}
  {{- eos_token if turn.role == "assistant" else " " -}}
{%- endfor -%}
{%- if add_generation_prompt -%}ASSISTANT:{%- endif -%}"#;

pub fn choose(template: Template, image_token: &str, reader: &mut Conversations) {
    let (text, end_of_turn) = match template {
        Template::Model => return,
        Template::Plain => (PLAIN, Some("\n".to_owned())),
        Template::V1 => (V1, None),
    };
    (reader.template, reader.end_of_turn) =
        (Some(text.trim().replace("IMAGE", image_token)), end_of_turn);
}
