//! Which records make up each sample of the training stream.

use std::ops::Range;

use recipec_plan::Plan;
use recipec_plan::estimate::Load;
use recipec_plan::random::Key;

use crate::corpus::Blend;
use crate::permutation::Permutation;
use crate::records::RecordSet;

/// Packs that a record may still join.
const OPEN_PACKS: usize = 64;

pub(crate) struct Order {
    key: Key,
    records: u64,
    /// With packing, the records of each sample. They stay together in every epoch.
    packs: Option<Vec<Vec<u64>>>,
    batch: u64,
    bucket_batches: u64,
    /// Whether a bucket may sort the end of one epoch with the start of the next.
    mixes_epochs: bool,
    /// With the places of each of its members.
    blend: Option<(Blend, Vec<Range<u64>>)>,
}

fn pack(records: &dyn RecordSet, room: u64, key: Key) -> Vec<Vec<u64>> {
    let shuffle = Permutation::new(records.count(0), key);
    let mut packs = Vec::<(u64, Vec<u64>)>::new();
    for place in (0..records.count(0)).map(|place| shuffle.at(place)) {
        let length = records.extent(place).load.tokens;
        let first_open = packs.len().saturating_sub(OPEN_PACKS);
        match packs[first_open..]
            .iter_mut()
            .filter(|(used, _)| used + length <= room)
            .max_by_key(|(used, _)| *used)
        {
            Some((used, members)) => {
                *used += length;
                members.push(place);
            }
            None => packs.push((length, vec![place])),
        }
    }
    packs.into_iter().map(|(_, members)| members).collect()
}

impl Order {
    pub fn new(plan: &Plan, records: &dyn RecordSet, key: Key) -> Self {
        let is_packed = plan.data.reader.conversations().is_some_and(|reader| reader.packing);
        Self {
            key,
            records: records.count(0),
            packs: is_packed.then(|| pack(records, plan.data.seq_len as u64, key.named("packs"))),
            batch: plan.train.global_batch as u64,
            bucket_batches: plan.data.reader.pairs().map_or(1, |pairs| pairs.bucket_batches as u64),
            mixes_epochs: plan.data.has_first_rules(),
            blend: records.blend().map(|members| {
                let (places, weights): (_, Vec<_>) = members.into_iter().unzip();
                (Blend::new(&weights), places)
            }),
        }
    }

    pub fn per_epoch(&self) -> u64 {
        self.packs.as_ref().map_or(self.records, |packs| packs.len() as u64)
    }

    fn shuffled(&self, number: u64) -> u64 {
        let (member, number) =
            self.blend.as_ref().map_or((0, number), |(blend, _)| blend.at(number));
        let places =
            self.blend.as_ref().map_or(0..self.per_epoch(), |(_, all)| all[member].clone());
        let count = places.end - places.start;
        let member = (member as u64) << 40;
        places.start
            + Permutation::new(count, self.key.with((number / count) ^ member)).at(number % count)
    }

    /// The records of one bucket: sorted by length, and cut into batches in a new order.
    fn bucket(&self, records: &dyn RecordSet, number: u64) -> Vec<u64> {
        let size = self.batch * self.bucket_batches;
        let mut places: Vec<_> =
            (number * size..(number + 1) * size).map(|at| self.shuffled(at)).collect();
        let epochs = [number * size, (number + 1) * size - 1].map(|at| at / self.records);
        if epochs[0] != epochs[1] && !self.mixes_epochs {
            return places;
        }
        places.sort_by_cached_key(|&place| {
            let load = records.extent(place).load;
            (load.length(), load.supervised)
        });
        let batches = Permutation::new(self.bucket_batches, self.key.named("buckets").with(number));
        (0..size)
            .map(|at| places[(batches.at(at / self.batch) * self.batch + at % self.batch) as usize])
            .collect()
    }

    /// Of each of the first `count` samples.
    pub fn loads(&self, records: &dyn RecordSet, count: u64) -> Vec<Load> {
        let load = |place: u64| records.extent(place).load;
        let Some(packs) = &self.packs else {
            return self
                .records_of(records, 0..count)
                .into_iter()
                .map(|(_, place)| load(place))
                .collect();
        };
        let of_pack =
            |number| packs[self.shuffled(number) as usize].iter().map(|&place| load(place)).sum();
        (0..count).map(of_pack).collect()
    }

    /// Each record of these samples, after a number that no other in the step has.
    pub fn records_of(&self, records: &dyn RecordSet, numbers: Range<u64>) -> Vec<(u64, u64)> {
        if let Some(packs) = &self.packs {
            let members = |number: u64| {
                (0..)
                    .zip(&packs[self.shuffled(number) as usize])
                    .map(move |(member, &place)| (number ^ member << 40, place))
            };
            return numbers.flat_map(members).collect();
        }
        // A bucket beyond one epoch would put copies of a record side by side.
        let size = self.batch * self.bucket_batches;
        if self.bucket_batches == 1 || size > self.records {
            return numbers.map(|number| (number, self.shuffled(number))).collect();
        }
        let buckets = (numbers.start / size..numbers.end.div_ceil(size))
            .flat_map(|number| self.bucket(records, number));
        numbers.clone().zip(buckets.skip((numbers.start % size) as usize)).collect()
    }
}
