//! Cuts windows as Megatron does: shuffle the documents, join them, cut every `seq_len` tokens
//! with one token of overlap, and shuffle the windows.

use std::ops::Range;
use std::sync::Arc;

use recipec_plan::Result;
use recipec_plan::random::Key;

use super::TokenFile;
use crate::permutation::Permutation;

/// An epoch remembers where every so-manyth document starts, and walks on from there.
const DOCUMENTS_PER_MARK: u64 = 32;

/// A range of one file's tokens, with the documents that it touches.
pub(crate) struct Span {
    file: Arc<TokenFile>,
    tokens: Range<u64>,
    documents: Range<u64>,
}

impl Span {
    pub fn of_documents(file: &Arc<TokenFile>, documents: Range<u64>) -> Self {
        let tokens = file.document_start(documents.start)..file.document_start(documents.end);
        Self { file: file.clone(), tokens, documents }
    }

    /// Documents outside the range count as empty.
    pub fn of_tokens(file: &Arc<TokenFile>, tokens: Range<u64>) -> Self {
        Self { file: file.clone(), tokens, documents: 0..file.documents() }
    }
}

/// The documents of one split, from all its sources.
#[derive(Default)]
pub(crate) struct Pool {
    /// Each span, after the number of documents and tokens that come before it.
    spans: Vec<(u64, u64, Span)>,
    documents: u64,
    tokens: u64,
}

impl Pool {
    pub fn push(&mut self, span: Span) {
        if !span.tokens.is_empty() {
            let before = (self.documents, self.tokens);
            self.documents += span.documents.end - span.documents.start;
            self.tokens += span.tokens.end - span.tokens.start;
            self.spans.push((before.0, before.1, span));
        }
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The number of whole windows. The last token is only a label.
    pub fn windows(&self, seq_len: usize) -> u64 {
        self.tokens.saturating_sub(1) / seq_len as u64
    }

    fn document(&self, index: u64) -> (&TokenFile, Range<u64>) {
        let (before, _, span) = &self.spans[self.spans.partition_point(|span| span.0 <= index) - 1];
        let document = span.documents.start + index - before;
        let start =
            |document| span.file.document_start(document).clamp(span.tokens.start, span.tokens.end);
        (&span.file, start(document)..start(document + 1))
    }

    /// Window `index` of the unshuffled text. The last may be short.
    pub fn window_in_order(&self, index: u64, seq_len: usize) -> Result<Vec<u32>> {
        let start = index * seq_len as u64;
        let spans = &self.spans[self.spans.partition_point(|span| span.1 <= start) - 1..];
        let pieces = spans.iter().map(|(_, _, span)| (&*span.file, span.tokens.clone()));
        read_window(pieces, start - spans[0].1, seq_len)
    }
}

/// One pass over a pool. Each is shuffled on its own, so the order never depends on the run's
/// length.
pub(crate) struct Epoch<'a> {
    pool: &'a Pool,
    seq_len: usize,
    document_order: Permutation,
    window_order: Permutation,
    marks: Vec<u64>,
}

impl<'a> Epoch<'a> {
    pub fn new(pool: &'a Pool, seq_len: usize, key: Key) -> Self {
        let document_order = Permutation::new(pool.documents, key.named("documents"));
        let window_order = Permutation::new(pool.windows(seq_len), key.named("windows"));
        let (mut marks, mut tokens) = (Vec::new(), 0);
        for place in 0..pool.documents {
            if place.is_multiple_of(DOCUMENTS_PER_MARK) {
                marks.push(tokens);
            }
            let (_, document) = pool.document(document_order.at(place));
            tokens += document.end - document.start;
        }
        Self { pool, seq_len, document_order, window_order, marks }
    }

    pub fn window(&self, place: u64) -> Result<Vec<u32>> {
        let start = self.window_order.at(place) * self.seq_len as u64;
        let mark = self.marks.partition_point(|&tokens| tokens <= start) - 1;
        let places = mark as u64 * DOCUMENTS_PER_MARK..self.pool.documents;
        let documents = places.map(|place| self.pool.document(self.document_order.at(place)));
        read_window(documents, start - self.marks[mark], self.seq_len)
    }
}

fn read_window<'a>(
    pieces: impl Iterator<Item = (&'a TokenFile, Range<u64>)>,
    mut skip: u64,
    seq_len: usize,
) -> Result<Vec<u32>> {
    let mut window = Vec::with_capacity(seq_len + 1);
    for (file, tokens) in pieces {
        let start = tokens.end.min(tokens.start + skip);
        skip -= start - tokens.start;
        let lacking = seq_len + 1 - window.len();
        window.extend(file.read(start..tokens.end.min(start + lacking as u64))?);
        if window.len() > seq_len {
            break;
        }
    }
    Ok(window)
}
