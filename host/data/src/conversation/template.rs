//! Renders Jinja chat templates as transformers does, under a limit on their work.

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use recipec_plan::{Code, Problem, Result};
use serde_json::json;

use super::{MARKER, Role, Turn};
use crate::confinement::{Confinement, Program};

const FUEL: u64 = 5_000_000;
const NAME: &str = "chat";
/// Templates that print today's date get this one, so that a plan's samples never change.
const DATE: [(&str, &str); 5] =
    [("%Y", "2025"), ("%m", "01"), ("%d", "01"), ("%b", "Jan"), ("%B", "January")];

pub(super) struct Template {
    environment: Environment<'static>,
    /// Whether a message's content is a list of typed parts, not a string.
    takes_parts: bool,
    image_token: String,
}

impl Template {
    /// `tokens` are the variables that hold special tokens, such as `eos_token`.
    pub fn new(
        source: &str,
        tokens: Vec<(&'static str, String)>,
        image_token: Option<&str>,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            DATE.iter().fold(format, |text, (code, part)| text.replace(code, part))
        });
        environment.add_filter("tojson", |value: Value, _: Kwargs| json!(value).to_string());
        tokens.into_iter().for_each(|(name, token)| environment.add_global(name, token));
        // Constant expressions are worked out here.
        let confinement = Confinement::of(Program::Template, 0);
        environment
            .add_template_owned(NAME, without_generation_tags(source))
            .map_err(|error| broken(&error))?;
        drop(confinement);

        let mut template = Self {
            environment,
            takes_parts: true,
            image_token: image_token.unwrap_or(MARKER).to_owned(),
        };
        let question = if image_token.is_some() { "<image>Which?" } else { "Which?" };
        let probe = [Turn::new(Role::User, question), Turn::new(Role::Assistant, "This one.")];
        let is_faithful = |text: &String| {
            text.contains("This one.")
                && text.contains(image_token.unwrap_or_default())
                && !text.contains("\"type\"")
                && !text.contains("'type'")
        };
        template.takes_parts = template.render(&probe, false).is_ok_and(|text| is_faithful(&text));
        template.render(&probe, false).map_err(|error| broken(&error))?;
        Ok(template)
    }

    pub fn render(&self, turns: &[Turn], add_generation_prompt: bool) -> Result<String, Error> {
        let message = |turn: &Turn| {
            let typed = |part: &Option<String>| match part {
                Some(text) => json!({ "type": "text", "text": text }),
                None => json!({ "type": "image" }),
            };
            let plain = |part: &Option<String>| {
                part.clone().unwrap_or_else(|| format!("{}\n", self.image_token))
            };
            let content = match self.takes_parts {
                true => turn.parts.iter().map(typed).collect(),
                false => json!(turn.parts.iter().map(plain).collect::<String>()),
            };
            json!({ "role": turn.role, "content": content })
        };
        let messages: Vec<_> = turns.iter().map(message).collect();
        let _confinement = Confinement::of(Program::Template, 0);
        let template = self.environment.get_template(NAME)?;
        template.render(context! { messages, add_generation_prompt, tools => (), documents => () })
    }

    /// The template for transformers, whose processors pass typed parts even to one that takes
    /// strings.
    pub fn for_export(&self, source: &str) -> String {
        if self.takes_parts {
            return source.to_owned();
        }
        let picture = json!(format!("{}\n", self.image_token));
        format!(
            "{{%- set flat = namespace(messages=[]) -%}}{{%- for message in messages -%}}\
             {{%- if message.content is string -%}}{{%- set flat.messages = flat.messages + [message] -%}}{{%- else -%}}\
             {{%- set text -%}}{{%- for part in message.content -%}}\
             {{{{- {picture} if part.type == 'image' else part.text -}}}}{{%- endfor -%}}{{%- endset -%}}\
             {{%- set flat.messages = flat.messages + [{{'role': message.role, 'content': text}}] -%}}\
             {{%- endif -%}}{{%- endfor -%}}{{%- set messages = flat.messages %}}\n{source}"
        )
    }
}

/// transformers marks answers with a `generation` block, which Jinja itself does not have.
fn without_generation_tags(source: &str) -> String {
    let replace = |piece: &str| {
        let Some((tag, rest)) = piece.split_once("%}") else { return piece.to_owned() };
        match tag.trim_matches(['-', '+', ' ']) {
            "generation" => format!("{}%}}{rest}", tag.replace("generation", "if true")),
            "endgeneration" => format!("{}%}}{rest}", tag.replace("endgeneration", "endif")),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(replace).collect::<Vec<_>>().join("{%")
}

fn broken(error: &Error) -> Problem {
    Problem::error(
        Code::BadTemplate,
        format!("the chat template fails on a plain exchange: {error}"),
    )
    .at("data.reader.template")
    .hint("choose another with `--set template=v1`")
}
