//! Which prompts go through the model together.

use recipec_data::Sample;
use recipec_graph::{Graph, Op, Rows};
use recipec_model::KvCache;
use recipec_plan::Result;

use super::{Decoding, Generator, Request};

const MOST_SEQUENCES: usize = 64;
/// For a batch's cache at its full length, and its pictures. It is 2 GiB in f32.
const MOST_NUMBERS: usize = 1 << 29;
/// More would need more memory, and be no faster.
const TOKENS_IN_A_PASS: usize = 2048;

/// The numbers that the cache keeps for each token, and for each sequence.
fn cached_numbers(graph: &Graph) -> [usize; 2] {
    graph.scheduled().fold([0, 0], |[per_token, fixed], (_, node)| match node.op {
        Op::Attention { settings: it, .. } if node.rows == Rows::Tokens => {
            [per_token + it.kv_heads * (it.head_dim + it.value_dim), fixed]
        }
        Op::Recurrence(it) => [per_token, fixed + it.heads * it.key_dim * it.value_dim],
        _ => [per_token, fixed],
    })
}

impl Generator<'_> {
    /// Takes so many prompts at once, instead of as many as suit the model.
    pub fn with_batch(self, batch: Option<usize>) -> Self {
        Self { batch, ..self }
    }

    /// The next requests to work on together. It is empty after the last.
    pub(super) fn next_batch<T>(
        &self,
        requests: &mut impl Iterator<Item = Result<Request<T>>>,
        decoding: &Decoding,
    ) -> Result<Vec<Request<T>>> {
        let [per_token, fixed] = cached_numbers(self.model.graph);
        let width = if let Decoding::Beams(width) = decoding { *width } else { 1 };
        let (mut batch, mut numbers) = (Vec::new(), 0);
        for request in requests {
            let request = request?;
            let Sample { tokens, source, tiles, .. } = &request.prompt;
            let length = tokens.len().saturating_add(request.max_tokens).min(self.context);
            numbers += width * (fixed + per_token * (length + source.len()));
            numbers += tiles.iter().map(|tile| tile.numbers.len()).sum::<usize>();
            batch.push(request);
            let is_large = batch.len() * width >= MOST_SEQUENCES || numbers >= MOST_NUMBERS;
            if self.batch.map_or(is_large, |size| batch.len() >= size) {
                break;
            }
        }
        Ok(batch)
    }

    /// A cache with a sequence for each prompt, and the logits after each.
    pub(super) fn read_prompts(&self, prompts: Vec<Sample>) -> Result<(KvCache, Vec<Vec<f32>>)> {
        let mut cache = KvCache::new(&Vec::from_iter(prompts.iter().map(|it| it.tokens.len())));
        let logits = self.logits(&Vec::from_iter(0..prompts.len()), prompts, &mut cache)?;
        Ok((cache, logits))
    }

    /// Appends a piece to each of these sequences, in as many passes as that takes.
    pub(super) fn in_passes(
        &self,
        sequences: &[usize],
        pieces: Vec<Sample>,
        cache: &mut KvCache,
    ) -> Result<Vec<Vec<f32>>> {
        // A tower's activations are many times those of the tokens that it gives.
        let size = |piece: &Sample| match piece.tiles.is_empty() {
            true => piece.tokens.len() + piece.source.len(),
            false => TOKENS_IN_A_PASS,
        };
        let (mut pieces, mut logits) = (pieces.into_iter().peekable(), Vec::new());
        while let Some(first) = pieces.next() {
            let (mut tokens, mut pass) = (size(&first), vec![first]);
            while let Some(piece) = pieces.next_if(|piece| tokens + size(piece) <= TOKENS_IN_A_PASS)
            {
                tokens += size(&piece);
                pass.push(piece);
            }
            let own = &sequences[logits.len()..][..pass.len()];
            logits.extend((self.model.next_logits)(own, pass, cache)?);
        }
        Ok(logits)
    }
}
