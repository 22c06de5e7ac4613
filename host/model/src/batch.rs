//! A batch's geometry: the tables that the graph's operations are given.

use std::ops::Range;
use std::sync::Arc;

use recipec_data::Sample;
use recipec_graph::{AttentionSettings, Graph, Index, PictureLayout, RopeTable, Rows};
use recipec_ops::{Rotation, SequenceRows};
use recipec_plan::random::Key;
use recipec_plan::schema::Axis;

use crate::cache::KvCache;
use crate::pictures::PictureRows;
use crate::positions;
use crate::sequences::{Sequences, ranges};
use crate::tiles::Tiles;

/// What a training pass needs beyond a measuring one.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    /// A dropout key for each sample.
    pub keys: &'a [Key],
    /// The weight of one supervised token in the experts' balancing loss.
    pub token_weight: f32,
    /// Whether layers keep only their input for the backward pass.
    pub recompute: bool,
}

pub(crate) struct Batch<'a> {
    samples: &'a [Sample],
    layout: Option<PictureLayout>,
    pub tokens: Sequences,
    source: Sequences,
    /// Each sample's rows of the encoder's output, which a cache may hold.
    source_rows: Vec<Range<usize>>,
    pub tiles: Tiles,
    pictures: PictureRows,
    /// Where each sample's multi-axis positions go on from.
    first_times: Vec<u32>,
    /// Each sample's sequence in the cache, if there is one.
    pub continued: &'a [usize],
    /// Where samples share rows: the row of the tokens for each key.
    pub key_rows: Option<Vec<u32>>,
    predicting: Vec<u32>,
    pub recompute: bool,
}

impl<'a> Batch<'a> {
    /// `predicting` are the tokens that reach the head.
    pub fn new(
        graph: &Graph,
        samples: &'a [Sample],
        predicting: Vec<u32>,
        training: Option<Training>,
    ) -> Self {
        let keys = training.map(|training| training.keys);
        let lengths = Vec::from_iter(samples.iter().map(|sample| sample.tokens.len()));
        let source_lengths = Vec::from_iter(samples.iter().map(|sample| sample.source.len()));
        let has_source = !source_lengths.contains(&0);
        let layout = graph.pictures;
        let tiles = layout
            .map(|layout| Tiles::new(layout, graph.tower_window, samples, keys))
            .unwrap_or_default();
        Self {
            samples,
            layout,
            tokens: Sequences::whole(&lengths, keys),
            source: Sequences::whole(if has_source { &source_lengths } else { &[] }, keys),
            source_rows: ranges(&source_lengths).collect(),
            pictures: layout
                .map(|layout| PictureRows::new(layout, &tiles, samples))
                .unwrap_or_default(),
            tiles,
            first_times: vec![0; samples.len()],
            continued: &[],
            key_rows: None,
            predicting,
            recompute: training.is_some_and(|training| training.recompute),
        }
    }

    /// The pieces that follow these `sequences` of the cache.
    pub fn continuing(
        graph: &Graph,
        (sequences, pieces): (&'a [usize], &'a [Sample]),
        cache: &KvCache,
    ) -> Self {
        let tracks = || sequences.iter().map(|&number| &cache.tracks[number]);
        let lengths = Vec::from_iter(pieces.iter().map(|piece| piece.tokens.len()));
        let cached = tracks().map(|track| track.room.start..track.room.start + track.tokens);
        let lasts = ranges(&lengths).map(|rows| rows.end as u32 - 1).collect();
        Self {
            tokens: Sequences::continuing(&lengths, &Vec::from_iter(cached)),
            source_rows: tracks().map(|track| track.source.clone()).collect(),
            first_times: tracks().map(|track| track.next_time).collect(),
            continued: sequences,
            ..Self::new(graph, pieces, lasts, None)
        }
    }

