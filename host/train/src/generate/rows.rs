//! Rows of a table. Each token is drawn from those that its column allows, so every row parses.

use recipec_data::{ColumnCoder, Sample};
use recipec_model::KvCache;
use recipec_plan::schema::{Codec, Reader};
use recipec_plan::{Code, Problem, Result};

use super::{Generator, Sampling};

impl Generator<'_> {
    /// Passes the header to `emit`, and then `count` rows. Groups are numbered from 1.
    pub fn rows(
        &self,
        count: u64,
        sampling: &Sampling,
        mut emit: impl FnMut(&[String]) -> Result<()>,
    ) -> Result<()> {
        let (Codec::Table(table), Reader::Table(reader)) = (&self.codec.spec().codec, &self.reader)
        else {
            let problem = Problem::error(Code::Conflict, "this model was not trained on a table");
            return Err(problem.at("--rows").hint("leave it out").into());
        };
        let coders = ColumnCoder::all_of(table);
        let row_end = table.row_end() as u32;
        let (group_end, key) = (row_end + 1, reader.group_by.as_ref());
        emit(&Vec::from_iter(
            key.into_iter().chain(table.columns.iter().map(|column| &column.name)).cloned(),
        ))?;

        let mut window = vec![group_end];
        let mut cache = KvCache::new(&[1]);
        let mut draws = 0..;
        let mut group = 1_u64;
        let mut draw = |window: &[u32], cache: &mut KvCache, allowed: &[u32]| -> Result<u32> {
            let piece = Sample::of_tokens(window[cache.tokens(0)..].to_vec());
            let logits = self.logits(&[0], vec![piece], cache)?.remove(0);
            let logits: Vec<_> = allowed.iter().map(|&id| logits[id as usize]).collect();
            Ok(allowed[sampling.choose(&logits, draws.next().unwrap_or_default()) as usize])
        };
        for _ in 0..count {
            if window.len() + table.row_len() > self.context + 1 {
                // Cached keys hold their positions, so the later rows are read again from the start.
                let kept_rows = self.context / table.row_len() / 2;
                window.drain(..window.len() - 1 - kept_rows * table.row_len());
                cache.restart(0);
            }
            let mut cells = Vec::from_iter(key.map(|_| group.to_string()));
            for coder in &coders {
                let start = window.len();
                for _ in 0..coder.places() {
                    window.push(draw(&window, &mut cache, &coder.allowed(&window[start..]))?);
                }
                cells.push(coder.decode(&window[start..]));
            }
            emit(&cells)?;
            if key.is_some() && draw(&window, &mut cache, &[row_end, group_end])? == row_end {
                window.push(row_end);
            } else {
                window = vec![group_end];
                cache.restart(0);
                group += 1;
            }
        }
        Ok(())
    }
}
