"""The rows that train every built-in recipe for a few steps, and compare the runs."""

import json
import struct
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import runs
from machine import Machine
from processes import Ended, Failed
from session import SKIPPED

STEPS = 4
# Three ranks get unequal shares, and one rank makes two passes.
BATCHES = {"train.global_batch": 4, "train.micro_batch": 2}
TOLERANCES = {"f32": 1e-4, "bf16": 1e-2}
RANK_TOLERANCES = {"f32": 1e-5, "bf16": 1e-2}
# The last gathers weights in bf16, as a large run does.
SHARDINGS = [("none", "f32"), ("optimizer", "f32"), ("full", "f32"), ("full", "bf16")]
ON_THREE_RANKS = ("gpt", "llava")
# The other recipes' samples are short as they are.
LENGTHS = {"gpt": {"seq_len": 32}, "mixtral": {"seq_len": 32}}
# Shapes that a recipe's defaults do not reach.
VARIANTS: dict[str, list[dict[str, object]]] = {
    "gpt": [
        {"style": "llama", "kv_heads": 2, "train.recompute": "true"},
        {"teacher_temperature": 2, "optimizer.kind": "muon"},
    ],
    "mixtral": [{"lora_rank": 8, "quantize": "nf4", "lora_dropout": 0.1}],
    "finetune": [
        {"lora_rank": 4},
        {"lora_rank": 4, "quantize": "nf4", "lora_dropout": 0.1, "optimizer.kind": "adamw8bit"},
    ],
    "preference": [{"loss": "kto"}],
    "llava": [{"lora_rank": 4}],
    "translate": [{"style": "t5"}],
}
# With these settings, the CPU's run of the plain recipe is bound to that input.
NEEDS_A_RUN = {"lora_rank": "model", "teacher_temperature": "teacher"}
RED_PIXEL = struct.pack("<2sI4xI3I2H24x4B", b"BM", 58, 54, 40, 1, 1, 1, 24, 0, 0, 255, 0)
# Candle's own kernels, of which the portable forms are made, come only as PTX.
MACHINE_CODE_ONLY = {"CUDA_DISABLE_PTX_JIT": "1"}
CAPABILITIES_WITH_MACHINE_CODE = (8, 9)


@dataclass(frozen=True)
class Way:
    devices: str
    precision: str
    kernels: str = "tuned"
    ranks: int = 1
    # Set only for several ranks.
    shard: str | None = None


ON_CPU = Way("cpu", "f32")


@dataclass(frozen=True)
class Trained:
    out: Path
    metrics: list[runs.Record]
    portable_ops: int

    def tensors(self) -> dict[str, bytes]:
        files = (self.out / "checkpoints" / f"step-{STEPS}").glob("*.safetensors")
        return {file.name: file.read_bytes() for file in files}


