//! Prompt formats, as chat templates. `IMAGE` stands for the picture's token.

use recipec_sdk::schema::Conversations;

#[derive(Clone, Copy, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Template {
    Model,
    Plain,
    V1,
    Molmo,
    Chatml,
    Alpaca,
}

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

/// Pictures come first, wherever they are marked. A system message joins the first question.
const MOLMO: &str = r#"
{{- bos_token or eos_token -}}
{%- for turn in messages -%}{%- for part in turn.content if part.type == "image" -%}IMAGE{%- endfor -%}{%- endfor -%}
{%- for turn in messages -%}
  {%- if turn.role != "assistant" and (loop.first or loop.previtem.role == "assistant") -%}{{- " User:" -}}{%- endif -%}
  {%- if turn.role == "assistant" -%}{{- " Assistant:" -}}{%- endif -%}
  {{- " " ~ turn.content | selectattr("type", "equalto", "text") | map(attribute="text") | join("") | trim -}}
  {%- if turn.role == "assistant" -%}{{- eos_token -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- " Assistant:" -}}{%- endif -%}"#;

/// Pictures lead their turn.
const CHATML: &str = r#"
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\n" -}}
  {%- for part in turn.content if part.type == "image" -%}{{- "IMAGE\n" -}}{%- endfor -%}
  {{- turn.content | selectattr("type", "equalto", "text") | map(attribute="text") | join("") -}}
  {{- "<|im_end|>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "<|im_start|>assistant\n" -}}{%- endif -%}"#;
pub(crate) const CHATML_TOKENS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];

/// Stanford Alpaca's prompt for an instruction alone. A system message replaces its opening.
const ALPACA: &str = r####"
{%- if messages[0].role != "system" -%}
  {{- "Below is an instruction that describes a task. " -}}
  {{- "Write a response that appropriately completes the request.\n\n" -}}
{%- endif -%}
{%- for turn in messages -%}
  {{- {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}[turn.role] -}}
  {%- for part in turn.content if part.type == "image" -%}{{- "IMAGE\n" -}}{%- endfor -%}
  {{- turn.content | selectattr("type", "equalto", "text") | map(attribute="text") | join("") | trim -}}
  {{- eos_token if turn.role == "assistant" else "" -}}
  {{- "\n\n" if turn.role != "assistant" or not loop.last else "" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "### Response:\n" -}}{%- endif -%}"####;

pub fn choose(template: Template, image_token: &str, reader: &mut Conversations) {
    let (text, end_of_turn) = match template {
        Template::Model => return,
        Template::Plain => (PLAIN, Some("\n".to_owned())),
        Template::V1 => (V1, None),
        Template::Molmo => (MOLMO, None),
        Template::Chatml => (CHATML, None),
        Template::Alpaca => (ALPACA, None),
    };
    reader.template = Some(text.trim().replace("IMAGE", image_token));
    reader.end_of_turn = end_of_turn;
}
