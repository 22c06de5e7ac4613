//! The keys of any `config.json` that change nothing of what a model computes in training.

const OF_THE_FILE: &str = "architectures auto_map custom_pipelines dtype finetuning_task model_type name_or_path \
    task_specific_params tokenizer_class torch_dtype transformers.js_config";
const OF_EXECUTION: &str = "attn_implementation cache_implementation chunk_size_feed_forward experts_implementation \
    gradient_checkpointing ignore_index output_attentions output_hidden_states output_past pretraining_tp \
    return_dict tf_legacy_loss torchscript use_bfloat16 use_cache";
const OF_FRESH_WEIGHTS: &str = "initializer_factor initializer_range";
const OF_OTHER_HEADS: &str = "classifier_dropout id2label label2id num_labels problem_type";
/// transformers 4 wrote these into every config. A family that heeds one reads it.
const OF_THE_BASE_CLASS: &str = "add_cross_attention cross_attention_hidden_size is_decoder is_encoder_decoder \
    tie_encoder_decoder tie_word_embeddings vocab_size";
const OF_GENERATION: &str = "bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping \
    encoder_no_repeat_ngram_size exponential_decay_length_penalty length_penalty max_length max_new_tokens \
    max_sequence_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences \
    output_scores prefix remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens \
    temperature top_k top_p typical_p";

pub fn is_inert(key: &str) -> bool {
    let lists = [
        OF_THE_FILE,
        OF_EXECUTION,
        OF_FRESH_WEIGHTS,
        OF_OTHER_HEADS,
        OF_THE_BASE_CLASS,
        OF_GENERATION,
    ];
    // Private notes, the marks of other tools, and ids that the tokenizer states too.
    ["_", "unsloth_"].iter().any(|start| key.starts_with(start))
        || ["_version", "_token_id", "_token_ids"].iter().any(|end| key.ends_with(end))
        || lists.iter().any(|list| list.split(' ').any(|known| known == key))
}
