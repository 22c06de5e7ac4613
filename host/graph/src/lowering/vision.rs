//! The image encoder, the connector, and how their rows come in among the decoder's.

use recipec_schema::schema::{Connector, Part, PatchPositions, Vision};
use recipec_schema::{Code, Problem};

use super::Lowering;
use crate::context::{Context, ListPlace};
use crate::lists::{List, Published};
use crate::node::{Index, Node, Op, Rows, ValueId};
use crate::operations::{linear, pointwise, rows};
use crate::short_form;
use crate::stack::Stack;

/// What the connector gives the decoder.
pub(super) struct Pictures<'a> {
    connector: &'a Connector,
    rows: ValueId,
    line_ends: Option<ValueId>,
    deepstack: Vec<ValueId>,
}

fn added(context: &mut Context, x: ValueId, pictures: ValueId) -> ValueId {
    let placed = rows::scatter_add(context, pictures, Index::PictureTokens, Rows::Tokens);
    pointwise::add(context, x, placed)
}

impl Pictures<'_> {
    /// The decoder's `before` and the pictures' rows, in the connector's order.
    pub fn enter(&self, context: &mut Context, decoder: &mut Stack, x: ValueId) -> ValueId {
        let is_first = self.connector.enters_first;
        let x = if is_first { x } else { decoder.before(context, x) };
        context.name_next("pictures");
        let x = match self.connector.adds {
            true => added(context, x, self.rows),
            false => rows::gather(context, &[x, self.rows], Index::WithPictures, Rows::Tokens),
        };
        let with_ends = |ends| rows::gather(context, &[x, ends], Index::WithLineEnds, Rows::Tokens);
        let x = self.line_ends.map_or(x, with_ends);
        if is_first { decoder.before(context, x) } else { x }
    }

    pub fn after_layer(&self, context: &mut Context, layer: usize, x: ValueId) -> ValueId {
        let Some(&features) = self.deepstack.get(layer) else { return x };
        context.name_next("deepstack");
        added(context, x, features)
    }
}

fn deepstack(context: &mut Context, connector: &Connector, published: &Published) -> Vec<ValueId> {
    let blocks = &context.model.decoder.blocks;
    let fits = |id: &ValueId| {
        (context.nodes[*id].rows, context.nodes[*id].width) == (Rows::PictureTokens, blocks.width)
    };
    let found = connector.deepstack.iter().map(|name| published.get(name).copied().filter(fits));
    let found: Option<Vec<_>> = found.collect();
    found.filter(|values| values.len() <= blocks.layers).unwrap_or_else(|| {
        let problem = Problem::error(Code::BadGraph, "the decoder cannot take these rows")
            .at("model.connector.deepstack")
            .hint("name published nodes that are like the connector's result, and at most one for each layer");
        context.report(problem);
        Vec::new()
    })
}

fn line_ends(context: &mut Context, width: usize) -> ValueId {
    context.name_next("line_end");
    context.parameter("", &[width], context.init(width, false));
    rows::lookup(context, context.parameters.len() - 1, Index::LineEnds, Rows::Few, None)
}

