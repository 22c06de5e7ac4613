//! From a model in training to a checkpoint, and back.

use std::path::Path;

use recipec_data::{Prepared, SourceCodec, tokenizer_files};
use recipec_model::initial_value;
use recipec_plan::optimizer_state::Form;
use recipec_plan::{Result, json};
use recipec_store::Environment;
use recipec_store::layout::{OPTIMIZER, PLAN, WEIGHTS};
use recipec_weights::tensor_file::{self, Entry};

use crate::checkpoint::Checkpoint;
use crate::compute::compute;
use crate::engine::Engine;
use crate::position::Position;
use crate::replica::Replica;
use crate::starting_weights::StartingWeights;
use crate::state::Saved;
use crate::tensors::{in_pieces, tensor_of};

/// The plan, and the files of its tokenizers and processor, for a checkpoint in `folder`.
pub(crate) fn small_files(prepared: &Prepared, folder: &Path) -> Result<Vec<(String, String)>> {
    let Prepared { plan, dataset, .. } = prepared;
    let mut texts = vec![(PLAN.to_owned(), prepared.plan_text(folder)?)];
    let sources = SourceCodec::of(plan)?.filter(|_| plan.tokenizers.len() > 1);
    let codecs = [("", dataset.codec())]
        .into_iter()
        .chain(sources.iter().map(|sources| ("source_", sources.codec())));
    for (prefix, codec) in codecs {
        texts.extend(
            tokenizer_files(codec)
                .into_iter()
                .map(|(name, text)| (format!("{prefix}{name}"), text)),
        );
    }
    if let Some(processor) = plan.processor()? {
        let config = json::pretty(&serde_json::json!(processor.config));
        texts.push(("preprocessor_config.json".to_owned(), config));
    }
    Ok(texts)
}

/// All ranks call this together. The first writes what the others send it, a bucket at a time.
/// The checkpoint's plan has paths that are relative to `base`.
pub(crate) fn save(
    [folder, base]: [&Path; 2],
    prepared: &Prepared,
    model: &Replica,
    position: Position,
) -> Result<()> {
    let (state, plan) = (&model.state, &prepared.plan);
    let team = &state.engine.team;
    let weights = state.gathered(Saved::Weight);
    let optimizer_state = state.optimizer_state().flat_map(|saved| state.gathered(saved));
    if !team.is_first() {
        return weights.chain(optimizer_state).try_for_each(|tensor| tensor.map(drop));
    }
    // What is neither trained nor pretrained still has its first value, unrounded.
    let specs = model.weights.iter().map(|(spec, _)| spec);
    let idle = Vec::from_iter(specs.filter(|spec| !spec.is_trained && spec.is_saved(&plan.model)));
    let first_values = idle.iter().map(|spec| compute(|| initial_value(spec, plan.train.seed)));
    let write_tensors = |staging: &Path| {
        let specs = state.owners(Saved::Weight).chain(idle.iter().copied());
        let entries = Vec::from_iter(specs.map(|spec| Saved::Weight.entry(spec)));
        tensor_file::write(
            &staging.join(WEIGHTS),
            &entries,
            in_pieces(weights.chain(first_values)),
            &[],
        )?;
        let of_kind = |saved: Saved| state.owners(saved).map(move |spec| saved.entry(spec));
        let entries = Vec::from_iter(state.optimizer_state().flat_map(of_kind));
        tensor_file::write(&staging.join(OPTIMIZER), &entries, in_pieces(optimizer_state), &[])
    };
    let texts = small_files(prepared, base)?;
    Checkpoint::create(folder, (position, state.engine.execution), &texts, write_tensors, || {
        team.progress()
    })
}

/// Once some rank has verified the checkpoint.
pub(crate) fn resume(
    mut checkpoint: Checkpoint,
    Prepared { plan, inputs, .. }: &Prepared,
    engine: &Engine,
    environment: Environment,
) -> Result<Replica> {
    checkpoint.take_as_verified();
    let saved = Some(checkpoint.tensors(WEIGHTS)?);
    let weights = StartingWeights::open(&plan.model, plan.train.seed, inputs, saved, environment)?;
    let optimizer_state = checkpoint.tensors(OPTIMIZER)?;
    Replica::new(&plan.model, &plan.optimizer, engine.clone(), &|spec, saved| {
        let Entry { name, shape, .. } = saved.entry(spec);
        let tensor = match (saved, saved.form()) {
            (Saved::Weight, _) => weights.load(spec),
            (_, Form::Bytes) => tensor_of(optimizer_state.load_words(&name, shape[0])?, &shape),
            _ => tensor_of(optimizer_state.load(&name, &shape)?, &shape),
        };
        tensor.map(Some)
    })
}
