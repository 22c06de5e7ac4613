//! Writing the texts of a batch side by side, and handing them over in order.

use rayon::prelude::*;
use recipec_data::{Detokenizer, Sample};
use recipec_plan::Result;

use super::{Decoding, Generator, Request, Sampling, Stop};

/// What has become of a request. Those of one request end before the next one's start.
pub enum Progress<'a> {
    Start,
    Text(&'a str),
    /// With the number of its tokens.
    End(usize, Stop),
}

struct Text<'a, T> {
    label: T,
    max_tokens: usize,
    /// The tokens that the model sees.
    window: Vec<u32>,
    detokenizer: Detokenizer<'a>,
    unshown: String,
    is_started: bool,
    tokens: usize,
    stop: Option<Stop>,
}

impl<T> Text<'_, T> {
    fn cut(&mut self) -> Result<()> {
        self.stop = Some(Stop::Length);
        self.detokenizer.pending().map(|rest| self.unshown += &rest)
    }
}

/// The texts of a batch, of which `shown` are handed over whole.
struct Texts<'a, T> {
    all: Vec<Text<'a, T>>,
    shown: usize,
}

impl<T> Texts<'_, T> {
    fn show(&mut self, emit: &mut impl FnMut(&T, Progress) -> Result<()>) -> Result<()> {
        while let Some(text) = self.all.get_mut(self.shown) {
            if !std::mem::replace(&mut text.is_started, true) {
                emit(&text.label, Progress::Start)?;
            }
            emit(&text.label, Progress::Text(&std::mem::take(&mut text.unshown)))?;
            let Some(stop) = text.stop else { break };
            emit(&text.label, Progress::End(text.tokens, stop))?;
            self.shown += 1;
        }
        Ok(())
    }
}

impl Generator<'_> {
    /// Passes the continuations to `emit` as they come. Each request is sampled with the seed after
    /// that of the one before, so batches change nothing but rounding.
    pub fn generate<T>(
        &self,
        requests: impl IntoIterator<Item = Result<Request<T>>>,
        mut decoding: Decoding,
        mut emit: impl FnMut(&T, Progress) -> Result<()>,
    ) -> Result<()> {
        let mut requests = requests.into_iter().fuse();
        loop {
            let batch = self.next_batch(&mut requests, &decoding)?;
            if batch.is_empty() {
                return Ok(());
            }
            let (all, prompts) = batch.into_iter().map(|request| self.begin(request)).unzip();
            let mut texts = Texts { all, shown: 0 };
            texts.show(&mut emit)?;
            match &mut decoding {
                Decoding::Beams(width) => self.search_all(&mut texts, prompts, *width)?,
                Decoding::Sampled(sampling) => {
                    self.sample_all(&mut texts, prompts, *sampling, &mut emit)?;
                    *sampling = sampling.later(texts.all.len());
                }
            }
            texts.show(&mut emit)?;
        }
    }

    fn begin<T>(&self, Request { label, prompt, max_tokens }: Request<T>) -> (Text<'_, T>, Sample) {
        let (is_empty, has_no_room) = (prompt.tokens.is_empty(), max_tokens == 0);
        let text = Text {
            label,
            max_tokens,
            window: prompt.tokens.clone(),
            detokenizer: Detokenizer::after(self.codec, &prompt.tokens),
            unshown: String::new(),
            is_started: false,
            tokens: 0,
            stop: is_empty.then_some(Stop::EndToken).or(has_no_room.then_some(Stop::Length)),
        };
        (text, prompt)
    }

    fn extend<T>(&self, text: &mut Text<T>, id: u32) -> Result<()> {
        if self.end_ids.contains(&id) {
            // An ordinary token may hold the last of the answer, before the line end.
            if !self.codec.is_special(id) {
                text.unshown += text.detokenizer.push(id)?.trim_end();
            }
            text.stop = Some(Stop::EndToken);
            return text.detokenizer.pending().map(|rest| text.unshown += &rest);
        }
        text.window.push(id);
        text.tokens += 1;
        text.unshown += &text.detokenizer.push(id)?;
        let is_full = text.window.len() > self.context && self.replies();
        if is_full || text.tokens == text.max_tokens { text.cut() } else { Ok(()) }
    }

    fn search_all<T>(
        &self,
        texts: &mut Texts<T>,
        prompts: Vec<Sample>,
        width: usize,
    ) -> Result<()> {
        let open = texts.all.iter_mut().zip(prompts).filter(|(text, _)| text.stop.is_none());
        let (texts, prompts): (Vec<_>, Vec<_>) = open
            .map(|(text, prompt)| {
                let room = self.context + 1 - prompt.tokens.len().min(self.context);
                text.max_tokens = text.max_tokens.min(room);
                let asked = (prompt, text.max_tokens);
                (text, asked)
            })
            .unzip();
        for (text, ids) in texts.into_iter().zip(self.search(prompts, width)?) {
            ids.into_iter().try_for_each(|id| self.extend(text, id))?;
        }
        Ok(())
    }

    fn sample_all<T>(
        &self,
        texts: &mut Texts<T>,
        prompts: Vec<Sample>,
        sampling: Sampling,
        emit: &mut impl FnMut(&T, Progress) -> Result<()>,
    ) -> Result<()> {
        let open = prompts.into_iter().enumerate().filter(|(at, _)| texts.all[*at].stop.is_none());
        let (numbers, prompts): (Vec<_>, Vec<_>) = open.unzip();
        let (mut cache, mut logits) = self.read_prompts(prompts)?;
        let mut live = Vec::from_iter(0..numbers.len());
        for draw in 0.. {
            let choose = |(&sequence, logits): (&usize, &Vec<f32>)| {
                sampling.later(numbers[sequence]).choose(logits, draw)
            };
            let ids: Vec<u32> = live.par_iter().zip(&logits).map(choose).collect();
            let mut pieces = Vec::new();
            for (sequence, id) in std::mem::take(&mut live).into_iter().zip(ids) {
                let text = &mut texts.all[numbers[sequence]];
                self.extend(text, id)?;
                if text.stop.is_some() {
                    cache.restart(sequence);
                    continue;
                }
                if text.window.len() > self.context {
                    // Cached keys hold their positions, so the later half is read again from the start.
                    text.window.drain(..text.window.len() - self.context.div_ceil(2));
                    cache.restart(sequence);
                }
                live.push(sequence);
                pieces.push(Sample::of_tokens(text.window[cache.tokens(sequence)..].to_vec()));
            }
            texts.show(emit)?;
            if live.is_empty() {
                break;
            }
            logits = self.logits(&live, pieces, &mut cache)?;
        }
        Ok(())
    }
}
