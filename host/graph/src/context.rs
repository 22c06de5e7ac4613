//! The graph so far, and the place in the description that is being lowered.

use std::collections::HashSet;
use std::rc::Rc;

use recipec_schema::schema::{Lora, MAX_SIZE, Model, Part, Positions};
use recipec_schema::{Code, Problem, Problems};

use crate::need::Need;
use crate::nf4::{self, Scales};
use crate::node::{Node, ValueId};
use crate::parameters::{Init, ParameterSpec, matches};

/// Stored runs drew the masks of these nodes under other names.
const DROPOUT_SITES: [(&str, &str); 9] = [
    ("attention", "weights"),
    ("attention.dropout", "attention"),
    ("cross_attention", "cross_weights"),
    ("cross_attention.dropout", "cross_attention"),
    ("mlp", "inner"),
    ("mlp.inner_dropout", "inner"),
    ("mlp.dropout", "mlp"),
    ("embedding_dropout", ".embedding"),
    ("output_dropout", ".output"),
];

/// One part of the model.
#[derive(Clone, Copy)]
pub(crate) struct PartSettings<'a> {
    pub part: Part,
    pub positions: Option<&'a Positions>,
    pub layers: usize,
    /// Of fresh weights; without it, they are drawn as PyTorch's `Linear` draws them.
    pub init_std: Option<f64>,
}

/// Where a list of nodes stands in the plan.
#[derive(Clone, Debug)]
pub(crate) enum ListPlace {
    Graph(Rc<str>),
    /// The host wrote the nodes, from the fields of this object.
    ShortForm(Rc<str>),
}

#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub list: ListPlace,
    pub layer: Option<usize>,
    pub index: usize,
    pub name: Rc<str>,
}

impl Place {
    /// `field` is the one to blame in the short form's `attention`, `mlp` or `pooling`.
    pub fn locate(&self, mut problem: Problem, field: &str) -> Problem {
        match &self.list {
            ListPlace::ShortForm(at) if field.is_empty() => problem.at(at),
            ListPlace::ShortForm(at) => {
                let branch = self.name.split('.').next().unwrap_or_default();
                problem.at(format!("{at}.{}.{field}", branch.trim_start_matches("cross_")))
            }
            ListPlace::Graph(at) => {
                let layer = self.layer.map_or(String::new(), |layer| format!("layer {layer}, "));
                problem.message = format!("{layer}node `{}`: {}", self.name, problem.message);
                problem.at(format!("{at}[{}]", self.index))
            }
        }
    }
}

/// What a projection costs for each row that goes through it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Projection {
    pub flops: f64,
    /// The numbers of its adapter's input after dropout, which backward keeps.
    pub dropped: f64,
    pub is_trained: bool,
}

pub(crate) struct Context<'a> {
    pub model: &'a Model,
    pub part: PartSettings<'a>,
    pub place: Place,
    /// False for what takes no part in the loss, and is kept only for export.
    pub is_used: bool,
    pub nodes: Vec<Node>,
    /// Of each node.
    pub places: Vec<Place>,
    pub parameters: Vec<ParameterSpec>,
    pub needs: Vec<Need>,
    pub problems: Problems,
    pub tower_window: Option<usize>,
    parameter_names: HashSet<String>,
}

impl<'a> Context<'a> {
    pub fn new(model: &'a Model) -> Self {
        let list = ListPlace::ShortForm("model".into());
        Self {
            model,
            part: PartSettings { part: Part::Decoder, positions: None, layers: 1, init_std: None },
            place: Place { list, layer: None, index: 0, name: "".into() },
            is_used: true,
            nodes: Vec::new(),
            places: Vec::new(),
            parameters: Vec::new(),
            needs: Vec::new(),
            problems: Problems::default(),
            tower_window: None,
            parameter_names: HashSet::new(),
        }
    }

    /// Turns to a node that the host adds to the part.
    pub fn name_next(&mut self, name: &str) {
        let list = ListPlace::ShortForm(format!("model.{}", self.part.part.name()).into());
        self.place = Place { list, layer: None, index: 0, name: name.into() };
    }

    fn prefix(&self) -> String {
        match self.place.layer {
            Some(layer) => format!("{}.blocks.{layer}", self.part.part.name()),
            None => self.part.part.name().to_owned(),
        }
    }

    /// Of the current node.
    pub fn name(&self) -> String {
        format!("{}.{}", self.prefix(), self.place.name)
    }

    pub fn dropout_site(&self) -> String {
        match DROPOUT_SITES.iter().find(|(name, _)| **name == *self.place.name) {
            Some((_, site)) => self.prefix() + site,
            None => self.name(),
        }
    }

    pub fn refuse(&mut self, code: Code, field: &str, message: String, hint: impl Into<String>) {
        let problem = self.place.locate(Problem::error(code, message).hint(hint), field);
        self.report(problem);
    }

    /// One node's first fault is told, and not again for each layer of its kind.
    pub fn report(&mut self, problem: Problem) {
        if self.problems.iter().all(|known| known.at != problem.at) {
            self.problems.push(problem);
        }
    }

