//! Byte-pair encoding: merges the commonest pair of neighbours, again and again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

type Pair = [u32; 2];

/// How often each pair occurs, and the words that hold it or once did.
#[derive(Default)]
struct Pairs(HashMap<Pair, (i64, Vec<u32>)>);

impl Pairs {
    fn add(&mut self, word: u32, pieces: &[u32], count: i64) {
        for pair in pieces.windows(2) {
            let (total, words) = self.0.entry([pair[0], pair[1]]).or_default();
            *total += count;
            if count > 0 && words.last() != Some(&word) {
                words.push(word);
            }
        }
    }
}

/// The commonest characters, which may take up half of the room.
fn alphabet(counts: &BTreeMap<String, u32>, room: usize) -> Vec<char> {
    let mut totals = BTreeMap::new();
    counts.iter().for_each(|(word, &count)| {
        word.chars().for_each(|c| *totals.entry(c).or_insert(0) += u64::from(count))
    });
    let mut characters: Vec<_> = totals.into_iter().collect();
    characters.sort_by_key(|&(_, total)| Reverse(total));
    characters.into_iter().take(room.div_ceil(2)).map(|(character, _)| character).collect()
}

/// At most `room` pieces, and the merges that make them. A pair that occurs once is not merged.
pub fn learn(counts: &BTreeMap<String, u32>, room: usize) -> (Vec<String>, Vec<[String; 2]>) {
    let characters = alphabet(counts, room);
    let ids: HashMap<_, _> = characters.iter().copied().zip(0_u32..).collect();
    let mut pieces: Vec<_> = characters.iter().map(char::to_string).collect();
    let mut known: HashMap<_, _> = pieces.iter().cloned().zip(0_u32..).collect();
    let runs = counts.iter().flat_map(|(word, &count)| {
        word.split(|c| !ids.contains_key(&c)).map(move |run| (run, count))
    });
    let mut words: Vec<(Vec<u32>, i64)> =
        runs.map(|(run, count)| (run.chars().map(|c| ids[&c]).collect(), count.into())).collect();
    let (mut pairs, mut merges) = (Pairs::default(), Vec::new());
    (0..).zip(&words).for_each(|(number, (word, count))| pairs.add(number, word, *count));

    // Counts only fall once a pair is queued, so a stale entry is queued again when it comes up.
    let mut queue: BinaryHeap<_> =
        pairs.0.iter().map(|(&pair, (count, _))| (*count, Reverse(pair))).collect();
    while pieces.len() < room
        && let Some((queued @ 2.., Reverse(pair))) = queue.pop()
    {
        let (count, holders) = pairs.0.entry(pair).or_default();
        if *count != queued {
            queue.push((*count, Reverse(pair)));
            continue;
        }
        let mut holders = std::mem::take(holders);
        let halves = pair.map(|id| pieces[id as usize].clone());
        holders.sort_unstable();
        holders.dedup();
        holders.retain(|&number| {
            words[number as usize].0.windows(2).any(|neighbours| neighbours == pair)
        });
        let merged = *known.entry(halves.concat()).or_insert_with(|| {
            pieces.push(halves.concat());
            pieces.len() as u32 - 1
        });
        merges.push(halves);
        let mut new_pairs = Vec::new();
        for number in holders {
            let (word, count) = &mut words[number as usize];
            pairs.add(number, word, -*count);
            let mut place = 0;
            while place + 1 < word.len() {
                if word[place..place + 2] == pair {
                    word.splice(place..place + 2, [merged]);
                }
                place += 1;
            }
            pairs.add(number, word, *count);
            new_pairs.extend(
                word.windows(2)
                    .filter(|pair| pair.contains(&merged))
                    .map(|pair| [pair[0], pair[1]]),
            );
        }
        new_pairs.sort_unstable();
        new_pairs.dedup();
        queue.extend(new_pairs.into_iter().map(|pair| (pairs.0[&pair].0, Reverse(pair))));
    }
    (pieces, merges)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_commonest_pair_is_merged_first() {
        let counts = [("hug", 10), ("pug", 5), ("pun", 12), ("bun", 4), ("hugs", 5), ("xy", 1)];
        let (_, merges) =
            super::learn(&counts.map(|(word, count)| (word.to_owned(), count)).into(), 100);
        let merges: Vec<_> = merges.iter().map(|halves| halves.join("+")).collect();
        assert_eq!(merges, ["u+g", "u+n", "h+ug", "p+un", "p+ug", "hug+s", "b+un"]);
    }
}
