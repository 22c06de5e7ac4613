//! Lowers a list of nodes: finds what each one reads, and checks what the list ends in.

use std::collections::HashMap;

use recipec_schema::Code;
use recipec_schema::schema::Node;
use recipec_schema::wording::suggestion;

use crate::context::{Context, ListPlace, Place};
use crate::node::{Index, Rows, ValueId};
use crate::operations::{self, rows};

const LONGEST_NAME: usize = 64;

/// The values that a list can read from outside, by name.
pub(crate) type Published = HashMap<String, ValueId>;

pub(crate) struct List<'a> {
    pub nodes: &'a [Node],
    pub place: ListPlace,
    pub layer: Option<usize>,
}

impl List<'_> {
    /// For a list on the residual stream, which leaves that as it found it.
    pub fn lower(
        &self,
        context: &mut Context,
        input: ValueId,
        published: &mut Published,
    ) -> ValueId {
        let shape = (context.nodes[input].rows, context.nodes[input].width);
        self.lower_to(context, input, published, shape).unwrap_or(input)
    }

    /// `None` if it ends in other rows, or another width.
    pub fn lower_to(
        &self,
        context: &mut Context,
        input: ValueId,
        published: &mut Published,
        (rows, width): (Rows, usize),
    ) -> Option<ValueId> {
        let mut own = HashMap::from([("input", input)]);
        let mut last = input;
        for (index, node) in self.nodes.iter().enumerate() {
            let name = node.name.as_str().into();
            context.place = Place { list: self.place.clone(), layer: self.layer, index, name };
            check_name(context, &node.name, &own);
            let mut inputs = Vec::new();
            for name in &node.inputs {
                let found =
                    own.get(&**name).copied().or_else(|| read(context, published, name, input));
                inputs.push(found.unwrap_or_else(|| {
                    self.refuse_reading(context, name, &own, published);
                    last
                }));
            }
            if inputs.is_empty() {
                context.refuse(
                    Code::BadGraph,
                    "",
                    "it has no inputs".to_owned(),
                    "name what it reads",
                );
                inputs.push(last);
            }
            last = operations::lower(context, &node.op, &inputs);
            own.insert(&node.name, last);
            if node.publish {
                published.insert(node.name.clone(), last);
            }
        }
        let end = &context.nodes[last];
        if (end.rows, end.width) == (rows, width) {
            return Some(last);
        }
        let message = format!(
            "the list ends in {} numbers for {}, and must end in {width} for {}",
            end.width,
            end.rows.described(),
            rows.described()
        );
        context.refuse(Code::BadGraph, "", message, "the last node is the list's result");
        None
    }

    fn refuse_reading(
        &self,
        context: &mut Context,
        name: &str,
        own: &HashMap<&str, ValueId>,
        published: &Published,
    ) {
        if self.nodes.iter().any(|node| node.name == name) {
            let message = format!("it reads `{name}`, which does not come before it");
            let hint = "a graph has no cycles: list each node after those that it reads";
            return context.refuse(Code::BadGraph, "", message, hint);
        }
        let mut known =
            Vec::from_iter(own.keys().copied().chain(published.keys().map(|key| &**key)));
        known.sort_unstable();
        let message = format!("it reads `{name}`, and there is no such value");
        context.refuse(Code::UnknownReference, "", message, suggestion(name, known));
    }
}

/// A connector gets the tower's values as it gets its input: only the rows that it joins.
fn read(
    context: &mut Context,
    published: &Published,
    name: &str,
    input: ValueId,
) -> Option<ValueId> {
    let value = *published.get(name)?;
    match (context.nodes[value].rows, context.nodes[input].rows) {
        (Rows::Tiles, own) if own != Rows::Tiles => {
            Some(rows::gather(context, &[value], Index::Features, own))
        }
        _ => Some(value),
    }
}

fn check_name(context: &mut Context, name: &str, own: &HashMap<&str, ValueId>) {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    if name.len() > LONGEST_NAME || !name.split('.').all(is_word) {
        let hint =
            format!("use up to {LONGEST_NAME} letters, digits and `_`, with dots between words");
        context.refuse(Code::InvalidValue, "", "this cannot name a node".to_owned(), hint);
    } else if (own.contains_key(name) && name != "input") || name == "source" {
        context.refuse(Code::BadGraph, "", "its name is taken".to_owned(), "rename it");
    }
}
