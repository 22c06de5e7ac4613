//! The model against itself, its tokenizer and the sequence length.

use crate::schema::{Blocks, Positions, Tokenizer};
use crate::wording::listed;
use crate::{Code, Plan, Problem, Problems};

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    let decoder = &plan.model.decoder;
    check_blocks("model.decoder.blocks", &decoder.blocks, problems);
    let head_dim = decoder.blocks.attention.head_dim;
    let seq_len = plan.data.seq_len;
    match decoder.positions {
        Positions::Learned { max_len } if seq_len > max_len => {
            let message =
                format!("samples have {seq_len} tokens, and the model {max_len} positions");
            problems.push(Problem::error(Code::SequenceTooLong, message).at("data.seq_len").hint(
                format!("use at most {max_len}, or size a fresh model with the recipe's `seq_len`"),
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
        Positions::Rope { max_len: Some(max_len), .. } if seq_len > max_len => {
            let message =
                format!("samples have {seq_len} tokens, and the model is made for {max_len}");
            let problem = Problem::warning(Code::SequenceTooLong, message).at("data.seq_len");
            problems.push(problem.hint("expect a high loss on the later positions at first"));
        }
        Positions::Rope { scaling: Some(scaling), .. } if scaling.shortest >= scaling.longest => {
            let problem = Problem::error(Code::Conflict, "`shortest` is not below `longest`");
            problems
                .push(problem.at("model.decoder.positions.scaling").hint("swap or correct them"));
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

pub(super) fn check_blocks(at: &str, blocks: &Blocks, problems: &mut Problems) {
    let attention = &blocks.attention;
    let (heads, kv_heads) = (attention.heads, attention.kv_heads);
    if !heads.is_multiple_of(kv_heads) {
        let divisors = (1..=heads).filter(|&n| heads.is_multiple_of(n)).map(|n| n.to_string());
        let message =
            format!("{heads} heads cannot be shared among {kv_heads} key and value heads");
        problems.push(
            Problem::error(Code::NotDivisible, message)
                .at(format!("{at}.attention.kv_heads"))
                .hint(format!("use one of {}", listed(divisors))),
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
