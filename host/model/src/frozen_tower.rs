//! Remembers what the frozen start of an image encoder makes of each sample's pictures.
//!
//! The tuned CPU kernels give a row the same bits whatever other rows they are given. So what is
//! remembered changes nothing but the time.

use candle_core::{DType, Device, Result, Tensor};
use recipec_data::Sample;
use recipec_graph::{Graph, Op, Rows, ValueId};
use recipec_ops::{Backend, FEW_ROWS, Var};
use recipec_store::Blobs;

use crate::executor::Values;

pub(crate) struct FrozenTower {
    /// How many of the graph's first stages it stands for.
    pub stages: usize,
    /// What later stages read of those.
    outputs: Vec<ValueId>,
    blobs: Blobs,
}

impl FrozenTower {
    /// `is_random` says whether a node has dropout.
    pub fn of(
        graph: &Graph,
        is_random: impl Fn(ValueId) -> bool,
        open: impl FnOnce() -> Option<Blobs>,
    ) -> Option<Self> {
        // The last of them is the connector.
        let tower = graph
            .stages
            .iter()
            .take_while(|stage| stage.rows == Rows::Tiles)
            .count()
            .checked_sub(1)?;
        let is_fixed = |id: ValueId| {
            let node = &graph.nodes[id];
            !(node.is_trained || is_random(id) || matches!(node.op, Op::Experts { .. }))
        };
        let stages =
            graph.stages[..tower].iter().take_while(|stage| stage.nodes().all(is_fixed)).count();
        let (frozen, later) = graph.stages.split_at(stages);
        let is_read = |id: &ValueId| later.iter().any(|stage| stage.inputs.contains(id));
        let outputs =
            Vec::from_iter(frozen.iter().flat_map(|stage| &stage.outputs).copied().filter(is_read));
        let is_worthwhile = frozen.iter().any(|stage| stage.block.is_some());
        let is_by_tile = outputs.iter().all(|&id| graph.nodes[id].rows == Rows::Tiles);
        Some(Self { stages, outputs, blobs: (is_worthwhile && is_by_tile).then(open)?? })
    }

    /// Its outputs for all `samples`, unless those must be computed as usual. `compute` gives them for some.
    pub fn outputs(
        &self,
        (graph, backend): (&Graph, &Backend),
        samples: &[Sample],
        compute: impl FnOnce(&[Sample]) -> Result<Values>,
    ) -> Result<Option<Values>> {
        let count = |sample: &Sample, rows| -> usize {
            let of_tile = |size| graph.pictures.map_or(0, |layout| layout.count_in(rows, size));
            sample.tiles.iter().map(|tile| of_tile((tile.width, tile.height))).sum()
        };
        let seeing = Vec::from_iter(samples.iter().filter(|sample| !sample.tiles.is_empty()));
        if seeing.is_empty() || seeing.iter().any(|sample| count(sample, Rows::Patches) <= FEW_ROWS)
        {
            return Ok(None);
        }
        let rows = Vec::from_iter(seeing.iter().map(|sample| count(sample, Rows::Tiles)));
        let keys = Vec::from_iter(seeing.iter().map(|sample| key_of(sample)));
        let recall = |(key, &rows)| self.decoded((graph, backend), self.blobs.get(key)?, rows);
        let mut found = Vec::from_iter(keys.iter().zip(&rows).map(recall));

        let missing = Vec::from_iter((0..seeing.len()).filter(|&place| found[place].is_none()));
        if !missing.is_empty() {
            let values =
                compute(&Vec::from_iter(missing.iter().map(|&place| seeing[place].clone())))?;
            let mut start = 0;
            for place in missing {
                let own = |id| values[id].value().narrow(0, start, rows[place]);
                let parts = self.outputs.iter().map(own).collect::<Result<Vec<_>>>()?;
                self.blobs.put(keys[place], bytemuck::cast_slice(&encoded(&parts)?));
                found[place] = Some(parts);
                start += rows[place];
            }
        }
        let joined = |(number, &id): (usize, &ValueId)| {
            let parts = Vec::from_iter(found.iter().flatten().map(|parts| parts[number].clone()));
            Ok((id, Var::constant(backend.kernels(recipec_ops::Op::Copy).join_rows(&parts)?)))
        };
        self.outputs.iter().enumerate().map(joined).collect::<Result<_>>().map(Some)
    }

    fn decoded(
        &self,
        (graph, backend): (&Graph, &Backend),
        bytes: Vec<u8>,
        rows: usize,
    ) -> Option<Vec<Tensor>> {
        let mut rest = &bytes[..];
        let next = |&id: &ValueId| {
            let dims = [rows, graph.nodes[id].width];
            let own = rest.split_off(..dims[0] * dims[1] * size_of::<f32>())?;
            Tensor::from_raw_buffer(own, DType::F32, &dims, &Device::Cpu)
                .ok()?
                .to_dtype(backend.dtype())
                .ok()
        };
        self.outputs.iter().map(next).collect()
    }
}

fn key_of(sample: &Sample) -> [u8; 32] {
    let sizes = Vec::from_iter(sample.tiles.iter().flat_map(|tile| [tile.width, tile.height]));
    let pixels = sample.tiles.iter().map(|tile| bytemuck::cast_slice(&tile.numbers));
    Blobs::key([bytemuck::cast_slice(&sizes)].into_iter().chain(pixels))
}

fn encoded(parts: &[Tensor]) -> Result<Vec<f32>> {
    let numbers = parts.iter().map(|part| part.to_dtype(DType::F32)?.flatten_all()?.to_vec1());
    Ok(numbers.collect::<Result<Vec<_>>>()?.concat())
}
