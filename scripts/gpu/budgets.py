"""The rows that hold a step's launches and host waits to limits. Only the stand-ins count them."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import runs
from machine import Machine
from processes import Failed

SETTINGS = {"train.global_batch": 2, "train.micro_batch": 2, "eval.max_samples": 1}
SIZES: dict[str, object] = {"layers": 2, "width": 32, "heads": 4, "ffn": 64, "seq_len": 16}


@dataclass(frozen=True)
class Budget:
    recipe: str
    settings: dict[str, object]
    launches: int
    waits: int
    # Launches that a step must have.
    required: tuple[str, ...]
    # The settings of a run whose model it starts from.
    base: dict[str, object] | None = None


BUDGETS = {
    "GPT-2": Budget(
        "gpt", SIZES, 145, 2, ("epilogue-4-of-1", "epilogue-4-of-3", "epilogue-164-of-1")
    ),
    "Llama": Budget(
        "gpt",
        {**SIZES, "style": "llama", "kv_heads": 1},
        115,
        2,
        ("epilogue-1-of-2", "sum_parts"),
    ),
    "Mixtral": Budget(
        "mixtral", {**SIZES, "experts": 8}, 185, 3, ("route", "tally", "grouped_weight_grad")
    ),
    "Mixtral with QLoRA and dropout": Budget(
        "mixtral",
        {"seq_len": 16, "lora_rank": 8, "quantize": "nf4", "lora_dropout": 0.1},
        368,
        3,
        ("route", "drop_out_slots", "dequantize"),
        base={**SIZES, "experts": 8},
    ),
    "T5": Budget(
        "translate",
        {"style": "t5", "layers": 2, "width": 32, "heads": 4, "ffn": 64, "eval.answers": 0},
        243,
        2,
        ("attend_biased", "differentiate_queries_biased"),
    ),
}


def events(machine: Machine, name: str, steps: int) -> Counter[str]:
    budget, out = BUDGETS[name], machine.folder / f"budget-{name}-{steps}"
    flags = runs.flags({**budget.settings, **SETTINGS, "train.steps": steps})
    tally = out.with_suffix(".txt")
    words = ["run", budget.recipe, "--out", out, "--devices", machine.device, *flags]
    if budget.base:
        base = out.with_suffix(".base")
        flags = runs.flags({**budget.base, **SETTINGS, "train.steps": 1})
        machine.on_cpu("run", budget.recipe, "--out", base, *flags).require_success()
        words += ["--input", f"model={base}"]
    machine.recipec(*words, variables={"STAND_IN_TALLY": str(tally)}).require_success()
    return Counter(tally.read_text().splitlines())


def measure(machine: Machine, name: str) -> str:
    """The difference between two runs leaves out starting, measuring and saving."""
    budget, step = BUDGETS[name], events(machine, name, 2) - events(machine, name, 1)
    waits = step.pop("wait", 0)
    found = f"{step.total()} launches of {budget.launches}, {waits} waits of {budget.waits}"
    if missing := [kernel for kernel in budget.required if not step[f"launch {kernel}"]]:
        raise Failed(f"a step does not launch {missing}\n{step}")
    if step.total() > budget.launches or waits > budget.waits:
        raise Failed(f"{found}\n{step}")
    return found


def check_budgets(machine: Machine) -> None:
    session = machine.session
    rows = [(f"a step of {name}", partial(measure, machine, name)) for name in BUDGETS]
    session.together([partial(session.check, *row) for row in rows])
