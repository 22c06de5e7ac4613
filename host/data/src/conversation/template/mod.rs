//! Renders Jinja chat templates as transformers does, under a limit on their work.

mod preamble;
mod python;

use std::fmt::Write;

use chrono::NaiveDate;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use recipec_plan::{Code, Problem, Result};
use serde_json::json;

pub(super) use self::python::dumps;
use super::{Call, Conversation, MARKER, Role, Turn, fault};
use crate::confinement::{Confinement, Program};

const FUEL: u64 = 5_000_000;
const NAME: &str = "chat";

pub(super) struct Template {
    environment: Environment<'static>,
    /// Whether a message's content may be a list of typed parts.
    takes_parts: bool,
    /// Whether a message without pictures is given as a string.
    prefers_strings: bool,
    takes_arguments_as_text: bool,
    image_token: String,
}

/// A conversation as a template's values, which are made once for all its prompts.
pub(super) struct Messages {
    pub turns: Vec<Value>,
    variables: Value,
}

/// Templates that print today's date get the start of 2025, so that a plan's samples never change.
fn strftime_now(format: &str) -> Result<String, Error> {
    let day = NaiveDate::from_ymd_opt(2025, 1, 1).unwrap_or_default();
    let mut text = String::new();
    let written = write!(text, "{}", day.and_time(Default::default()).and_utc().format(format));
    written.map(|()| text).map_err(|_| Error::new(ErrorKind::InvalidOperation, "a bad date format"))
}

fn environment(has_first_rules: bool) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    if has_first_rules {
        const DATE: [(&str, &str); 5] =
            [("%Y", "2025"), ("%m", "01"), ("%d", "01"), ("%b", "Jan"), ("%B", "January")];
        environment.add_function("strftime_now", |format: String| {
            DATE.iter().fold(format, |text, (code, part)| text.replace(code, part))
        });
        environment.add_filter("tojson", |value: Value, _: minijinja::value::Kwargs| {
            json!(value).to_string()
        });
        return environment;
    }
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("string", python::string);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::string(value))?));
    environment
}

impl Template {
    /// `tokens` are the variables that hold special tokens, such as `eos_token`.
    pub fn new(
        source: &str,
        tokens: Vec<(&'static str, String)>,
        image_token: Option<&str>,
        has_first_rules: bool,
    ) -> Result<Self> {
        let mut environment = environment(has_first_rules);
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
            prefers_strings: false,
            takes_arguments_as_text: false,
            image_token: image_token.unwrap_or(MARKER).to_owned(),
        };
        let exchange = |question| {
            vec![Turn::new(Role::User, question), Turn::new(Role::Assistant, "This one.")]
        };
        let try_out = |template: &Self, turns: &[Turn]| {
            let messages = template.messages(&turns.to_vec().into());
            template.try_render(&messages, turns.len(), false)
        };
        let probe = exchange(if image_token.is_some() { "<image>Which?" } else { "Which?" });
        template.takes_parts = try_out(&template, &probe).is_ok_and(|text| {
            text.contains("This one.")
                && text.contains(image_token.unwrap_or_default())
                && !text.contains("\"type\"")
                && !text.contains("'type'")
        });
        try_out(&template, &probe).map_err(|error| broken(&error))?;
        template.prefers_strings = !has_first_rules;
        template.prefers_strings &= try_out(&template, &exchange("Which?"))
            .is_ok_and(|text| text.contains("Which?") && text.contains("This one."));
        template.takes_arguments_as_text =
            try_out(&template, &Conversation::with_a_call().turns[..2]).is_err();
        Ok(template)
    }

    fn call(&self, Call { id, name, arguments }: &Call) -> serde_json::Value {
        let arguments = json!(arguments);
        let arguments =
            if self.takes_arguments_as_text { dumps(&arguments).into() } else { arguments };
        let mut call =
            json!({ "type": "function", "function": { "name": name, "arguments": arguments } });
        if !id.is_empty() {
            call["id"] = json!(id);
        }
        call
    }

    pub fn message(&self, turn: &Turn) -> Value {
        let typed = |part: &Option<String>| match part {
            Some(text) => json!({ "type": "text", "text": text }),
            None => json!({ "type": "image" }),
        };
        let plain = |part: &Option<String>| {
            part.clone().unwrap_or_else(|| format!("{}\n", self.image_token))
        };
        let content =
            match self.takes_parts && (!self.prefers_strings || turn.parts.contains(&None)) {
                true => turn.parts.iter().map(typed).collect(),
                false => json!(turn.parts.iter().map(plain).collect::<String>()),
            };
        let mut message = json!({ "role": turn.role, "content": content });
        let texts = [
            ("reasoning_content", &turn.reasoning),
            ("thinking", &turn.reasoning),
            ("name", &turn.name),
            ("tool_call_id", &turn.call_id),
        ];
        texts
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .for_each(|(key, text)| message[key] = json!(text));
        if !turn.calls.is_empty() {
            message["tool_calls"] = turn.calls.iter().map(|call| self.call(call)).collect();
        }
        Value::from_serialize(message)
    }

    pub fn messages(
        &self,
        Conversation { turns, tools, variables, .. }: &Conversation,
    ) -> Messages {
        let tools = Some(tools).filter(|tools| !tools.is_empty());
        Messages {
            turns: turns.iter().map(|turn| self.message(turn)).collect(),
            variables: context! { tools, documents => (), ..Value::from_serialize(variables) },
        }
    }

    fn try_render(
        &self,
        all: &Messages,
        count: usize,
        add_generation_prompt: bool,
    ) -> Result<String, Error> {
        let _confinement = Confinement::of(Program::Template, 0);
        let messages = Value::from(all.turns[..count].to_vec());
        let template = self.environment.get_template(NAME)?;
        template.render(context! { messages, add_generation_prompt, ..all.variables.clone() })
    }

    /// The first `count` messages.
    pub fn render(
        &self,
        all: &Messages,
        count: usize,
        add_generation_prompt: bool,
    ) -> Result<String, Problem> {
        self.try_render(all, count, add_generation_prompt).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            fault(
                format!("the template refuses a conversation: {cause}"),
                "choose another with `--set template=v1`",
            )
        })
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
