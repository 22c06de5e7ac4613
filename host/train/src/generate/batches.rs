//! Which prompts go through the model together.

use recipec_data::Sample;
use recipec_graph::{Graph, Op, Rows};
use recipec_model::KvCache;
use recipec_plan::Result;

use super::{Decoding, Generator, Request};
use crate::compute::infer;

const MOST_SEQUENCES: usize = 64;
/// For a batch's cache at its full length, and its pictures. It is 2 GiB in f32.
const MOST_NUMBERS: usize = 1 << 29;
/// More would need more memory, and be no faster.
const TOKENS_IN_A_PASS: usize = 2048;
/// A common prefix takes a pass of its own.
const LEAST_SAVED_TOKENS: usize = 32;

/// How many tokens of text all prompts start with, such as a system prompt. Each keeps its last.
fn common_prefix(prompts: &[Sample]) -> usize {
    let shared = |prompt: &Sample| {
        let alike = prompt.tokens.iter().zip(&prompts[0].tokens).take_while(|(a, b)| a == b);
        let text = prompt.image_positions.iter().copied().min();
        let limit = text.unwrap_or(prompt.tokens.len().saturating_sub(1));
        if prompt.source.is_empty() { alike.count().min(limit) } else { 0 }
    };
    prompts.iter().map(shared).min().unwrap_or(0)
}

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
    pub(super) fn read_prompts(
        &self,
        mut prompts: Vec<Sample>,
    ) -> Result<(KvCache, Vec<Vec<f32>>)> {
        let mut cache = KvCache::new(&Vec::from_iter(prompts.iter().map(|it| it.tokens.len())));
        let shared = common_prefix(&prompts);
        if shared * prompts.len().saturating_sub(1) >= LEAST_SAVED_TOKENS {
            let prefix = Sample::of_tokens(prompts[0].tokens[..shared].to_vec());
            self.logits(&[0], vec![prefix], &mut cache)?;
            infer(|| cache.repeat_first(self.model.backend))?;
            prompts.iter_mut().for_each(|prompt| *prompt = prompt.after(shared));
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_common_prefix_ends_before_a_picture_or_a_last_token() {
        let text = Sample::of_tokens(vec![1, 2, 3, 4]);
        let beside_text = |other: Sample| common_prefix(&[text.clone(), other]);
        assert_eq!(beside_text(Sample::of_tokens(vec![1, 2, 5, 4])), 2);
        assert_eq!(beside_text(text.clone()), 3);
        assert_eq!(beside_text(Sample { image_positions: vec![1, 2], ..text.clone() }), 1);
        assert_eq!(beside_text(Sample { source: vec![1], ..text.clone() }), 0);
    }
}
