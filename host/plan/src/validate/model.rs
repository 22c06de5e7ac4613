//! The model against itself, its tokenizer and the sequence length.

use crate::schema::{Model, Positions, Tokenizer};
use crate::{Code, Plan, Problem, Problems};

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    let decoder = &plan.model.decoder;
    check_positions("model.decoder", &decoder.positions, plan.data.seq_len, problems);
    if let Some(encoder) = &plan.model.encoder {
        check_positions("model.encoder", &encoder.positions, plan.data.seq_len, problems);
    }
    for (id, tokenizer) in &plan.tokenizers {
        check_tokenizer(&format!("tokenizers.{id}"), tokenizer, problems);
    }
    let own_rows = plan.model.encoder.as_ref().and_then(|encoder| encoder.vocab_size);
    let embeddings = [
        (
            "model.decoder.vocab_size",
            plan.tokenizer().map(Some),
            decoder.vocab_size + decoder.input_only_rows,
        ),
        (
            "model.encoder.vocab_size",
            plan.source_tokenizer(),
            own_rows.unwrap_or(decoder.vocab_size),
        ),
    ];
    for (at, tokenizer, rows) in embeddings {
        let ids = problems.recover(tokenizer).flatten().map_or(0, |tokenizer| tokenizer.vocab_size);
        if ids > rows {
            let message =
                format!("the tokenizer has {ids} ids, and the embedding only {rows} rows");
            problems.push(
                Problem::error(Code::TokenOutOfRange, message)
                    .at(at)
                    .hint(format!("use at least {ids}")),
            );
        }
    }
    if let Some((at, message, hint)) = mismatch(plan) {
        problems.push(Problem::error(Code::Conflict, message).at(at).hint(hint));
    }
}

/// Blocks that are each in order, and do not go together.
fn mismatch(plan: &Plan) -> Option<(&'static str, &'static str, &'static str)> {
    let Model { decoder, encoder, .. } = &plan.model;
    let shares_embedding = encoder.as_ref().filter(|encoder| encoder.vocab_size.is_none());
    if encoder.is_some() != plan.data.reader.pairs().is_some() {
        Some((
            "data.reader",
            "a `model.encoder` and a reader of pairs need each other",
            "give both or neither; the `translate` recipe trains encoder-decoders",
        ))
    } else if shares_embedding.is_some_and(|encoder| encoder.blocks.width != decoder.blocks.width) {
        Some((
            "model.encoder.vocab_size",
            "an encoder of another width cannot share the decoder's embedding",
            "give it a `vocab_size` of its own",
        ))
    } else if decoder.input_only_rows > 0
        && (plan.data.reader.conversations().is_none() || decoder.added_rows > 0)
    {
        Some((
            "model.decoder.input_only_rows",
            "a model with tokens that it cannot predict trains only on conversations, with its own tokenizer",
            "use the recipe that is made for this model; `recipec recipes` shows them",
        ))
    } else {
        None
    }
}

pub(super) fn check_positions(
    at: &str,
    positions: &Positions,
    seq_len: usize,
    problems: &mut Problems,
) {
    match *positions {
        Positions::Learned { max_len } if seq_len > max_len => {
            let message =
                format!("samples have {seq_len} tokens, and the model {max_len} positions");
            problems.push(Problem::error(Code::SequenceTooLong, message).at("data.seq_len").hint(
                format!("use at most {max_len}, or size a fresh model with the recipe's `seq_len`"),
            ));
        }
        Positions::Rope { max_len: Some(max_len), .. } if seq_len > max_len => {
            let message =
                format!("samples have {seq_len} tokens, and the model is made for {max_len}");
            let problem = Problem::warning(Code::SequenceTooLong, message).at("data.seq_len");
            problems.push(problem.hint("expect a high loss on the later positions at first"));
        }
        Positions::Rope { scaling: Some(scaling), .. } if scaling.shortest >= scaling.longest => {
            let problem = Problem::error(Code::Conflict, "`shortest` is not below `longest`");
            problems
                .push(problem.at(format!("{at}.positions.scaling")).hint("swap or correct them"));
        }
        Positions::Relative { buckets, max_distance } if max_distance <= buckets / 2 => {
            let message =
                format!("half of the {buckets} buckets already reach a distance of {max_distance}");
            let problem =
                Problem::error(Code::Conflict, message).at(format!("{at}.positions.max_distance"));
            problems.push(problem.hint(format!("use more than {}", buckets / 2)));
        }
        Positions::Learned { .. } | Positions::Rope { .. } | Positions::Relative { .. } => {}
    }
}

fn check_tokenizer(at: &str, tokenizer: &Tokenizer, problems: &mut Problems) {
    let special = tokenizer.special;
    let roles =
        [("bos", special.bos), ("eos", special.eos), ("pad", special.pad), ("unk", special.unk)];
    let roles = roles.into_iter().filter_map(|(role, id)| Some((format!("special.{role}"), id?)));
    let added = tokenizer.added_tokens.iter().enumerate();
    let added = added.map(|(index, token)| (format!("added_tokens[{index}]"), token.id));
    let size = tokenizer.vocab_size;
    for (field, id) in roles.chain(added).filter(|&(_, id)| id as usize >= size) {
        problems.push(
            Problem::error(Code::TokenOutOfRange, format!("id {id} is beyond the {size} ids"))
                .at(format!("{at}.{field}"))
                .hint(format!("`vocab_size` must count added tokens: at least {}", id as u64 + 1)),
        );
    }
    if tokenizer.add_bos && special.bos.is_none() {
        problems.push(
            Problem::error(Code::Conflict, "`add_bos` is on, and there is no BOS token")
                .at(format!("{at}.add_bos"))
                .hint("set `special.bos`, or turn `add_bos` off"),
        );
    }
}
