//! The lists of a part's layers, and their order.

use recipec_schema::schema::{self, Blocks, Part};
use recipec_schema::wording::suggestion;
use recipec_schema::{Code, Problem};

use crate::context::{Context, ListPlace};
use crate::lists::{List, Published};
use crate::node::ValueId;
use crate::operations::pointwise;
use crate::short_form;

/// A part's layers, in either form.
pub(crate) struct Stack<'a> {
    pub blocks: &'a Blocks,
    pub graph: &'a schema::Graph,
    at: String,
    pub published: Published,
}

impl<'a> Stack<'a> {
    pub fn new(part: Part, blocks: &'a Blocks, graph: &'a schema::Graph) -> Self {
        Self {
            blocks,
            graph,
            at: format!("model.{}.blocks", part.name()),
            published: Published::new(),
        }
    }

    pub fn list(&self, name: &str, nodes: &'a [schema::Node], layer: Option<usize>) -> List<'a> {
        let place = match self.blocks.graph {
            Some(_) => ListPlace::Graph(format!("{}.graph.{name}", self.at).into()),
            None => ListPlace::ShortForm(self.at.as_str().into()),
        };
        List { nodes, place, layer }
    }

    pub fn before(&mut self, context: &mut Context, x: ValueId) -> ValueId {
        self.list("before", &self.graph.before, None).lower(context, x, &mut self.published)
    }

    pub fn after(&mut self, context: &mut Context, x: ValueId) -> ValueId {
        let x = self.list("after", &self.graph.after, None).lower(context, x, &mut self.published);
        context.name_next("output_dropout");
        pointwise::dropout(context, x, self.blocks.output_dropout)
    }

    pub fn layer(&mut self, context: &mut Context, number: usize, x: ValueId) -> ValueId {
        let kind = self.graph.order.get(number % self.graph.order.len().max(1));
        let Some((kind, nodes)) = kind.and_then(|kind| self.graph.kinds.get_key_value(kind)) else {
            return x;
        };
        self.list(&format!("kinds.{kind}"), nodes, Some(number)).lower(
            context,
            x,
            &mut self.published,
        )
    }

    pub fn fault(&self) -> Option<Problem> {
        let schema::Graph { kinds, order, .. } = self.graph;
        let problem = |code, field: &str, message: String, hint: &str| {
            Some(Problem::error(code, message).at(format!("{}.{field}", self.at)).hint(hint))
        };
        if !(1..=self.blocks.layers).contains(&order.len()) {
            let message = format!("it names {} of {} layers", order.len(), self.blocks.layers);
            problem(
                Code::BadGraph,
                "graph.order",
                message,
                "name each layer's kind, or a pattern that repeats",
            )
        } else if let Some(layer) = order.iter().position(|kind| !kinds.contains_key(kind)) {
            let message =
                format!("layer {layer} is a `{}`, and there is no such kind", order[layer]);
            let hint = suggestion(&order[layer], kinds.keys());
            problem(Code::UnknownReference, &format!("graph.order[{layer}]"), message, &hint)
        } else if let Some(kind) = kinds.keys().find(|kind| !order.contains(kind)) {
            let message = format!("no layer is a `{kind}`");
            problem(
                Code::NoEffect,
                &format!("graph.kinds.{kind}"),
                message,
                "put it in `order`, or remove it",
            )
        } else if self.blocks.graph.is_some() && self.blocks.residual_dropout > 0.0 {
            let message = "`residual_dropout` has no effect on a graph".to_owned();
            problem(Code::NoEffect, "residual_dropout", message, "use `dropout` nodes")
        } else if short_form::has_idle_limit(self.blocks) {
            let message = "only experts have a `limit`".to_owned();
            problem(Code::NoEffect, "mlp.limit", message, "remove it")
        } else {
            None
        }
    }
}
