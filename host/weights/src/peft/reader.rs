//! Reads the parameters that a stored adapter holds.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Model;
use recipec_plan::tensor_map::Mapping;
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::Environment;
use recipec_store::inputs::{Inputs, Pinned};

use super::layout::{Layout, PREFIX, TIED_HEAD};
use crate::joining::{part_of, transposed};
use crate::tensor_file::TensorFile;

pub const TENSORS: &str = "adapter_model.safetensors";

pub struct StoredAdapter {
    path: PathBuf,
    file: TensorFile,
    places: HashMap<String, Place>,
}

/// Where one of our parameters lies. Only `Whole` is as transformers stores it.
struct Place {
    tensor: String,
    shape: Vec<usize>,
    /// Its matrix, and how many are stacked.
    matrix: [usize; 2],
    /// Its own rows of that, as if they did not take turns in so many runs.
    rows: [usize; 2],
    runs: usize,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Whole {
        is_transposed: bool,
    },
    /// Each with the place of its own adapter among those that are joined.
    Down(usize),
    Up(usize),
}

pub(super) fn misfit(message: impl Into<String>, hint: &str) -> Problems {
    Problem::error(Code::WeightMismatch, message).at("inputs.adapter").hint(hint).into()
}

pub(super) const MERGE_IT: &str =
    "bind its own base as `model`; if that is it, merge the two with peft, and bind the result";

pub(super) fn open_file(
    pinned: &Pinned,
    input: &str,
    environment: Environment,
) -> Result<TensorFile> {
    pinned.fetch(input, environment.cache, environment.progress)?;
    TensorFile::open(&pinned.folder_with(&[TENSORS])?.path().join(TENSORS))
}

/// Each parameter, with its matrix, its place among that one's parameters, and its rows.
fn rows_of<'a>(mapping: &Mapping<'a>) -> Vec<(&'a ParameterSpec, usize, usize, [usize; 2])> {
    let mut all = Vec::new();
    for (matrix, parameters) in mapping.matrices().enumerate() {
        let mut start = 0;
        for (place, &spec) in parameters.iter().enumerate() {
            all.push((spec, matrix, place, [start, start + spec.shape[0]]));
            start += spec.shape[0];
        }
    }
    all
}

impl StoredAdapter {
    /// `None` if the model starts from no adapter. Every tensor must have its parameter.
    pub fn open(
        model: &Model,
        specs: &[ParameterSpec],
        inputs: &Inputs,
        environment: Environment,
    ) -> Result<Option<Self>> {
        let Some((lora, input)) =
            model.lora.as_ref().and_then(|it| Some((it, it.adapter.as_ref()?)))
        else {
            return Ok(None);
        };
        let pinned = inputs.only(input).ok_or_else(|| misfit("no adapter is bound", "bind one"))?;
        let layout = Layout::of(model, specs)
            .map_err(|reason| misfit(format!("this model takes no adapter: {reason}"), MERGE_IT))?;
        let file = open_file(pinned, input, environment)?;
        let mut all = Self { path: pinned.path().join(TENSORS), file, places: HashMap::new() };
        layout.adapted.iter().try_for_each(|(stem, it)| all.add_halves(stem, it, lora.rank))?;
        let head = format!("{PREFIX}{TIED_HEAD}.weight");
        for (name, mapping) in &layout.saved {
            if name == &head && all.holds(mapping.parameters[0]) {
                all.require_tied(name, mapping.parameters[0])?;
            } else if all.file.info(name).is_some() {
                all.add_whole(name, mapping);
            }
        }

        let mut used = BTreeSet::from_iter(all.places.values().map(|place| &place.tensor));
        used.extend(layout.saved.iter().map(|(name, _)| name));
        let others =
            Vec::from_iter(all.file.names().into_iter().filter(|name| !used.contains(name)));
        match others.is_empty() {
            true => Ok(Some(all)),
            false => {
                Err(misfit(format!("the model has no place for {}", listed(others)), MERGE_IT))
            }
        }
    }

    fn add_whole(&mut self, name: &str, mapping: &Mapping) {
        for (spec, matrix, _, rows) in rows_of(mapping) {
            let place = Place {
                tensor: name.to_owned(),
                shape: mapping.shape(|spec| spec.shape[0]),
                matrix: [matrix, mapping.stacked.unwrap_or(1)],
                rows,
                runs: mapping.runs,
                kind: Kind::Whole { is_transposed: mapping.transposed },
            };
            self.places.insert(spec.name.clone(), place);
        }
    }

