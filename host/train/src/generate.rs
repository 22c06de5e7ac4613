//! Text from a checkpoint alone.

use std::path::Path;

use recipec_data::{Detokenizer, TextCodec};
use recipec_model::{Decoder, KvCache};
use recipec_ops::Kernels;
use recipec_plan::{Code, Problem, Problems, Result};
use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::engine::compute;
use crate::run_folder::load_latest;
use crate::{KernelChoice, Sampling};

pub struct Generator {
    codec: TextCodec,
    decoder: Decoder,
    kernels: &'static dyn Kernels,
    /// The longest sequence that the model was trained on.
    context: usize,
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    EndToken,
    Length,
}

impl Generator {
    /// Loads a checkpoint's folder, or the latest checkpoint of a run's.
    pub fn load(path: &Path, kernels: KernelChoice, problems: &mut Problems) -> Result<Self> {
        let load = |checkpoint: Checkpoint| {
            let plan = checkpoint.plan()?;
            let weights = checkpoint.weights(&plan)?;
            Ok(Self {
                codec: TextCodec::new(plan.tokenizer()?)?,
                decoder: compute(|| Decoder::new(&plan.model.decoder, &weights))?,
                kernels: kernels.kernels(),
                context: plan.data.seq_len,
            })
        };
        if Checkpoint::is_in(path) {
            return load(Checkpoint::open(path)?);
        }
        load_latest(path, problems, load)?.ok_or_else(|| {
            Problem::error(Code::BadCheckpoint, "there is no checkpoint here")
                .at(path.display())
                .hint("name the `--out` folder of a run that has saved, or one of its checkpoints")
                .into()
        })
    }

    /// The ids that `generate` continues. An empty prompt starts a new document.
    pub fn encode_prompt(&self, prompt: &str, problems: &mut Problems) -> Result<Vec<u32>> {
        let special = self.codec.spec().special;
        let mut ids = self.codec.encode(prompt)?;
        if let Some(bos) = self.codec.leading_id().filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        if ids.is_empty() {
            let message = "the prompt is empty, and the tokenizer has no token to start from";
            let problem =
                Problem::error(Code::InvalidValue, message).hint("give some text with `--prompt`");
            ids.push(special.eos.or(special.bos).ok_or(problem)?);
        }
        if ids.len() > self.context {
            let message = format!(
                "the prompt has {} tokens; the model sees its last {}",
                ids.len(),
                self.context
            );
            problems.push(Problem::warning(Code::SequenceTooLong, message));
        }
        Ok(ids)
    }

    /// Passes the continuation to `emit` as it comes. Returns its number of tokens.
    pub fn generate(
        &self,
        prompt: &[u32],
        max_tokens: usize,
        sampling: &Sampling,
        mut emit: impl FnMut(&str) -> Result<()>,
    ) -> Result<(usize, Stop)> {
        let spec = self.codec.spec();
        let mut text = Detokenizer::after(&self.codec, prompt);
        let mut window = prompt[prompt.len().saturating_sub(self.context)..].to_vec();
        let mut cache = KvCache::default();
        let mut ending = (max_tokens, Stop::Length);
        for count in 0..max_tokens {
            if window.len() > self.context {
                // Cached keys hold their positions, so the later half is read again from the start.
                window.drain(..window.len() - self.context.div_ceil(2));
                cache = KvCache::default();
            }
            let logits = compute(|| {
                self.decoder.next_logits(self.kernels, &window[cache.tokens()..], &mut cache)
            })?;
            // The rows that pad the vocabulary are no tokens.
            let logits = &logits[..spec.vocab_size];
            if !logits.iter().all(|logit| logit.is_finite()) {
                let problem = Problem::error(Code::NonFinite, "the model's output is not finite");
                return Err(problem
                    .hint("its training diverged: use an earlier checkpoint")
                    .into());
            }
            let id = sampling.choose(logits, count as u64);
            if Some(id) == spec.special.eos {
                ending = (count, Stop::EndToken);
                break;
            }
            window.push(id);
            emit(&text.push(id)?)?;
        }
        emit(&text.pending()?).map(|()| ending)
    }
}