impl<'a> Lowering<'a> {
    /// `None` if the connector is at fault.
    pub(super) fn pictures(
        &mut self,
        vision: &'a Vision,
        connector: &'a Connector,
    ) -> Option<Pictures<'a>> {
        if let Some((message, hint)) = short_form::contradiction(vision, connector) {
            self.context
                .report(Problem::error(Code::Conflict, message).at("model.vision").hint(hint));
        }
        let (features, mut published) = self.tower(vision);
        self.begin(Part::Connector, None, 1, None);
        let width = self.context.model.decoder.blocks.width;
        let place = match connector.graph {
            Some(_) => ListPlace::Graph("model.connector.graph".into()),
            None => ListPlace::ShortForm("model.connector".into()),
        };
        let list =
            List { nodes: &short_form::of_connector(connector, vision, width), place, layer: None };
        self.stage(Rows::Tiles, false, |Self { context, .. }| {
            context.name_next("features");
            let x = rows::gather(context, &[features], Index::Features, rows::features(context));
            Some(Pictures {
                connector,
                rows: list.lower_to(context, x, &mut published, (Rows::PictureTokens, width))?,
                line_ends: connector.line_end.then(|| line_ends(context, width)),
                deepstack: deepstack(context, connector, &published),
            })
        })
    }

    /// Its output, and what else a connector can read.
    fn tower(&mut self, vision: &'a Vision) -> (ValueId, Published) {
        self.begin(Part::Vision, None, vision.blocks.layers, Some(vision.init_std));
        let graph = short_form::of_tower(vision);
        let mut stack = Stack::new(Part::Vision, &vision.blocks, &graph);
        self.context.problems.extend(stack.fault());
        let mut x = self.stage(Rows::Tiles, false, |own| {
            let patches = own.patches(vision);
            stack.before(&mut own.context, patches)
        });
        stack.published.insert("hidden_states.0".to_owned(), x);
        for layer in 0..vision.used_layers() {
            x = self.stage(Rows::Tiles, true, |own| stack.layer(&mut own.context, layer, x));
            stack.published.insert(format!("hidden_states.{}", layer + 1), x);
        }
        let published = stack.published.clone();
        self.context.is_used = false;
        for layer in vision.used_layers()..vision.blocks.layers {
            stack.layer(&mut self.context, layer, x);
        }
        self.context.is_used = vision.features.final_norm;
        stack.published.clone_from(&published);
        let list = stack.list("after", &graph.after, None);
        let normed = self
            .stage(Rows::Tiles, false, |own| list.lower(&mut own.context, x, &mut stack.published));
        if vision.features.final_norm { (normed, stack.published) } else { (x, published) }
    }

    fn patches(&mut self, vision: &Vision) -> ValueId {
        let context = &mut self.context;
        let width = vision.blocks.width;
        let side = vision.patch_size;
        context.name_next("patches");
        let shape = match vision.frames {
            Some(frames) => vec![width, 3, frames, side, side],
            None if vision.channels_last => vec![width, 3 * side * side],
            None => vec![width, 3, side, side],
        };
        let numbers = shape[1..].iter().product();
        let pixels = context.push(Node::new(Op::Pixels, &[], Rows::Patches, numbers));
        let mut x = linear::shaped(context, pixels, &shape, vision.patch_bias);
        if vision.class_token {
            context.name_next("class_token");
            context.parameter("", &[width], context.init(width, false));
            let token =
                rows::lookup(context, context.parameters.len() - 1, Index::First, Rows::Few, None);
            x = rows::gather(context, &[token, x], Index::WithClassToken, Rows::Tiles);
        } else {
            context.nodes[x].rows = Rows::Tiles;
        }
        self.add_patch_positions(x, vision)
    }

    fn add_patch_positions(&mut self, x: ValueId, vision: &Vision) -> ValueId {
        let width = vision.blocks.width;
        match vision.patch_positions {
            PatchPositions::Learned {} => self.add_positions(x, vision.positions()),
            PatchPositions::Interpolated {} => {
                let table = self.table("positions", vision.positions(), width);
                let positions = rows::interpolate(&mut self.context, table);
                pointwise::add(&mut self.context, x, positions)
            }
            PatchPositions::ColumnsAndRows { max_len } => {
                let context = &mut self.context;
                context.name_next("positions");
                context.parameter(".weight", &[2, max_len, width], context.init(width, false));
                let table = context.parameters.len() - 1;
                let [columns, lines] = [Index::Columns, Index::Lines { offset: max_len }]
                    .map(|index| rows::lookup(context, table, index, Rows::Tiles, None));
                let positions = pointwise::add(context, columns, lines);
                pointwise::add(context, x, positions)
            }
            PatchPositions::None {} => x,
        }
    }
}
