//! The model against itself, its tokenizer and the sequence length.

use crate::schema::{Positions, Tokenizer};
use crate::wording::listed;
use crate::{Code, Plan, Problem, Problems};

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    let decoder = &plan.model.decoder;
    let attention = &decoder.blocks.attention;
    let (heads, kv_heads, head_dim) = (attention.heads, attention.kv_heads, attention.head_dim);
    if !heads.is_multiple_of(kv_heads) {
        let divisors = (1..=heads).filter(|&n| heads.is_multiple_of(n)).map(|n| n.to_string());
        let message =
            format!("{heads} heads cannot be shared among {kv_heads} key and value heads");
        problems.push(
            Problem::error(Code::NotDivisible, message)
                .at("model.decoder.blocks.attention.kv_heads")
                .hint(format!("use one of {}", listed(divisors))),
        );
    }

    let seq_len = plan.data.seq_len;
    match decoder.positions {
        Positions::Learned { max_len } if seq_len > max_len => {
            let message =
                format!("samples have {seq_len} tokens, and the model {max_len} positions");
            problems.push(Problem::error(Code::SequenceTooLong, message).at("data.seq_len").hint(
                format!("use at most {max_len}, or set the recipe's `seq_len`, which sizes both"),
            ));
        }
        Positions::Rope { .. } if !head_dim.is_multiple_of(2) => {
            let message = format!("RoPE turns pairs of numbers, and a head has {head_dim}");
            problems.push(
                Problem::error(Code::NotDivisible, message)
                    .at("model.decoder.blocks.attention.head_dim")
                    .hint("choose a width and a number of heads that give each head an even width"),
            );
        }
        Positions::Learned { .. } | Positions::Rope { .. } => {}
    }

    for (id, tokenizer) in &plan.tokenizers {
        check_tokenizer(&format!("tokenizers.{id}"), tokenizer, problems);
    }
    if let Some(tokenizer) = problems.recover(plan.tokenizer())
        && tokenizer.vocab_size > decoder.vocab_size
    {
        let (ids, rows) = (tokenizer.vocab_size, decoder.vocab_size);
        let message = format!("the tokenizer has {ids} ids, and the embedding only {rows} rows");
        problems.push(
            Problem::error(Code::TokenOutOfRange, message)
                .at("model.decoder.vocab_size")
                .hint(format!("use at least {ids}")),
        );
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
