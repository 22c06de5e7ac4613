//! Joins a model's parts into one graph.

mod last_layer;
mod vision;

use recipec_schema::schema::{Decoder, Encoder, Model, Operation, Part, Positions};
use recipec_schema::{Code, Problem};

use self::vision::Pictures;
use crate::context::{Context, ListPlace, PartSettings};
use crate::fusion::{self, Span};
use crate::graph::Graph;
use crate::need::Need;
use crate::node::{Index, Node, Op, Rows, ValueId};
use crate::operations::{pointwise, rows};
use crate::pictures::PictureLayout;
use crate::short_form;
use crate::stack::Stack;

/// It gives a graph for any model that fits the schema and is not [`crate::oversized`].
pub fn lower(model: &Model) -> Graph {
    let mut lowering = Lowering { context: Context::new(model), spans: Vec::new(), blocks: 0 };
    let eyes = model.vision.as_ref().zip(model.connector.as_ref());
    let pictures = eyes.and_then(|(vision, connector)| lowering.pictures(vision, connector));
    // A shared embedding comes before the encoder, which it feeds.
    let (embedding, tokens) = lowering.embedding(&model.decoder);
    let source = model.encoder.as_ref().map(|encoder| lowering.encoder(encoder, embedding));
    let output = lowering.decoder(&model.decoder, tokens, pictures, source);
    let head = if model.decoder.tied_head { embedding } else { lowering.vocabulary("head") };
    lowering.finish(output, head)
}

struct Lowering<'a> {
    context: Context<'a>,
    spans: Vec<Span>,
    /// The layers so far that have parameters.
    blocks: usize,
}

impl<'a> Lowering<'a> {
    /// Runs `lower` for the nodes of one stage.
    fn stage<T>(&mut self, rows: Rows, is_layer: bool, lower: impl FnOnce(&mut Self) -> T) -> T {
        let first_node = self.context.nodes.len();
        let first_parameter = self.context.parameters.len();
        let result = lower(self);
        if !self.context.is_used {
            return result;
        }
        let parameters = &mut self.context.parameters[first_parameter..];
        let block = (is_layer && !parameters.is_empty()).then_some(self.blocks);
        parameters.iter_mut().for_each(|spec| spec.block = block);
        self.blocks += usize::from(block.is_some());
        self.spans.push(Span { rows, block, nodes: first_node..self.context.nodes.len() });
        result
    }

    fn begin(
        &mut self,
        part: Part,
        positions: Option<&'a Positions>,
        layers: usize,
        std: Option<f64>,
    ) {
        self.context.part = PartSettings { part, positions, layers, init_std: std };
        self.context.is_used = true;
    }

    fn begin_decoder(&mut self, decoder: &'a Decoder) {
        self.begin(
            Part::Decoder,
            Some(&decoder.positions),
            decoder.blocks.layers,
            Some(decoder.init_std),
        );
    }

    /// Lists a table, and returns its place among the parameters.
    fn table(&mut self, name: &str, rows: usize, width: usize) -> usize {
        self.context.name_next(name);
        self.context.parameter(".weight", &[rows, width], self.context.init(width, false));
        self.context.parameters.len() - 1
    }

    fn vocabulary(&mut self, name: &str) -> usize {
        let decoder = &self.context.model.decoder;
        self.context.name_next(name);
        rows::vocabulary(&mut self.context, decoder.blocks.width)
    }

    fn add_positions(&mut self, x: ValueId, max_len: usize) -> ValueId {
        let Node { rows, width, .. } = self.context.nodes[x];
        let table = self.table("positions", max_len, width);
        let positions = rows::lookup(&mut self.context, table, Index::Positions(rows), rows, None);
        pointwise::add(&mut self.context, x, positions)
    }

    /// The table, and the tokens' rows of it.
    fn embedding(&mut self, decoder: &'a Decoder) -> (usize, ValueId) {
        self.begin_decoder(decoder);
        self.stage(Rows::Tokens, false, |own| {
            let table = own.vocabulary("embedding");
            (table, rows::tokens_of(&mut own.context, table))
        })
    }

    fn encoder(&mut self, encoder: &'a Encoder, shared_table: usize) -> ValueId {
        let Encoder { blocks, positions, .. } = encoder;
        self.begin(Part::Encoder, Some(positions), blocks.layers, self.context.part.init_std);
        let graph = short_form::of_stack(blocks, positions, false);
        let mut stack = Stack::new(Part::Encoder, blocks, &graph);
        let x = self.stage(Rows::Source, false, |own| {
            own.context.name_next("embedding");
            let table = match encoder.vocab_size {
                Some(rows) => own.table("embedding", rows, blocks.width),
                None => shared_table,
            };
            let index =
                Index::Ids { rows: Rows::Source, limit: own.context.parameters[table].shape[0] };
            let x = rows::lookup(&mut own.context, table, index, Rows::Source, None);
            // Sharing a table of another width is refused elsewhere.
            own.context.nodes[x].width = blocks.width;
            let x = stack.before(&mut own.context, x);
            own.enter_layers(&stack, x, encoder.embedding_dropout)
        });
        let x = self.layers(&mut stack, x, None);
        self.stage(Rows::Source, false, |own| stack.after(&mut own.context, x))
    }

