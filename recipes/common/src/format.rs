//! The tokenizer and the chat template that the user asks for, with the tokens that they add.

use recipec_sdk::schema::{Conversations, Model};
use recipec_sdk::{BoundSource, Code, Problem, RecipeContext, Result, TokenizerHandle};

use crate::templates::{self, CHATML_TOKENS, Template};

#[derive(Default)]
pub struct Format {
    named: Option<Template>,
    /// From the `template` input.
    given: Option<String>,
    tokens: Vec<String>,
    /// Whether the model has to learn some of `tokens`.
    has_new_tokens: bool,
}

/// Those of the form `<|name|>`.
fn marked_tokens(template: &str) -> impl Iterator<Item = String> {
    let is_name = |name: &&str| name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    let names = template.split("<|").skip(1).filter_map(|rest| Some(rest.split_once("|>")?.0));
    names.filter(is_name).map(|name| format!("<|{name}|>"))
}

/// With the control tokens that it writes.
fn read_template(
    context: &mut RecipeContext,
    sources: &[BoundSource],
) -> Result<(String, Vec<String>)> {
    let refusal = |message: &str| {
        let problem = Problem::error(Code::BadTemplate, message).at("template");
        problem.hint("bind one Jinja file in UTF-8, or one model that has a chat template")
    };
    match sources {
        [file] if file.kind == "file" => {
            let text = String::from_utf8(recipec_sdk::read(file, "")?)
                .map_err(|_| refusal("the template is not UTF-8"))?;
            let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
            let tokens = marked_tokens(&text).collect();
            Ok((text, tokens))
        }
        [_] => {
            let other = context.tokenizer("hf-tokenizer", sources)?;
            let text = other.chat_template.ok_or_else(|| refusal("this has no chat template"))?;
            Ok((text, other.template_tokens))
        }
        _ => Err(refusal("`template` is bound more than once").into()),
    }
}

/// An adapter's own tokenizer has the tokens and the template that it was trained with.
fn tokenizer_sources(context: &RecipeContext, usual: &[BoundSource]) -> Result<Vec<BoundSource>> {
    let (chosen, adapter) = (context.input("tokenizer"), context.input("adapter"));
    Ok(match &adapter[..] {
        _ if !chosen.is_empty() => chosen,
        [folder]
            if folder.kind == "folder"
                && recipec_sdk::entries(folder, "")?.iter().any(|it| it == "tokenizer.json") =>
        {
            adapter
        }
        _ => usual.to_vec(),
    })
}

impl Format {
    pub fn of(
        context: &mut RecipeContext,
        named: Option<Template>,
        special_tokens: Option<&[String]>,
    ) -> Result<Self> {
        let asked = special_tokens.unwrap_or_default();
        let mut format = Self { named, has_new_tokens: !asked.is_empty(), ..Self::default() };
        let sources = context.input("template");
        if !sources.is_empty() {
            context.refuse_unused(&[("template", named.is_some())], "a `template` is bound");
            let (text, tokens) = read_template(context, &sources)?;
            (format.given, format.tokens) = (Some(text), tokens);
        } else if let Some(Template::Chatml) = named {
            format.tokens = CHATML_TOKENS.map(str::to_owned).into();
        }
        if asked.iter().any(|token| token.trim().is_empty()) {
            let problem = Problem::error(Code::InvalidValue, "a special token is blank");
            return Err(problem.at("special_tokens").hint("leave it out").into());
        }
        format.tokens.extend_from_slice(asked);
        Ok(format)
    }

    /// That of the `tokenizer` input, an adapter or else `usual`; bytes if there is none. The model
    /// needs the tokens of `own` in any case.
    pub fn tokenizer(
        &mut self,
        context: &mut RecipeContext,
        usual: &[BoundSource],
        own: &[&str],
    ) -> Result<TokenizerHandle> {
        let sources = tokenizer_sources(context, usual)?;
        let plugin = if sources.is_empty() { "bytes" } else { "hf-tokenizer" };
        let plain = context.tokenizer_with_tokens(plugin, &sources, own)?;
        if self.tokens.is_empty() {
            return Ok(plain);
        }
        let all = Vec::from_iter(own.iter().copied().chain(self.tokens.iter().map(String::as_str)));
        let extended = context.tokenizer_with_tokens(plugin, &sources, &all)?;
        self.has_new_tokens |= extended.vocab_size > plain.vocab_size;
        Ok(extended)
    }

    /// Once it is settled what is frozen.
    pub fn train_new_rows(&self, context: &mut RecipeContext, model: &mut Model) {
        if !self.has_new_tokens {
            return;
        }
        let tables = ["decoder.embedding", "decoder.head"];
        let tables = &tables[..if model.decoder.tied_head { 1 } else { 2 }];
        let is_frozen = |table: &&str| model.frozen.iter().any(|it| table.starts_with(it.as_str()));
        if let Some(lora) = &mut model.lora {
            lora.modules_to_save.extend(tables.iter().map(|&table| table.to_owned()));
        } else if tables.iter().any(is_frozen) {
            let message = "tokens are added, and their rows in the language model are frozen";
            let hint = "train the language model, or adapters with `--set lora_rank=16`";
            context.report(Problem::error(Code::Conflict, message).at("freeze").hint(hint));
        }
    }

    pub fn choose(self, usual: Template, image_token: &str, reader: &mut Conversations) {
        match self.given {
            Some(text) => reader.template = Some(text),
            None => templates::choose(self.named.unwrap_or(usual), image_token, reader),
        }
    }
}