    pub fn push(&mut self, mut node: Node) -> ValueId {
        if node.width > MAX_SIZE {
            let message = format!("a row would have {} numbers", node.width);
            self.refuse(Code::TooLarge, "", message, format!("the limit is {MAX_SIZE}"));
            node.width = MAX_SIZE;
        }
        node.name = self.name();
        node.needs_gradient =
            node.is_trained || node.inputs.iter().any(|&input| self.nodes[input].needs_gradient);
        self.nodes.push(node);
        self.places.push(self.place.clone());
        self.nodes.len() - 1
    }

    pub fn need(&mut self, need: Need) {
        if self.is_used && !self.needs.contains(&need) {
            self.needs.push(need);
        }
    }

    /// Lists a parameter whose name is the current node's and then `ending`.
    pub fn parameter(&mut self, ending: &str, shape: &[usize], init: Init) -> &mut ParameterSpec {
        let name = self.name() + ending;
        if !self.parameter_names.insert(name.clone()) {
            let message = format!("the model has another parameter `{name}`");
            self.refuse(Code::BadGraph, "", message, "rename the node");
        }
        let covers = |patterns: &[String]| patterns.iter().any(|pattern| matches(&name, pattern));
        let is_frozen = covers(&self.model.frozen)
            && !self.model.lora.as_ref().is_some_and(|lora| covers(&lora.modules_to_save));
        self.parameters.push(ParameterSpec {
            name,
            shape: shape.to_vec(),
            init,
            part: self.part.part,
            added_rows: 0,
            is_trained: self.is_used && !is_frozen,
            is_adapter: false,
            is_projection: false,
            nf4: None,
            is_buffer: false,
            is_scalar: false,
            decays: shape.len() > 1,
            block: None,
        });
        self.parameters.last_mut().expect("one was just added")
    }

    pub fn buffer(&mut self, ending: &str, len: usize, init: Init) -> &mut ParameterSpec {
        let spec = self.parameter(ending, &[len], init);
        spec.is_buffer = true;
        spec.is_trained = false;
        spec
    }

    /// Lists a `.weight`, and perhaps a `.bias`. Returns whether either is trained.
    pub fn weight_and_bias(
        &mut self,
        ending: &str,
        shape: &[usize],
        init: Init,
        bias: bool,
    ) -> bool {
        let weight = self.parameter(&format!("{ending}.weight"), shape, init).is_trained;
        let bias =
            bias && self.parameter(&format!("{ending}.bias"), &shape[..1], Init::ZERO).is_trained;
        weight || bias
    }

    /// How a fresh matrix with so many `inputs` is drawn.
    pub fn init(&self, inputs: usize, is_residual: bool) -> Init {
        match self.part.init_std {
            Some(std) if is_residual => {
                Init::Normal { std: std / (2.0 * self.part.layers as f64).sqrt() }
            }
            Some(std) => Init::Normal { std },
            None => Init::like_pytorch(inputs),
        }
    }

    fn is_pretrained(&self) -> bool {
        self.model.pretrained.iter().any(|weights| weights.parts.contains(&self.part.part))
    }

    /// Keeps the weight at that place in four bits, if the model asks for it and it is frozen.
    pub fn quantize(&mut self, place: usize) {
        let Some(settings) = self.model.quantize.as_ref().filter(|_| self.is_pretrained()) else {
            return;
        };
        let spec = &mut self.parameters[place];
        if let (&[rows, columns], false) = (&spec.shape[..], spec.is_trained)
            && !settings.unquantized.contains(&spec.name)
        {
            let is_plain = settings.plain_scales.contains(&spec.name);
            let scales = if is_plain { Scales::Plain } else { Scales::Nested };
            spec.nf4 = Some(nf4::Layout { shape: [rows, columns], scales });
            self.need(Need::nf4([rows, columns], scales));
        }
    }

    /// Lists the adapter of the projection that was listed last, if it is a target.
    pub fn adapter(&mut self, ending: &str, [outputs, inputs]: [usize; 2]) -> Option<&'a Lora> {
        let name = self.name() + ending;
        let is_in_reach = self.place.layer.is_some() || self.part.part == Part::Decoder;
        let covers = |target: &String| match target == Lora::ALL_LINEAR {
            true => self.is_pretrained(),
            false => is_in_reach && matches(&name, target),
        };
        let lora = self
            .model
            .lora
            .as_ref()
            .filter(|lora| self.is_used && lora.targets.iter().any(covers))?;
        let halves = [
            ("lora_a", [lora.rank, inputs], Init::like_pytorch(inputs)),
            ("lora_b", [outputs, lora.rank], Init::ZERO),
        ];
        for (half, shape, init) in halves {
            let spec = self.parameter(&format!("{ending}.{half}"), &shape, init);
            spec.is_adapter = true;
            spec.is_projection = true;
            spec.is_trained = true;
        }
        Some(lora)
    }
}
