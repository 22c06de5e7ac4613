"""Check DPO on SmolLM2-135M-Instruct against TRL, and that it learns what held-out pairs prefer.

A pair is a short instruction from Dolly, with its own answer and that of the next instruction.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import adapters
import harness
import objective_oracles as oracles
from harness import Recipec, Report
from objective_oracles import Record
from real_models import faithful_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, TOLERANCE = 3, 4, 2e-3
TRAINED, HELD_OUT = 480, 100
LONGER = {"lora_rank": 8, "optimizer.lr": 2e-4, "train.global_batch": 8, "eval.every": 20}


def read_pairs(data: Path) -> list[Record]:
    records = harness.json_lines((data / "chat" / "dolly_3000.jsonl").read_text(encoding="utf-8"))
    short = {
        it["instruction"].strip(): it["response"].strip()
        for it in records
        if not it["context"] and len(it["instruction"]) <= 200 and 20 <= len(it["response"]) <= 300
    }
    return oracles.pairs(list(zip(short, short.values(), [*short.values()][1:], strict=False)))


def check_steps(report: Report, recipec: Recipec, records: list[Record]) -> None:
    tokenizer = faithful_tokenizer(MODEL)
    tokenizer.chat_template = oracles.without_last_line_end(tokenizer.chat_template)
    model = adapters.load(MODEL, "finetune")
    settings = oracles.steady(STEPS, lr=1e-6, eps=1e-5)
    trl = oracles.Preferences("dpo", model, tokenizer, {"beta": 0.1})
    expected = oracles.train(model, lambda _: trl.loss(records), STEPS, settings)

    inputs = {"model": f"hf:{MODEL}", "data": recipec.write_records("few.jsonl", records)}
    words = harness.choices(inputs, {**settings, "train.global_batch": len(records)})
    steps = recipec.train("few", "preference", *words)
    for key, values in expected.items():
        for step, value in zip(steps, values, strict=True):
            report.close(f"step {step['step']}: {key}", step[key], value, TOLERANCE)


def check_learning(report: Report, recipec: Recipec, records: list[Record]) -> None:
    inputs = {
        "model": f"hf:{MODEL}",
        "data": recipec.write_records("train.jsonl", records[:TRAINED]),
        "validation": recipec.write_records("held.jsonl", records[-HELD_OUT:]),
    }
    steps = recipec.train("run", "preference", *harness.choices(inputs, LONGER))
    found = [step["val_reward_accuracy"] for step in steps if "val_loss" in step]
    # A model that has learned nothing is right by chance, and this is three deviations above that.
    bound = 0.5 + 1.5 / HELD_OUT**0.5
    shares = ", ".join(f"{share:.0%}" for share in found)
    report.check(found[-1] > bound, f"held-out accuracy: {shares} (bound {bound:.0%})")


def main() -> None:
    args = harness.parser(__doc__, data=True).parse_args()
    records = read_pairs(args.data)
    assert len(records) > TRAINED + HELD_OUT, "the held-out pairs would be trained on"
    report = Report()
    with report.case("dpo", args.recipec) as recipec:
        check_steps(report, recipec, records[:BATCH])
        check_learning(report, recipec, records)
    report.finish()


if __name__ == "__main__":
    main()