    /// Projections that share a matrix have an adapter each, or else all start from its one.
    fn add_halves(&mut self, stem: &str, mapping: &Mapping, rank: usize) -> Result<()> {
        let [down, up] = ["A", "B"].map(|half| format!("{stem}.lora_{half}.weight"));
        let stacked = mapping.stacked.unwrap_or(1);
        let first = &mapping.parameters[..mapping.parameters.len() / stacked];
        let (outputs, inputs) = (first.iter().map(|it| it.shape[0]).sum(), first[0].shape[1]);
        let shapes = |joined: usize| {
            [vec![stacked * joined * rank, inputs], vec![outputs, stacked * joined * rank]]
        };
        let found = [&down, &up].map(|name| self.file.info(name).map(|it| it.shape.clone()));
        let joined = [1, first.len()].into_iter().find(|&it| found == shapes(it).map(Some));
        let joined = joined.ok_or_else(|| {
            let [down, up] = shapes(1);
            misfit(format!("`{stem}` has no halves of shapes {down:?} and {up:?}"), MERGE_IT)
        })?;

        for (spec, matrix, place, rows) in rows_of(mapping) {
            let kinds = [Kind::Down(place % joined), Kind::Up(place % joined)];
            let halves = [&down, &up].into_iter().zip(shapes(joined)).zip(kinds);
            for (name, ((tensor, shape), kind)) in
                spec.adapter_names().into_iter().flatten().zip(halves)
            {
                let (tensor, matrix) = (tensor.clone(), [matrix, stacked]);
                self.places
                    .insert(name, Place { tensor, shape, matrix, rows, runs: mapping.runs, kind });
            }
        }
        Ok(())
    }

    fn require_tied(&self, head: &str, table: &ParameterSpec) -> Result<()> {
        if self.file.info(head).is_none()
            || Some(self.file.load(head, &table.shape)?) == self.load(table)?
        {
            return Ok(());
        }
        Err(misfit(
            "the adapter's head differs from its embedding, and the model ties them",
            MERGE_IT,
        ))
    }

    pub fn holds(&self, spec: &ParameterSpec) -> bool {
        self.places.contains_key(&spec.name)
    }

    /// `None` if the adapter leaves this parameter as it is.
    pub fn load(&self, spec: &ParameterSpec) -> Result<Option<Vec<f32>>> {
        let Some(place) = self.places.get(&spec.name) else { return Ok(None) };
        let all = self.file.load(&place.tensor, &place.shape)?;
        let [matrix, stacked] = place.matrix;
        let of_matrix = &all[matrix * all.len() / stacked..][..all.len() / stacked];
        let own_rows = |rows: &[f32], width: usize| {
            part_of(rows, place.runs, &(place.rows[0] * width..place.rows[1] * width))
        };
        let (size, width) = (spec.elements() as usize, spec.shape[1..].iter().product());
        Ok(Some(match place.kind {
            Kind::Whole { is_transposed: false } => own_rows(of_matrix, width),
            Kind::Whole { is_transposed: true } => {
                own_rows(&transposed(of_matrix, of_matrix.len() / width), width)
            }
            Kind::Down(own) => of_matrix[own * size..][..size].to_vec(),
            Kind::Up(own) => {
                // In a stack, the experts' columns take turns.
                let columns = Vec::from_iter(all.iter().skip(matrix).step_by(stacked).copied());
                let joined = place.shape[1] / stacked;
                let rows = own_rows(&columns, joined);
                let blocks = || rows.chunks(width).zip((0..joined / width).cycle());
                if blocks().any(|(block, it)| it != own && block.iter().any(|&x| x != 0.0)) {
                    let message = format!(
                        "in {}, `{}` has a higher rank than the rest",
                        self.path.display(),
                        place.tensor
                    );
                    return Err(misfit(message, MERGE_IT));
                }
                blocks()
                    .filter(|(_, it)| *it == own)
                    .flat_map(|(block, _)| block)
                    .copied()
                    .collect()
            }
        }))
    }
}
