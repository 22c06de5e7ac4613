//! Settles what a config leaves open, by the tensors that its files hold. So does transformers.

use recipec_plan::exchange::ModelParts;
use recipec_plan::parameters::matches;
use recipec_plan::schema::{Decoder, Model, Pretrained, StoredWeights, TensorRule};
use recipec_plan::tensor_map::{as_pattern, expand};
use recipec_plan::{Code, Problem, Result, lower, oversized};
use recipec_store::digest::Stamp;
use recipec_store::inputs::Folder;
use recipec_store::{Area, Cache, Silent, files};

use crate::listing::{Files, Listed, Listing, is_carried, stored_rows};
use crate::pickle::{OpenPickle, is_pickle};

const EMBEDDING: &str = "decoder.embedding";
const HEAD: &str = "decoder.head";
/// Tensors that differ nearly always do so at once.
const FIRST_ROWS: usize = 16;
const NUMBERS_AT_ONCE: usize = 1 << 23;

struct Contents<'a> {
    files: Files<'a>,
    cache: &'a Cache,
    tensors: Listing,
    blocks: usize,
}

/// Takes up the description's other layouts, ties or unties its head, and counts what is carried.
pub fn fit_to_files(
    parts: &mut ModelParts,
    folder: &Folder,
    open_pickle: OpenPickle,
    cache: &Cache,
) -> Result<()> {
    let layouts = std::mem::take(&mut parts.other_layouts);
    let (Some(Pretrained { stored: Some(stored), carried_parameters, .. }), Some(decoder)) =
        (&mut parts.pretrained, &mut parts.decoder)
    else {
        return Ok(());
    };
    let files = Files { folder, open_pickle, progress: &Silent };
    let files =
        Contents { files, cache, tensors: files.list(stored)?, blocks: decoder.blocks.layers };
    let carried = files.tensors.iter().filter(|(name, _)| is_carried(stored, name));
    *carried_parameters =
        carried.map(|(_, tensor)| tensor.shape.iter().product::<usize>() as u64).sum();
    let (of_head, layouts): (Vec<_>, Vec<_>) =
        layouts.into_iter().partition(|rule| rule.parameters == [HEAD]);
    for layout in layouts {
        match stored.tensors.iter_mut().find(|rule| rule.name == layout.name) {
            Some(usual) if files.has_shape_of(&layout, decoder) => *usual = layout,
            Some(_) => {}
            None => files.take_up(layout, stored)?,
        }
    }

    let rule_of = |parameter| stored.tensors.iter().position(|rule| rule.parameters == [parameter]);
    let Some((embedding, head)) = rule_of(EMBEDDING).zip(rule_of(HEAD)) else { return Ok(()) };
    let may_tie = decoder.tied_head || !of_head.is_empty();
    match [embedding, head].map(|rule| files.find(&stored.tensors[rule])) {
        [Some(embedding), Some(head)] if decoder.tied_head => {
            decoder.tied_head = files.are_equal(embedding, head)?
        }
        [Some(_), None] => decoder.tied_head = may_tie,
        [None, Some(_)] if may_tie => {
            decoder.tied_head = true;
            stored.tensors[embedding].name = stored.tensors[head].name.clone();
        }
        _ => {}
    }
    Ok(())
}

impl Contents<'_> {
    /// For a rule over blocks, that of the first block which has it.
    fn find(&self, rule: &TensorRule) -> Option<&Listed> {
        let blocks = if rule.name.contains("{n}") { self.blocks } else { 1 };
        (0..blocks).find_map(|block| {
            let name = rule.name.replace("{n}", &block.to_string()).replace("{e}", "0");
            self.tensors.get(&name).or_else(|| self.tensors.get(&format!("{name}.weight")))
        })
    }

    fn has_shape_of(&self, layout: &TensorRule, decoder: &Decoder) -> bool {
        let model = Model::new(decoder.clone());
        let specs = if oversized(&model).is_none() { lower(&model).parameters } else { Vec::new() };
        expand(std::slice::from_ref(layout), &specs).first().is_some_and(|mapping| {
            self.tensors
                .get(&mapping.name)
                .is_some_and(|own| own.shape == mapping.shape(stored_rows))
        })
    }

    fn take_up(&self, layout: TensorRule, stored: &mut StoredWeights) -> Result<()> {
        let Some(own) = self.find(&layout) else { return Ok(()) };
        let is_covered = |name: &String| {
            layout
                .parameters
                .iter()
                .any(|it| matches(name, &as_pattern(it.trim_end_matches(".weight"))))
        };
        let is_rival = |rule: &TensorRule| rule.parameters.iter().any(is_covered);
        match stored.tensors.iter().filter(|rule| is_rival(rule)).find_map(|rule| self.find(rule)) {
            None => {
                stored.tensors.retain(|rule| !is_rival(rule));
                stored.tensors.push(layout);
            }
            Some(usual) if !self.are_equal(usual, own)? => {
                let message =
                    format!("`{}` and `{}` are one parameter, and differ", usual.name, own.name);
                let problem = Problem::error(Code::WeightMismatch, message).at(self
                    .files
                    .folder
                    .describe(&own.file)
                    .display());
                return Err(problem.hint("save the model again, with one of them").into());
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn are_equal(&self, a: &Listed, b: &Listed) -> Result<bool> {
        let (&[count, width], true) = (&a.shape[..], a.shape == b.shape) else { return Ok(false) };
        let identity = [a, b].map(|tensor| {
            let path = self.files.folder.path().join(&tensor.file);
            (files::resolved(&path).ok(), Stamp::of(&path), &tensor.name)
        });
        // A pickle can only be read whole.
        let step = if is_pickle(&a.file) { count } else { NUMBERS_AT_ONCE / width.max(1) }.max(1);
        let later = (FIRST_ROWS..count).step_by(step).map(|start| start..count.min(start + step));
        self.cache.remembered(Area::Comparisons, &format!("{identity:?}"), || {
            for rows in std::iter::once(0..count.min(FIRST_ROWS)).chain(later) {
                let numbers = |tensor| self.files.rows(tensor, std::slice::from_ref(&rows));
                if numbers(a)? != numbers(b)? {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }
}
