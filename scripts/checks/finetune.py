"""Check that LoRA lowers SmolLM2-135M-Instruct's loss on Dolly, and that peft loads the result."""

import torch
from transformers import AutoTokenizer

import adapters
import harness
from harness import Batch, Report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "lora_rank": 8,
    "seq_len": 256,
    "data.on_bad_sample": "skip",
    "train.steps": 12,
    "train.global_batch": 4,
    "eval.max_samples": 24,
}
QUESTIONS = ["Why is the sky blue?", "Name three rivers in Europe."]


def main() -> None:
    args = harness.parser(__doc__, data=True).parse_args()
    inputs = {"model": f"hf:{MODEL}", "data": args.data / "chat" / "dolly_3000.jsonl"}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batches = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        ids = torch.tensor(chat["input_ids"])
        batches.append(Batch({"input_ids": ids[None, :-1]}, ids[1:]))

    torch.set_grad_enabled(False)
    report = Report()
    with report.case("dolly", args.recipec) as recipec:
        # A run measures only after a step, and a step this small leaves the model as it was.
        still = {**SETTINGS, "train.steps": 1, "train.global_batch": 1, "optimizer.lr": 1e-12}
        before, after = (
            recipec.train(run, "finetune", *harness.choices(inputs, settings))[-1]["val_loss"]
            for run, settings in (("still", still), ("run", SETTINGS))
        )
        report.check(after < before, f"dolly: val_loss goes from {before:.4f} to {after:.4f}")
        adapters.compare(report, "dolly", recipec, adapters.load(MODEL, "finetune"), batches)
    report.finish()


if __name__ == "__main__":
    main()