    /// Has each sample follow so many first tokens of the one before it.
    pub fn sharing(mut self, shared: &[usize]) -> Self {
        let mut axes = self.pictures.coordinates(&self.tokens, &self.first_times);
        let (mut key_rows, mut borrowed, mut before) = (Vec::<u32>::new(), Vec::new(), 0);
        for (number, SequenceRows { queries, .. }) in self.tokens.each.iter().enumerate() {
            let prefix = before..before + shared[number];
            let latest = |&row: &u32| axes.iter().map(|axis| axis[row as usize]).max();
            let times = key_rows[prefix.clone()].iter().filter_map(latest);
            let first_time = times.max().map_or(0, |last| last + 1);
            let own = axes.iter_mut().flat_map(|axis| &mut axis[queries.clone()]);
            own.for_each(|time| *time += first_time);
            self.first_times[number] = first_time;

            before = key_rows.len();
            borrowed.push(before..before + prefix.len());
            key_rows.extend_from_within(prefix);
            key_rows.extend(queries.clone().map(|row| row as u32));
        }
        let lengths = Vec::from_iter(self.samples.iter().map(|sample| sample.tokens.len()));
        Self {
            tokens: Sequences::continuing(&lengths, &borrowed),
            key_rows: Some(key_rows),
            ..self
        }
    }

    /// Where each sample's multi-axis positions go on from, after it.
    pub fn next_times(&self) -> Vec<u32> {
        let axes = self.pictures.coordinates(&self.tokens, &self.first_times);
        let next = |rows: &SequenceRows| {
            let own = axes.iter().flat_map(|axis| &axis[rows.queries.clone()]);
            own.max().map_or(0, |last| last + 1)
        };
        self.tokens.each.iter().map(next).collect()
    }