    fn decoder(
        &mut self,
        decoder: &'a Decoder,
        mut x: ValueId,
        pictures: Option<Pictures>,
        source: Option<ValueId>,
    ) -> ValueId {
        self.begin_decoder(decoder);
        let graph = short_form::of_stack(&decoder.blocks, &decoder.positions, source.is_some());
        let mut stack = Stack::new(Part::Decoder, &decoder.blocks, &graph);
        stack.published.extend(source.map(|source| ("source".to_owned(), source)));
        x = self.stage(Rows::Tokens, false, |own| {
            if decoder.input_only_rows > 0 {
                x = own.with_second_table(decoder, x);
            }
            x = match &pictures {
                Some(pictures) => pictures.enter(&mut own.context, &mut stack, x),
                None => stack.before(&mut own.context, x),
            };
            own.enter_layers(&stack, x, decoder.embedding_dropout)
        });
        x = self.layers(&mut stack, x, pictures.as_ref());
        self.stage(Rows::Tokens, false, |Self { context, .. }| {
            context.name_next("predicting");
            x = rows::gather(context, &[x], Index::Predicting, Rows::Predicting);
            x = stack.after(context, x);
            pointwise::scale(context, x, decoder.head_scale.unwrap_or(1.0) as f32)
        })
    }

    fn with_second_table(&mut self, decoder: &Decoder, x: ValueId) -> ValueId {
        let table =
            self.table("input_only_embedding", decoder.input_only_rows, decoder.blocks.width);
        let (context, limit) = (&mut self.context, decoder.vocab_size);
        let extra = rows::lookup(context, table, Index::ExtraIds { limit }, Rows::Few, None);
        rows::gather(context, &[x, extra], Index::WithExtraIds { limit }, Rows::Tokens)
    }

    /// Positions, and the dropout on the embeddings.
    fn enter_layers(&mut self, stack: &Stack, mut x: ValueId, dropout: f64) -> ValueId {
        self.context.problems.extend(stack.fault());
        match self.context.part.positions {
            Some(&Positions::Learned { max_len }) => x = self.add_positions(x, max_len),
            Some(&Positions::Relative { buckets, .. }) => self.list_distances(stack, buckets),
            Some(Positions::Rope { .. }) | None => {}
        }
        self.context.name_next("embedding_dropout");
        pointwise::dropout(&mut self.context, x, dropout)
    }

    fn list_distances(&mut self, stack: &Stack, buckets: usize) {
        let heads = stack.graph.kinds.values().flatten().find_map(|node| match node.op {
            Operation::Attention(heads) if heads.relative_bias => Some(heads.heads),
            _ => None,
        });
        if let Some(heads) = heads {
            self.table("distances", buckets, heads);
            return;
        }
        let problem =
            Problem::error(Code::BadGraph, "no layer uses the table of relative positions")
                .at(format!("model.{}.positions", self.context.part.part.name()))
                .hint("give an attention node `relative_bias`, or choose other positions");
        self.context.report(problem);
    }

    fn layers(&mut self, stack: &mut Stack, x: ValueId, pictures: Option<&Pictures>) -> ValueId {
        let rows = self.context.nodes[x].rows;
        (0..stack.blocks.layers).fold(x, |x, layer| {
            self.stage(rows, true, |Self { context, .. }| {
                let x = stack.layer(context, layer, x);
                pictures.map_or(x, |pictures| pictures.after_layer(context, layer, x))
            })
        })
    }

    /// After another fault, it would be no news.
    fn refuse_unread_nodes(&mut self, output: ValueId) {
        let readers = fusion::readers(&self.context.nodes, &self.spans, output);
        let used = self.spans.iter().flat_map(|span| span.nodes.clone());
        for id in used.filter(|&id| readers[id] == 0) {
            let place = &self.context.places[id];
            let message = match place.list {
                ListPlace::Graph(_) => "nothing reads it, so it has no part in the loss".to_owned(),
                ListPlace::ShortForm(_) => {
                    format!("nothing reads `{}`", self.context.nodes[id].name)
                }
            };
            let hint =
                "remove it, or read it: a list reads `input`, and a decoder its encoder's `source`";
            let problem = place.locate(Problem::error(Code::BadGraph, message).hint(hint), "");
            self.context.report(problem);
        }
    }

    fn finish(mut self, mut output: ValueId, head: usize) -> Graph {
        if !self.context.problems.has_errors() {
            self.refuse_unread_nodes(output);
        }
        let Self { mut context, mut spans, .. } = self;
        if !context.problems.has_errors() {
            output = last_layer::gather_early(&mut context.nodes, &mut spans, output);
        }
        let stages = fusion::schedule(&mut context.nodes, &spans, output);
        for id in stages.iter().flat_map(|stage| stage.nodes()) {
            if let Node { op: Op::Activation(function), inputs, width, .. } = &context.nodes[id] {
                context.need(Need::activation(*width, (*function).into(), inputs.len() == 2));
            }
        }
        let decoder = &context.model.decoder;
        let logit_softcap = decoder.logit_softcap.map(|cap| cap as f32);
        for need in Need::of_any_model(decoder.vocab_size, decoder.blocks.width, logit_softcap) {
            context.need(need);
        }
        let pictures = PictureLayout::of(context.model);
        let Context { nodes, parameters, needs, problems, tower_window, .. } = context;
        Graph {
            nodes,
            stages,
            parameters,
            output,
            head,
            logit_softcap,
            pictures,
            tower_window,
            needs,
            problems,
        }
    }
}
