//! The training samples of every epoch in turn.

use std::ops::Range;

use rayon::prelude::*;
use recipec_plan::Result;

use crate::corpus::Epoch;
use crate::dataset::Samples;
use crate::{Dataset, Sample};

/// Never ends. A sample depends only on the seed and its place in the stream.
pub struct TrainingStream<'a> {
    dataset: &'a Dataset,
    /// For each corpus of a blend, the epoch that it is in.
    epochs: Vec<Option<(u64, Epoch<'a>)>>,
}

impl Dataset {
    pub fn training(&self) -> TrainingStream<'_> {
        TrainingStream { dataset: self, epochs: Vec::new() }
    }

    /// The supervised tokens in some samples of that stream, known without loading them. After a
    /// sampled scan it is a guess.
    pub fn supervised_in(&self, samples: Range<u64>) -> u64 {
        match &self.samples {
            Samples::Windows(_) => (samples.end - samples.start) * self.seq_len as u64,
            Samples::Records(all, order) => order
                .records_of(&**all, samples)
                .into_iter()
                .map(|(_, place)| all.extent(place).load.supervised)
                .sum(),
        }
    }
}

impl TrainingStream<'_> {
    /// A packed sample gives each of its conversations, and a pair both its sides. Pictures are decoded on all cores.
    pub fn batch(&mut self, numbers: Range<u64>) -> Result<Vec<Sample>> {
        let dataset @ Dataset { samples, seq_len, order, .. } = self.dataset;
        match samples {
            Samples::Records(all, order) => {
                let of_record = |(identity, place): (u64, u64)| {
                    let sides = (0..).zip(dataset.samples_of(&**all, 0, place));
                    sides.filter_map(move |(side, sample): (u64, Result<Sample>)| {
                        dataset.tolerating(
                            sample
                                .map(|sample| Sample { identity: identity ^ side << 40, ..sample }),
                        )
                    })
                };
                order.records_of(&**all, numbers).into_par_iter().flat_map_iter(of_record).collect()
            }
            Samples::Windows(corpus) => {
                self.epochs.resize_with(corpus.training.len(), || None);
                let window = |identity: u64| {
                    let (source, number) = corpus.blend.at(identity);
                    let pool = &corpus.training[source];
                    let current = &mut self.epochs[source];
                    let epoch = number / pool.windows(*seq_len);
                    let place = number % pool.windows(*seq_len);
                    current.take_if(|(known, _)| *known != epoch);
                    let fresh = || {
                        (
                            epoch,
                            Epoch::new(pool, *seq_len, order.with(epoch ^ (source as u64) << 40)),
                        )
                    };
                    let window = current.get_or_insert_with(fresh).1.window(place)?;
                    Ok(Sample { identity, ..Sample::from_window(&window) })
                };
                numbers.map(window).collect()
            }
        }
    }
}