class Case:
    """One plan, and the runs of it that have succeeded."""

    def __init__(self, machine: Machine, recipe: runs.Record, variant: dict[str, object]) -> None:
        self.machine, self.recipe, self.variant = machine, recipe["name"], variant
        self.has_dropout = "dropout" in recipe["parameters"]["properties"]
        self.name = " ".join([self.recipe, *(f"{key}={value}" for key, value in variant.items())])
        self.folder = machine.folder / self.name.replace(" ", "-")
        self.plan = self.folder / "plan.json"
        self.answers, self.sees = 0, False
        self.trained: dict[Way, Trained] = {}
        self.started = 0

    def execute(self, way: Way, *words: object) -> Ended:
        """Once a plan is known to need no portable form, the driver may compile no PTX for it."""
        if way is ON_CPU:
            return self.machine.on_cpu(*words)
        alone = self.trained.get(Way(self.machine.device, way.precision, way.kernels))
        is_tuned = way.kernels == "tuned" and alone is not None and not alone.portable_ops
        has_code = self.machine.capability in CAPABILITIES_WITH_MACHINE_CODE
        variables = MACHINE_CODE_ONLY if is_tuned and has_code else {}
        options = ["--devices", way.devices, "--kernels", way.kernels]
        return self.machine.recipec(*words, *options, variables=variables)

    def train(self, way: Way, stops: tuple[int, ...] = ()) -> Trained:
        """In a new folder, with one more process for each of `stops`."""
        self.started += 1
        out = self.folder / f"run-{self.started}"
        settings: dict[str, object] = {
            "train.precision": way.precision,
            "eval.answers": self.answers,
        }
        expected: dict[str, object] = {"precision": way.precision, "ranks": way.ranks}
        if way.shard:
            settings["parallel.shard"] = expected["shard"] = way.shard
        command = ["run", self.plan, "--json", "--out", out, *runs.flags(settings)]
        for first, last in zip((0, *stops), (*stops, STEPS), strict=True):
            ended = self.execute(way, *command, "--stop-after", last)
            runs.require_sound(ended, gpu="cuda" in way.devices, resumed_at=first, **expected)
        notes = [record.get("code") for record in runs.records(ended.stderr)]
        return Trained(out, runs.metrics(out, STEPS), notes.count("portable-form"))

    def earlier(self, way: Way) -> Trained:
        if way not in self.trained:
            raise Failed(f"the {way.precision} run on {way.devices} to compare with has failed")
        return self.trained[way]

    def prepare(self) -> str:
        self.folder.mkdir()
        settings = {**LENGTHS.get(self.recipe, {}), **self.variant, **BATCHES}
        settings |= {"train.steps": STEPS, "eval.max_samples": 4}
        settings |= {"dropout": 0.1} if self.has_dropout else {}
        words = ["build", self.recipe, "--out", self.plan, *runs.flags(settings)]
        for key in self.variant.keys() & NEEDS_A_RUN.keys():
            words += ["--input", f"{NEEDS_A_RUN[key]}={self.machine.folder / self.recipe}/run-1"]
        self.machine.recipec(*words).require_success()
        plan = json.loads(self.plan.read_bytes())
        self.sees = bool(plan["model"].get("vision"))
        # A few answers are enough to run generation.
        self.answers = min(plan["eval"]["answers"], 2)
        self.reference = self.train(ON_CPU)
        losses = ", ".join(f"{step['loss']:.4f}" for step in self.reference.metrics)
        return f"losses {losses}, {'with' if self.has_dropout else 'without'} dropout"

    def against_cpu(self, way: Way) -> str:
        run = self.trained[way] = self.train(way)
        summary = runs.require_close(run.metrics, self.reference.metrics, TOLERANCES[way.precision])
        return summary + (f"; portable ops: {run.portable_ops}" if run.portable_ops else "")

    def resume(self, way: Way) -> str:
        straight, resumed = self.earlier(way), self.train(way, stops=(STEPS // 2,))
        runs.require_close(resumed.metrics, straight.metrics, 0)
        if not straight.tensors() or resumed.tensors() != straight.tensors():
            raise Failed("the losses are the same, but the last checkpoints differ")
        return "the same losses, weights and moments, bit for bit"

    def evaluate(self, way: Way) -> str:
        words = ["eval", self.earlier(way).out, "--json", "--max-samples", 4]
        ours, theirs = (self.results(each, *words)[0]["loss"] for each in (way, ON_CPU))
        summary = f"loss {abs(ours - theirs):.1e}, allowed {TOLERANCES[way.precision]:.0e}"
        if not abs(ours - theirs) <= TOLERANCES[way.precision]:
            raise Failed(summary)
        return summary

    def generate(self, way: Way) -> str:
        """In f32 the text is the CPU's. Rounding to bf16 may change which token is drawn."""
        request: list[object] = ["--prompt", "one two", "--max-tokens", 8]
        if self.sees:
            (self.folder / "red.bmp").write_bytes(RED_PIXEL)
            request += ["--image", self.folder / "red.bmp"]
        words = ["generate", self.earlier(way).out, "--json"]
        words += ["--rows", 1] if self.recipe == "tabular" else request
        [found] = self.results(way, *words)
        if way.precision == "f32" and [found] != (expected := self.results(ON_CPU, *words)):
            raise Failed(f"{found}, and on the CPU {expected}")
        return json.dumps(found)

    def results(self, way: Way, *words: object) -> list[runs.Record]:
        return runs.records(self.execute(way, *words).require_success().stdout)

    def against_one_rank(self, way: Way) -> str:
        alone = self.earlier(replace(way, devices=self.machine.device, ranks=1, shard=None))
        tolerance = RANK_TOLERANCES[way.precision]
        return runs.require_close(self.train(way).metrics, alone.metrics, tolerance)


def check_one_rank(case: Case, portable: Container[tuple[str, str]] | None) -> None:
    check, device = case.machine.session.check, case.machine.device
    for precision in TOLERANCES:
        name, way = f"{case.name}: {precision}", Way(device, precision)
        check(f"{name}, tuned", partial(case.against_cpu, way))
        if portable is None or (case.name, precision) in portable:
            check(f"{name}, portable", partial(case.against_cpu, replace(way, kernels="portable")))
        for action in (case.resume, case.evaluate, case.generate):
            check(f"{name}, {action.__name__}", partial(action, way))


def check_recipes(
    machine: Machine, portable: Container[tuple[str, str]] | None = None
) -> list[Case]:
    """Returns the cases that ran on the CPU. `portable` may choose those, with their precisions,
    that also train with `--kernels portable`."""
    check, cases = machine.session.check, list[Case]()

    def list_recipes() -> str:
        recipes = runs.records(machine.recipec("recipes", "--json").require_success().stdout)
        for recipe in recipes:
            variants = [{}, *VARIANTS.get(recipe["name"], [])]
            cases.extend(Case(machine, recipe, variant) for variant in variants)
        if not cases:
            raise Failed("there are none")
        return ", ".join(recipe["name"] for recipe in recipes)

    check("built-in recipes", list_recipes)
    ready = [case for case in cases if check(f"{case.name}: CPU", case.prepare)]
    machine.session.together(partial(check_one_rank, case, portable) for case in ready)
    return ready


def check_ranks(machine: Machine, cases: list[Case], *, is_brief: bool = False) -> None:
    """If it `is_brief`, a recipe's variants take only the last sharding."""
    check = machine.session.check
    for ranks in (2, 3):
        devices = machine.devices(ranks)
        if devices is None:
            machine.session.add(f"{ranks} ranks", SKIPPED, "there are not so many GPUs")
            continue
        for case in cases if ranks == 2 else [c for c in cases if c.recipe in ON_THREE_RANKS]:
            for shard, precision in SHARDINGS[-1:] if is_brief and case.variant else SHARDINGS:
                way = Way(devices, precision, ranks=ranks, shard=shard)
                name = f"{case.name}: {precision}, {ranks} ranks, {shard}"
                check(name, partial(case.against_one_rank, way))
