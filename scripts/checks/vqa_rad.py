"""Check that LoRA teaches SmolVLM2 to answer more held-out VQA-RAD questions rightly."""

import re
from typing import Any

import harness
from harness import Report

MODEL = "hf:HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SETTINGS = {
    "tiling": "false",
    "lora_rank": 8,
    "train.steps": 40,
    "train.global_batch": 4,
    "optimizer.lr": 5e-4,
    "eval.max_samples": 4,
    "eval.answers": 100,
}


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def count_right(result: dict[str, Any]) -> int:
    """An answer may go on: "Yes, it is." counts, before the model has learned to be brief."""
    pairs = [(words(each["given"]), words(each["expected"])) for each in result["answers"]]
    return sum(given[: len(expected)] == expected for given, expected in pairs)


def main() -> None:
    args = harness.parser(__doc__, data=True).parse_args()
    root = args.data / "vqa_rad"
    inputs = {"model": MODEL, "data": root / "train.json", "images": root / "images"}
    inputs["validation"] = root / "validation.json"
    # A run answers only after a step, and a step this small leaves the model as it was.
    still = {**SETTINGS, "train.steps": 1, "optimizer.lr": 1e-12}

    report = Report()
    with report.case("vqa_rad", args.recipec) as recipec:
        before, after = (
            recipec("run", "llava", *harness.choices(inputs, settings), "--out", run)[0]
            for run, settings in (("still", still), ("run", SETTINGS))
        )
        report.check(
            count_right(after) > count_right(before),
            f"vqa_rad: of {len(after['answers'])} answers, {count_right(before)} are right before "
            f"and {count_right(after)} after; {before['exact_share']:.0%} and "
            f"{after['exact_share']:.0%} are exact",
        )
    report.finish()


if __name__ == "__main__":
    main()
