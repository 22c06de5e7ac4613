//! A model's parameters by name.

use std::collections::HashMap;

use candle_core::{DType, Device, Error, Tensor};
use rayon::prelude::*;
use recipec_ops::{Adapter, Layer, Parameter};
use recipec_plan::lower;
use recipec_plan::parameters::{Init, ParameterSpec};
use recipec_plan::random::Key;
use recipec_plan::schema::{Lora, Model};

type Result<T, E = Error> = std::result::Result<T, E>;

/// In the fixed order of the graph's listing.
pub struct Weights {
    all: Vec<(ParameterSpec, Parameter)>,
    places: HashMap<String, usize>,
    lora: Option<Lora>,
    dtype: Option<DType>,
}

impl Weights {
    /// Takes the parameters from `load`, one at a time.
    pub fn new<E>(
        model: &Model,
        mut load: impl FnMut(&ParameterSpec) -> Result<Parameter, E>,
    ) -> Result<Self, E> {
        let loaded = lower(model)
            .parameters
            .into_iter()
            .map(|spec| load(&spec).map(|parameter| (spec, parameter)));
        let all = loaded.collect::<Result<Vec<_>, E>>()?;
        let places =
            all.iter().enumerate().map(|(place, (spec, _))| (spec.name.clone(), place)).collect();
        Ok(Self { all, places, lora: model.lora.clone(), dtype: None })
    }

    /// States the activations' type, where some weights have another.
    pub fn computing_in(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    pub(crate) fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    pub fn iter(&self) -> impl Iterator<Item = &(ParameterSpec, Parameter)> {
        self.all.iter()
    }

    pub fn find(&self, name: &str) -> Option<Parameter> {
        self.places.get(name).map(|&place| self.all[place].1.clone())
    }

    pub fn parameter(&self, name: &str) -> Result<Parameter> {
        self.find(name).ok_or_else(|| Error::msg(format!("the model has no `{name}`")))
    }

    /// The numbers of a buffer.
    pub(crate) fn buffer(&self, name: &str) -> Result<Vec<f32>> {
        self.parameter(name)?.value.to_vec1()
    }

    /// A projection or a norm, with its bias and its adapter if it has them.
    pub(crate) fn layer(&self, name: &str) -> Result<Layer> {
        let own = |ending| self.find(&format!("{name}.{ending}"));
        let halves = own("lora_a").zip(own("lora_b"));
        let adapter = halves.zip(self.lora.as_ref()).map(|((down, up), lora)| {
            let (scale, site) = (lora.scale() as f32, Key::new(0).named(name).named(".lora"));
            Box::new(Adapter {
                down: down.into(),
                up: up.into(),
                scale,
                dropout: lora.dropout,
                site,
            })
        });
        let weight = format!("{name}.weight");
        let nf4 = self.places.get(&weight).and_then(|&place| self.all[place].0.nf4);
        Ok(Layer { weight: self.parameter(&weight)?, nf4, bias: own("bias"), adapter })
    }
}

/// A fresh parameter. It depends only on the seed and the parameter's name.
pub fn initial_value(spec: &ParameterSpec, seed: u64) -> Result<Tensor> {
    let mut values = vec![0.0; spec.elements() as usize];
    match spec.init {
        Init::Constant(value) => values.fill(value),
        Init::Normal { std } => {
            let key = Key::new(seed).named("weights").named(&spec.name);
            values.par_chunks_mut(2).with_min_len(1 << 12).enumerate().for_each(|(index, pair)| {
                for (value, normal) in pair.iter_mut().zip(key.with(index as u64).normal_pair()) {
                    *value = normal * std as f32;
                }
            });
        }
    }
    Tensor::from_vec(values, spec.shape.as_slice(), &Device::Cpu)
}
