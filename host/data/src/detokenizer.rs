//! Text from ids as they are generated.

use recipec_plan::Result;

use crate::TextCodec;

/// Turns generated ids into text as they come. A token's text depends on its neighbours, and a
/// character may span several tokens.
pub struct Detokenizer<'a> {
    codec: &'a TextCodec,
    /// Ids that are already shown, kept as context, and then those that are not.
    window: Vec<u32>,
    shown: usize,
}

impl<'a> Detokenizer<'a> {
    pub fn after(codec: &'a TextCodec, prompt: &[u32]) -> Self {
        Self { codec, window: prompt.to_vec(), shown: prompt.len() }
    }

    /// The text that `id` completes, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        // Each of many tokens in a row may end inside a character.
        const MOST_HELD_BACK: usize = 64;
        self.window.push(id);
        let text = self.pending()?;
        let is_waiting = text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER);
        if is_waiting && self.window.len() - self.shown < MOST_HELD_BACK {
            return Ok(String::new());
        }
        self.window.drain(..self.shown);
        self.shown = self.window.len();
        Ok(text)
    }

    /// The text that is still held back.
    pub fn pending(&self) -> Result<String> {
        let before = self.codec.decode(&self.window[..self.shown])?;
        match self.codec.decode(&self.window)?.strip_prefix(&before) {
            Some(text) => Ok(text.to_owned()),
            None => self.codec.decode(&self.window[self.shown..]),
        }
    }
}
