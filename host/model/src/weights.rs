//! A model's parameters by name.

use std::collections::HashMap;

use candle_core::{Device, Error, Tensor};
use rayon::prelude::*;
use recipec_ops::{Adapter, Layer, Parameter};
use recipec_plan::parameters::{self, Init, ParameterSpec};
use recipec_plan::random::Key;
use recipec_plan::schema::{Lora, Model};

type Result<T, E = Error> = std::result::Result<T, E>;

/// In the fixed order of [`parameters::list`].
pub struct Weights {
    all: Vec<(ParameterSpec, Parameter)>,
    places: HashMap<String, usize>,
    lora_scale: f64,
}

impl Weights {
    /// Takes the parameters from `load`, one at a time.
    pub fn new<E>(
        model: &Model,
        mut load: impl FnMut(&ParameterSpec) -> Result<Parameter, E>,
    ) -> Result<Self, E> {
        let loaded = parameters::list(model)
            .into_iter()
            .map(|spec| load(&spec).map(|parameter| (spec, parameter)));
        let all = loaded.collect::<Result<Vec<_>, E>>()?;
        let places =
            all.iter().enumerate().map(|(place, (spec, _))| (spec.name.clone(), place)).collect();
        Ok(Self { all, places, lora_scale: model.lora.as_ref().map_or(0.0, Lora::scale) })
    }

    pub fn iter(&self) -> impl Iterator<Item = &(ParameterSpec, Parameter)> {
        self.all.iter()
    }

    pub fn find(&self, name: &str) -> Option<Parameter> {
        self.places.get(name).map(|&place| self.all[place].1.clone())
    }

    /// The number of the block that holds the layer, if the forward pass goes through it.
    pub(crate) fn block_of(&self, layer: &str) -> Option<usize> {
        self.iter().find(|(spec, _)| spec.matches(layer))?.0.block
    }

    pub(crate) fn optional_layer(&self, name: &str) -> Option<Layer> {
        let weight = self.find(&format!("{name}.weight"))?;
        let halves = self.find(&format!("{name}.lora_a")).zip(self.find(&format!("{name}.lora_b")));
        let scale = self.lora_scale as f32;
        let adapter =
            halves.map(|(down, up)| Box::new(Adapter { down: down.into(), up: up.into(), scale }));
        Some(Layer { weight, bias: self.find(&format!("{name}.bias")), adapter })
    }

    pub(crate) fn layer(&self, name: &str) -> Result<Layer> {
        self.optional_layer(name).ok_or_else(|| Error::msg(format!("the model has no `{name}`")))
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
