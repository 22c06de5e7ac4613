//! A plan in three lines.

use recipec_data::Prepared;
use recipec_plan::lower;
use recipec_plan::rate::total_steps;
use recipec_plan::schema::Reader;
use recipec_plan::wording::{counted, grouped};
use serde_json::{Value, json};

pub(super) fn summary(prepared: &Prepared) -> (String, Value) {
    let Prepared { plan, dataset, .. } = prepared;
    let decoder = &plan.model.decoder;
    let graph = lower(&plan.model);
    let (weights, trained) = graph.parameter_counts();
    let tokens = dataset.training_tokens();
    let steps = total_steps(&plan.train, dataset.samples_per_epoch());
    let batch = plan.train.global_batch;
    let seq_len = plan.data.seq_len;
    let epochs = dataset.samples_in_run(&plan.train) as f64 / dataset.samples_per_epoch() as f64;
    let samples = match &plan.data.reader {
        Reader::Text { .. } => format!("{batch} × {seq_len} tokens"),
        Reader::Conversations(reader) if reader.packing => {
            format!("{batch} packs of up to {seq_len} tokens")
        }
        _ if plan.preference().is_some_and(|it| it.loss.is_paired()) => {
            format!("{batch} pairs of answers")
        }
        Reader::Conversations(_) => format!("{batch} conversations"),
        Reader::Pairs(_) => format!("{batch} pairs"),
        Reader::Table(reader) => format!(
            "{batch} {}",
            if reader.group_by.is_some() { "sequences of rows" } else { "rows" }
        ),
    };
    let extras = [
        plan.model.vision.as_ref().map(|_| ", with an image encoder".to_owned()),
        plan.model.encoder.as_ref().map(|encoder| {
            format!(", with {}", counted(encoder.blocks.layers as u64, "encoder layer"))
        }),
        graph
            .routers()
            .next()
            .map(|experts| format!(", {} of {} experts", experts.top_k, experts.count)),
    ];
    let extras: String = extras.into_iter().flatten().collect();
    let text = [
        format!(
            "  model  {} parameters{}: {} of width {}, vocabulary {}{extras}",
            grouped(weights),
            if trained < weights {
                format!(" ({} trained)", grouped(trained))
            } else {
                String::new()
            },
            counted(decoder.blocks.layers as u64, "layer"),
            decoder.blocks.width,
            grouped(decoder.vocab_size as u64)
        ),
        format!(
            "  data   {}{} training tokens",
            if dataset.is_sampled() { "about " } else { "" },
            grouped(tokens)
        ),
        format!("  run    {} of {samples}, {epochs:.1} epochs", counted(steps, "step")),
    ];
    (
        text.join("\n"),
        json!({ "parameters": weights, "trained_parameters": trained, "training_tokens": tokens, "total_steps": steps, "epochs": epochs }),
    )
}
