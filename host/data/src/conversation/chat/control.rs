//! Keeps a template's control tokens apart from the same letters in a message.

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, MatchKind};
use recipec_plan::schema::AddedToken;
use recipec_plan::{Code, Problem};
use serde_json::Value;

use super::only;
use crate::TextCodec;
use crate::conversation::{Conversation, fault};

/// A noncharacter. No token reaches across it, and it is not encoded.
const BREAK: char = '\u{fdd0}';

pub(super) struct ControlTokens {
    tokens: Vec<AddedToken>,
    finder: AhoCorasick,
}

/// Such as `<think>`, which data sets write into their messages on purpose.
fn belongs_in_message(token: &str) -> bool {
    let name = token.to_lowercase();
    ["think", "arg_", "<tool_response>", "</tool_response>", "tools>"]
        .iter()
        .any(|word| name.contains(word))
        || (name.contains("tool") && name.contains("call"))
}

impl ControlTokens {
    /// `frame` holds all that the template and the processor write around messages.
    pub fn among(frame: &str, codec: &TextCodec) -> Result<Self, Problem> {
        let special = codec.spec().special;
        let is_control = |token: &&AddedToken| {
            let is_mark = token.special || token.content.starts_with(['<', '[']);
            [special.bos, special.eos, special.pad].contains(&Some(token.id))
                || (is_mark
                    && frame.contains(&token.content)
                    && !belongs_in_message(&token.content))
        };
        let tokens = Vec::from_iter(codec.spec().added_tokens.iter().filter(is_control).cloned());
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|token| &token.content))
            .map_err(|error| Problem::error(Code::BadTokenizer, error.to_string()))?;
        Ok(Self { tokens, finder })
    }

    /// Where the token ends that starts `text`, after any white space.
    pub fn leading(&self, text: &str) -> Option<usize> {
        self.finder
            .find(text)
            .filter(|found| text[..found.start()].trim().is_empty())
            .map(|found| found.end())
    }

    pub fn ends(&self, text: &str) -> bool {
        self.tokens.iter().any(|token| text.ends_with(&token.content))
    }

    fn escape_text(&self, text: &mut String) {
        let mut from = 0;
        let mut escaped = String::new();
        while let Some(found) = self.finder.find(&text[from..]) {
            let after = text.ceil_char_boundary(from + found.start() + 1);
            escaped.extend([&text[from..after], BREAK.encode_utf8(&mut [0; 4])]);
            from = after;
        }
        text.replace_range(..from, &escaped);
    }

    fn escape_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.escape_text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape_value(item)),
            Value::Object(fields) => self.escape_fields(fields),
            _ => {}
        }
    }

    fn escape_fields(&self, fields: &mut serde_json::Map<String, Value>) {
        for (mut key, mut value) in std::mem::take(fields) {
            self.escape_text(&mut key);
            self.escape_value(&mut value);
            fields.insert(key, value);
        }
    }

    /// Breaks each control token in what the user wrote, so that it is encoded as text.
    pub fn escape(&self, conversation: &mut Conversation) -> Result<(), Problem> {
        conversation.tools.iter_mut().for_each(|tool| self.escape_value(tool));
        self.escape_fields(&mut conversation.variables);
        for turn in &mut conversation.turns {
            let was_clean = !turn.text().contains(BREAK);
            let texts = [&mut turn.reasoning, &mut turn.name, &mut turn.call_id];
            turn.parts.iter_mut().flatten().chain(texts).for_each(|text| self.escape_text(text));
            for call in &mut turn.calls {
                [&mut call.name, &mut call.id].into_iter().for_each(|text| self.escape_text(text));
                self.escape_fields(&mut call.arguments);
            }
            // A token of one letter, or one around a picture.
            if !was_clean || self.finder.is_match(&turn.text()) {
                return Err(fault(
                    "a message holds a control character that cannot be kept as text",
                    "remove it",
                ));
            }
        }
        Ok(())
    }
}

/// Encodes texts that begin alike, as the prompts of one conversation do, without starting anew.
pub(super) struct Encoder<'a> {
    codec: &'a TextCodec,
    control: &'a ControlTokens,
    known: HashMap<String, Vec<u32>>,
}

impl<'a> Encoder<'a> {
    pub fn new(codec: &'a TextCodec, control: &'a ControlTokens) -> Self {
        Self { codec, control, known: HashMap::new() }
    }

    /// With the leading token, once.
    pub fn encode(&mut self, text: &str) -> Result<Vec<u32>, Problem> {
        // A tokenizer starts afresh at these, whatever precedes them.
        let cuts = self.control.finder.find_iter(text).filter(|found| {
            let token = &self.control.tokens[found.pattern().as_usize()];
            !(token.lstrip || token.single_word || token.normalized)
        });
        let (mut ids, mut start) = (Vec::new(), 0);
        for end in cuts.map(|found| found.start()).chain([text.len()]) {
            let segment = &text[std::mem::replace(&mut start, end)..end];
            if !self.known.contains_key(segment) {
                let (first, rest) = segment.split_once(BREAK).unwrap_or((segment, ""));
                let ids =
                    [self.codec.encode(first).map_err(only)?, self.continuation(rest)?].concat();
                self.known.insert(segment.to_owned(), ids);
            }
            ids.extend(&self.known[segment]);
        }
        if let Some(bos) = self.codec.leading_id().filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// Without the space that some tokenizers put before a text.
    pub fn continuation(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let encode = |text: &str| self.codec.encode(text).map_err(only);
        let mut ids = Vec::new();
        for piece in text.split(BREAK).filter(|piece| !piece.is_empty()) {
            match encode(&format!("\n{piece}"))?.strip_prefix(&encode("\n")?[..]) {
                Some(own) => ids.extend(own),
                None => ids.extend(encode(piece)?),
            }
        }
        Ok(ids)
    }
}

pub(super) fn unescaped(text: &str) -> String {
    text.replace(BREAK, "")
}
