"""Check the memory that `explain` estimates against the peak resident size of a run on the CPU.

The small cases and the families need no data. The others download GPT-2's tokenizer,
SmolVLM-256M-Instruct, t5-small and SmolLM2-135M-Instruct.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmark"))

import harness
from harness import Recipec, Report
from inputs import CONVERSATIONS, CORPUS, IMAGES, MODEL, write_inputs
from workloads import WORKS

TOLERANCE = 0.15
PHOTOS = 6
SMALL = ["small", "small-recomputed", "small-experts", "small-large-batch"]
# The benchmark's models of about 100M parameters, which are held to a closer bound.
FAMILIES, FAMILY_TOLERANCE = ["qwen3", "gemma3", "qwen3.5"], 0.1
SETTINGS = {"train.steps": 3, "eval.max_samples": 4, "eval.answers": 0}
SMOLVLM = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
# These are held to the closer bound too.
ON_TEXT: dict[str, dict[str, object]] = {
    "smollm2-qlora": {
        "quantize": "nf4",
        "lora_rank": 16,
        "seq_len": 2048,
        "train.recompute": "true",
    },
    "smollm2-taught": {"optimizer.kind": "adamw8bit", "seq_len": 512},
    "smollm2-muon": {"optimizer.kind": "muon", "seq_len": 512},
}
COMMON = Path(__file__).resolve().parents[1] / "common"
# A child's peak starts from its parent's, and this process holds torch. A small one goes between.
METER = f"""
import sys
sys.path.insert(0, {str(COMMON)!r})
from processes import execute
ended = execute(sys.argv[1:], {{}})
print(ended.peak_mib)
sys.exit(ended.status and f"{{ended.stderr}}recipec ended with {{ended.status}}")
"""


@dataclass(frozen=True)
class Case:
    recipe: str
    inputs: Mapping[str, object]
    settings: Mapping[str, object]
    batch: int


def write_photo_records(recipec: Recipec, data: Path) -> Path:
    records = json.loads((data / "coco" / "llava.json").read_text())
    one_each = {record["image"]: record for record in records}
    return recipec.write_records("photos.jsonl", list(one_each.values())[:PHOTOS])


def small_case(name: str) -> Case:
    """Fresh, on the embedded sample, and with activations that outweigh the rest."""
    sizes = {"layers": 6, "width": 256, "heads": 4, "seq_len": 256}
    if name == "small-experts":
        return Case("mixtral", {}, {**sizes, "experts": 4}, batch=16)
    if name == "small-large-batch":
        # An allocator that works in chunks of 32 MiB does worst with activations of twice that.
        return Case("gpt", {}, {**sizes, "layers": 4, "style": "gpt2"}, batch=64)
    recompute = {"train.recompute": "true"} if name == "small-recomputed" else {}
    return Case("gpt", {}, {**sizes, **recompute, "style": "llama"}, batch=24)


def case_of(name: str, recipec: Recipec, data: Path | None) -> Case:
    inputs: dict[str, object]
    if name in SMALL:
        return small_case(name)
    if name in FAMILIES:
        work = WORKS[name]
        write_inputs(work, None, recipec.folder)
        inputs = {"model": MODEL, "data": CORPUS}
        return Case("gpt", inputs, {"seq_len": 1024, "data.split": 100}, work.batch)
    if data is None:
        sys.exit(f"{name} needs --data")
    if name == "gpt2":
        text = data / "text" / "tinyshakespeare.txt"
        inputs = {"data": text, "tokenizer": "hf:openai-community/gpt2"}
        return Case("gpt", inputs, {"size": "small", "seq_len": 1024}, batch=1)
    if name == "t5-small":
        source, target = (data / "parallel" / f"newstest2019.{side}" for side in ("en", "de"))
        inputs = {"model": "hf:google-t5/t5-small", "source": source, "target": target}
        return Case("translate", inputs, {"prefix": "translate English to German: "}, batch=16)
    if name == "smollm2-lora":
        inputs = {"model": SMOLLM2, "data": data / "chat" / "dolly_3000.jsonl"}
        return Case("finetune", inputs, {"lora_rank": 8, "data.on_bad_sample": "skip"}, batch=4)
    if name in ON_TEXT:
        inputs = {"model": SMOLLM2, "data": data / "text" / "tinyshakespeare.txt"}
        inputs |= {"teacher": SMOLLM2} if name == "smollm2-taught" else {}
        return Case("gpt", inputs, ON_TEXT[name], batch=1)
    if name == "qwen3-vl":
        write_inputs(WORKS[name], data, recipec.folder)
        inputs = {"model": MODEL, "data": CONVERSATIONS, "images": IMAGES}
        return Case("llava", inputs, {"data.split": 100, "freeze": "[]"}, batch=4)
    records, images = write_photo_records(recipec, data), data / "coco" / "images"
    inputs = {"model": SMOLVLM, "data": records, "validation": records, "images": images}
    if name == "smolvlm":
        return Case("llava", inputs, {"tiling": "false"}, batch=2)
    return Case("llava", inputs, {"tiling": "true", "freeze": "vision"}, batch=1)


def measure(report: Report, name: str, recipec: Recipec, case: Case) -> None:
    batches = {"train.global_batch": case.batch, "train.micro_batch": case.batch}
    choices = harness.choices(case.inputs, {**SETTINGS, **batches, **case.settings})
    recipec("build", case.recipe, *choices, "--out", "plan.json")
    recipec("fetch", "plan.json")
    (costs,) = recipec("explain", "plan.json")
    estimate = costs["memory_bytes"]["cpu"]["peak"] / 2**20
    run = [recipec.binary, "run", "plan.json", "--devices", "cpu", "--out", "run"]
    peak = float(recipec.execute(sys.executable, "-c", METER, *run))
    error = estimate / peak - 1
    bound = FAMILY_TOLERANCE if name in [*FAMILIES, *ON_TEXT] else TOLERANCE
    report.check(
        abs(error) <= bound,
        f"{name}: {estimate:,.0f} MiB estimated against {peak:,.0f} measured, "
        f"{error:+.1%} (bound {bound:.0%})",
    )


def main() -> None:
    names = [
        *SMALL,
        *FAMILIES,
        "qwen3-vl",
        "gpt2",
        "smolvlm",
        "smolvlm-tiling",
        "t5-small",
        "smollm2-lora",
        *ON_TEXT,
    ]
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--data", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    report = Report()
    for name in args.only:
        with report.case(name, args.recipec) as recipec:
            measure(report, name, recipec, case_of(name, recipec, args.data))
    report.finish()


if __name__ == "__main__":
    main()