    fn sequences(&self, rows: Rows) -> &Sequences {
        match rows {
            Rows::Source => &self.source,
            Rows::Tiles => &self.tiles.sequences,
            _ => &self.tokens,
        }
    }

    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Predicting => self.predicting.len(),
            Rows::Features => self.pictures.features.len(),
            Rows::PictureTokens => self.pictures.tokens.len(),
            _ => self.sequences(rows).rows(),
        }
    }

    pub fn pixels(&self) -> Vec<f32> {
        self.layout.map(|layout| self.tiles.pixels(layout, self.samples)).unwrap_or_default()
    }

    /// For dropout, when training.
    pub fn random_keys(&self, rows: Rows) -> Option<Arc<[Key]>> {
        match rows {
            Rows::Predicting => self.tokens.keys_of(&self.predicting),
            Rows::Patches => self.tiles.patch_keys(),
            Rows::Features => self.tiles.sequences.keys_of(&self.pictures.features),
            Rows::PictureTokens => self.tokens.keys_of(&self.pictures.tokens),
            _ => self.sequences(rows).keys.clone(),
        }
    }

    pub fn rotation(&self, table: &RopeTable) -> Rotation {
        let usual = table.factors.as_ref().map_or(&[][..], |factors| &factors.frequencies);
        let frequencies = positions::frequencies(table, usual);
        let rotation = self.plain_rotation(table, &frequencies);
        let each = &self.sequences(table.rows).each;
        let Some(factors) = &table.factors else { return rotation };
        let rotation = rotation.with_magnitude(factors.magnitude as f32);
        let Some(long) = &factors.long else { return rotation };
        let are_long = each.iter().enumerate().flat_map(|(number, sequence)| {
            let has_last_label = table.rows == Rows::Tokens && self.samples[number].is_conversation;
            let length = sequence.keys.len() + usize::from(has_last_label);
            std::iter::repeat_n(length > long.beyond, sequence.queries.len())
        });
        rotation.with_other(&positions::frequencies(table, &long.frequencies), are_long)
    }

    fn plain_rotation(&self, table: &RopeTable, frequencies: &[f32]) -> Rotation {
        let along = |positions: &[u32]| {
            Rotation::new(positions, frequencies, table.head_dim, table.is_interleaved)
        };
        let positions = &self.sequences(table.rows).positions;
        let [times, lines, columns] = match table.rows {
            _ if table.axes.is_empty() => return along(positions),
            Rows::Tiles => {
                let [lines, columns] = self.tiles.coordinates();
                [vec![0; positions.len()], lines, columns]
            }
            _ => self.pictures.coordinates(&self.tokens, &self.first_times),
        };
        let number = |axis: &Axis| match axis {
            Axis::Time => 0,
            Axis::Row => 1,
            Axis::Column => 2,
        };
        along(&times).with_axes(&[&lines, &columns], table.axes.iter().map(number))
    }

    /// The runs of tokens that also see their own later ones.
    pub fn blocks(&self, settings: &AttentionSettings) -> Vec<Range<usize>> {
        if settings.sees_pictures_whole { self.pictures.blocks(&self.tokens) } else { Vec::new() }
    }

    /// Which rows of the keys each run of queries attends to.
    pub fn attending(&self, queries: Rows, settings: &AttentionSettings) -> Vec<SequenceRows> {
        match (queries, settings.keys) {
            (Rows::Tiles, _) if settings.window_side.is_some() => self.tiles.windows.clone(),
            (Rows::PictureTokens, _) => {
                let size = self.square_size();
                let square = |n| SequenceRows { queries: n..n + 1, keys: n * size..(n + 1) * size };
                (0..self.count(queries)).map(square).collect()
            }
            (Rows::Tokens, Rows::Source) => (self.tokens.each.iter().zip(&self.source_rows))
                .map(|(own, source)| SequenceRows {
                    queries: own.queries.clone(),
                    keys: source.clone(),
                })
                .collect(),
            _ => self.sequences(queries).each.clone(),
        }
    }

    fn square_size(&self) -> usize {
        self.layout.map_or(1, |layout| layout.merge.pow(2))
    }

    fn ids(&self, rows: Rows) -> impl Iterator<Item = u32> {
        let own = move |sample: &'a Sample| {
            if rows == Rows::Source { &sample.source } else { &sample.tokens }
        };
        let mut ids = Vec::from_iter(self.samples.iter().flat_map(own).copied());
        if let Some(id) =
            self.layout.and_then(|layout| layout.lookup_id).filter(|_| rows == Rows::Tokens)
        {
            self.pictures.tokens.iter().for_each(|&token| ids[token as usize] = id);
        }
        ids.into_iter()
    }

    /// Each token's row in a matrix of all tokens and then more rows, which go to these `tokens`.
    fn replacing(&self, tokens: impl Iterator<Item = usize>) -> Vec<u32> {
        let count = self.tokens.rows() as u32;
        let mut rows = Vec::from_iter(0..count);
        tokens.zip(count..).for_each(|(token, row)| rows[token] = row);
        rows
    }

    /// It is empty if this batch has no such rows, or if it would change nothing.
    pub fn index(&self, index: Index) -> Vec<u32> {
        let pictures = &self.pictures;
        match index {
            Index::Ids { rows, limit } => {
                self.ids(rows).map(|id| if (id as usize) < limit { id } else { 0 }).collect()
            }
            Index::ExtraIds { limit } => {
                self.ids(Rows::Tokens).filter_map(|id| id.checked_sub(limit as u32)).collect()
            }
            Index::WithExtraIds { limit } => {
                let extra =
                    self.ids(Rows::Tokens).enumerate().filter(|(_, id)| *id as usize >= limit);
                self.replacing(extra.map(|(token, _)| token))
            }
            Index::Positions(rows) => self.sequences(rows).positions.clone(),
            Index::Distances { rows, buckets, max_distance } => {
                let lengths = self.sequences(rows).each.iter().map(|sequence| sequence.keys.len());
                let longest = lengths.max().unwrap_or(1);
                positions::buckets(longest, rows == Rows::Tokens, buckets, max_distance)
            }
            Index::First => vec![0],
            Index::Columns => self.tiles.coordinates()[1].clone(),
            Index::Lines { offset } => {
                self.tiles.coordinates()[0].iter().map(|line| line + offset as u32).collect()
            }
            Index::WithClassToken => self.tiles.with_class_token(),
            Index::Features => pictures.features.clone(),
            Index::Squares => {
                (0..pictures.features.len()).map(|row| (row / self.square_size()) as u32).collect()
            }
            Index::Padded => pictures.padded().map(|(row, _)| row).collect(),
            Index::PaddingKinds => pictures.padded().map(|(_, is_mixed)| is_mixed.into()).collect(),
            Index::PictureTokens => pictures.tokens.clone(),
            Index::WithPictures => {
                self.replacing(pictures.tokens.iter().map(|&token| token as usize))
            }
            Index::LineEnds => vec![0; pictures.line_ends.len()],
            Index::WithLineEnds => {
                self.replacing(pictures.line_ends.iter().map(|&token| token as usize))
            }
            Index::Predicting if self.predicting.len() == self.tokens.rows() => Vec::new(),
            Index::Predicting => self.predicting.clone(),
        }
    }
}
