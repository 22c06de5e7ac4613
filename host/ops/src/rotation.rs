//! The angles of rotary positions.

use std::sync::{Arc, OnceLock};

/// Each angle is a row's position times a pair's frequency, rounded to f32 as transformers
/// rounds it. Clones share everything.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// Those of all rows on one axis, and then on each further one.
    pub(crate) positions: Arc<[u32]>,
    /// Of each pair, if there are several.
    pub(crate) axes: Option<Arc<[u32]>>,
    rows: usize,
    pub(crate) frequencies: Arc<[f32]>,
    pub(crate) other: Option<OtherFrequencies>,
    /// Multiplies the numbers that turn.
    pub(crate) magnitude: f32,
    /// The numbers past the pairs stay as they are.
    pub(crate) head_dim: usize,
    /// Whether neighbours are paired, instead of the two halves of what turns.
    pub(crate) is_interleaved: bool,
    tables: Arc<OnceLock<[Vec<f32>; 2]>>,
}

#[derive(Clone, Debug)]
pub(crate) struct OtherFrequencies {
    pub frequencies: Arc<[f32]>,
    /// For each row, 1 if it takes these.
    pub rows: Arc<[u32]>,
}

impl Rotation {
    pub fn new(
        positions: &[u32],
        frequencies: &[f32],
        head_dim: usize,
        is_interleaved: bool,
    ) -> Self {
        Self {
            positions: positions.into(),
            axes: None,
            rows: positions.len(),
            frequencies: frequencies.into(),
            other: None,
            magnitude: 1.0,
            head_dim,
            is_interleaved,
            tables: Arc::default(),
        }
    }

    pub fn with_magnitude(self, magnitude: f32) -> Self {
        Self { magnitude, tables: Arc::default(), ..self }
    }

    /// Gives the rows positions on `further` axes. `axes` says which each pair goes by.
    pub fn with_axes(self, further: &[&[u32]], axes: impl Iterator<Item = u32>) -> Self {
        let positions = [&self.positions[..], &further.concat()].concat().into();
        Self { positions, axes: Some(axes.collect()), tables: Arc::default(), ..self }
    }

    /// `rows` says for each row whether it takes these `frequencies` instead.
    pub fn with_other(self, frequencies: &[f32], rows: impl Iterator<Item = bool>) -> Self {
        let other = OtherFrequencies {
            frequencies: frequencies.into(),
            rows: rows.map(u32::from).collect(),
        };
        Self { other: Some(other), tables: Arc::default(), ..self }
    }

    /// The cosines and the sines, each `[rows, pairs]` and times the magnitude.
    pub(crate) fn tables(&self) -> &[Vec<f32>; 2] {
        self.tables.get_or_init(|| {
            let angles = |row: usize| {
                let other = self.other.as_ref().filter(|other| other.rows[row] == 1);
                let frequencies = other.map_or(&self.frequencies, |other| &other.frequencies);
                frequencies.iter().enumerate().map(move |(pair, frequency)| {
                    let axis = self.axes.as_ref().map_or(0, |axes| axes[pair] as usize);
                    self.positions[axis * self.rows + row] as f32 * frequency
                })
            };
            let turns = (0..self.rows).flat_map(angles).map(f32::sin_cos);
            turns.map(|(sin, cos)| (cos * self.magnitude, sin * self.magnitude)).unzip().into()
        })
    }
}
