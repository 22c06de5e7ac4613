//! Cuts a long text into pieces whose ids, joined, are the ids of the whole.
//!
//! No rule about white space is safe for every tokenizer, so each cut is tried on the text
//! around it. A piece is then encoded behind the end of the one before, so that a tokenizer which
//! treats the start of a text specially does not take the piece for one.

use recipec_plan::Result;

use crate::{Reading, TextCodec};

/// How far on each side of a cut its effect is looked for.
const CONTEXT_BYTES: usize = 256;
const MOST_TRIES: usize = 200;

pub(super) struct Piece {
    text: String,
    /// The length of the start of `text` that belongs to the piece before.
    overlap: usize,
}

impl Piece {
    pub fn len(&self) -> usize {
        self.text.len()
    }

    pub fn starts_document(&self) -> bool {
        self.overlap == 0
    }

    pub fn encode(&self, codec: &TextCodec) -> Result<Vec<u32>> {
        let repeated = codec.encode(&self.text[..self.overlap])?.len();
        let mut ids = codec.encode(&self.text)?;
        ids.drain(..repeated.min(ids.len()));
        Ok(ids)
    }
}

pub(super) struct Cutter<'a> {
    codec: &'a TextCodec,
    piece_bytes: usize,
    open: Piece,
    has_content: bool,
    cuts_words: bool,
}

impl<'a> Cutter<'a> {
    pub fn new(reading: &Reading<'a>, piece_bytes: usize) -> Self {
        let open = Piece { text: String::new(), overlap: 0 };
        let cuts_words = !reading.data.has_first_rules();
        Self { codec: reading.codec, piece_bytes, open, has_content: false, cuts_words }
    }

    /// Adds text, and returns a piece if one is ready. Without a safe cut the piece just grows.
    pub fn push(&mut self, text: &str) -> Result<Option<Piece>> {
        self.has_content |= !text.trim().is_empty();
        self.open.text.push_str(text);
        if !self.has_content || self.open.len() < self.piece_bytes + 3 * CONTEXT_BYTES {
            return Ok(None);
        }
        let Some((context, cut)) = self.find_cut()? else { return Ok(None) };
        let next = Piece { text: self.open.text[context..].to_owned(), overlap: cut - context };
        self.open.text.truncate(cut);
        Ok(Some(std::mem::replace(&mut self.open, next)))
    }

    /// The last piece. A text of nothing but white space has none.
    pub fn finish(self) -> Option<Piece> {
        self.has_content.then_some(self.open)
    }

    /// Where a safe cut's context starts, and the cut. The end of a word is tried first, then
    /// punctuation, for scripts without spaces, and last any place, for a word as long as a genome.
    fn find_cut(&self) -> Result<Option<(usize, usize)>> {
        let text = &self.open.text;
        // What lies further back has been tried.
        let earliest = text.len().saturating_sub(2 * self.piece_bytes).max(2 * CONTEXT_BYTES);
        let earliest = text.ceil_char_boundary(earliest);
        let range =
            &text[earliest..text.floor_char_boundary(text.len() - CONTEXT_BYTES).max(earliest)];
        let places = |is_cut: fn(char, char) -> bool| {
            let pairs = range.char_indices().rev().zip(range.chars().rev().skip(1));
            let cuts = pairs.filter(move |&((_, after), before)| is_cut(before, after));
            cuts.map(|((index, _), _)| earliest + index).take(MOST_TRIES)
        };
        let word_ends = places(|before, after| !before.is_whitespace() && after.is_whitespace());
        let punctuation =
            places(|before, after| before.is_alphabetic() && !after.is_alphanumeric());
        let is_endless = self.cuts_words && text.len() > 2 * self.piece_bytes;
        for cut in word_ends.chain(punctuation).chain(places(|_, _| true).filter(|_| is_endless)) {
            let start = text.floor_char_boundary(cut - CONTEXT_BYTES);
            let end = text.floor_char_boundary(cut + CONTEXT_BYTES);
            let before = self.codec.encode(&text[start..cut])?;
            if self.codec.encode(&text[start..end])?.starts_with(&before) {
                return Ok(Some((start, cut)));
            }
        }
        Ok(None)
    }
}
