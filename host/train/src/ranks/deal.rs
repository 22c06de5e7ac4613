//! Dealing a batch's samples to ranks and micro-batches.

use std::ops::Range;

use recipec_plan::rate::batch_after;
use recipec_plan::schema::Train;

/// A measurement takes no more samples at once than a training step does.
pub(crate) fn micro_batch_of(settings: &Train, ranks: usize) -> usize {
    settings.micro_batch.min(settings.global_batch.div_ceil(ranks))
}

/// The global batches that follow `done` samples. The one that reaches `end` is cut short there.
pub(crate) fn global_batches(
    settings: &Train,
    mut done: u64,
    end: u64,
) -> impl Iterator<Item = Range<u64>> + use<> {
    let settings = settings.clone();
    std::iter::repeat_with(move || {
        let left = if done < end { end - done } else { u64::MAX };
        let size = batch_after(&settings, done).min(left);
        done += size;
        done - size..done
    })
}

/// One rank's samples. All ranks make as many passes, so some of its micro-batches may be empty.
#[derive(Clone, Debug)]
pub(crate) struct Deal {
    own: Range<u64>,
    micro_batch: u64,
    pub passes: u64,
}

impl Deal {
    pub fn new(samples: u64, micro_batch: usize, [rank, ranks]: [usize; 2]) -> Self {
        let (micro_batch, ranks) = (micro_batch as u64, ranks as u64);
        let start = |rank: u64| rank * (samples / ranks) + rank.min(samples % ranks);
        let own = start(rank as u64)..start(rank as u64 + 1);
        Self { own, micro_batch, passes: start(1).div_ceil(micro_batch) }
    }

    /// The samples of each pass, where the batch's first has the number `offset`.
    pub fn micro_batches(&self, offset: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let Self { own, micro_batch, passes } = self.clone();
        let start = move |pass| offset + own.end.min(own.start + pass * micro_batch);
        (0..passes).map(move |pass| start(pass)..start(pass + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::Deal;

    #[test]
    fn every_sample_is_dealt_once_in_as_many_passes_on_each_rank() {
        for (samples, micro_batch, ranks) in (0..600).map(|n| (n % 20, 1 + n / 20 % 6, 1 + n / 120))
        {
            let (samples, mut dealt) = (samples as u64, Vec::new());
            for rank in 0..ranks {
                let batches: Vec<_> =
                    Deal::new(samples, micro_batch, [rank, ranks]).micro_batches(7).collect();
                assert_eq!(batches.len() as u64, samples.div_ceil((ranks * micro_batch) as u64));
                assert!(batches.iter().all(|batch| batch.clone().count() <= micro_batch));
                dealt.extend(batches.into_iter().flatten());
            }
            assert_eq!(dealt, Vec::from_iter(7..7 + samples));
        }
    }
}
