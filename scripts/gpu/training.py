"""The rows that train every built-in recipe for a few steps, and compare the runs."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import runs
from machine import Machine
from processes import Failed
from session import SKIPPED

STEPS = 4
TOLERANCES = {"f32": 1e-4, "bf16": 2e-2}
RANK_TOLERANCES = {"f32": 1e-5, "bf16": 2e-2}
# The last gathers weights in bf16, as a large run does.
SHARDINGS = [("none", "f32"), ("optimizer", "f32"), ("full", "f32"), ("full", "bf16")]
# Shapes that a recipe's defaults do not reach.
VARIANTS: dict[str, list[dict[str, object]]] = {"gpt": [{"style": "llama", "kv_heads": 2}]}


@dataclass(frozen=True)
class Way:
    devices: str
    precision: str
    kernels: str = "tuned"
    # Set only for two ranks.
    shard: str | None = None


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
        self.answers = 0
        self.trained: dict[Way, Trained] = {}
        self.started = 0

    def train(self, way: Way, stops: tuple[int, ...] = ()) -> Trained:
        """In a new folder, with one more process for each of `stops`."""
        self.started += 1
        out = self.folder / f"run-{self.started}"
        settings = {"train.precision": way.precision, "eval.answers": self.answers}
        expected: dict[str, object] = {"precision": way.precision, "ranks": 1}
        if way.shard:
            settings["parallel.shard"] = way.shard
            expected |= {"ranks": 2, "shard": way.shard}
        command = ["run", self.plan, "--json", "--out", out, *runs.flags(settings)]
        command += ["--devices", way.devices, "--kernels", way.kernels]
        for first, last in zip((0, *stops), (*stops, STEPS), strict=True):
            ended = self.machine.recipec(*command, "--stop-after", last)
            runs.require_sound(ended, gpu="cuda" in way.devices, resumed_at=first, **expected)
        notes = [record.get("code") for record in runs.records(ended.stderr)]
        return Trained(out, runs.metrics(out, STEPS), notes.count("portable-form"))

    def earlier(self, way: Way) -> Trained:
        if way not in self.trained:
            raise Failed(f"the {way.precision} run on {way.devices} to compare with has failed")
        return self.trained[way]

    def prepare(self) -> str:
        self.folder.mkdir()
        settings = {**self.variant, "train.steps": STEPS, "eval.max_samples": 16}
        settings |= {"dropout": 0.1} if self.has_dropout else {}
        words = ["build", self.recipe, "--out", self.plan, *runs.flags(settings)]
        self.machine.recipec(*words).require_success()
        # A few answers are enough to run generation.
        self.answers = min(json.loads(self.plan.read_bytes())["eval"]["answers"], 2)
        self.reference = self.train(Way("cpu", "f32"))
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

    def against_one_rank(self, way: Way) -> str:
        alone = self.earlier(replace(way, devices=self.machine.device, shard=None))
        tolerance = RANK_TOLERANCES[way.precision]
        return runs.require_close(self.train(way).metrics, alone.metrics, tolerance)


def check_recipes(machine: Machine) -> list[Case]:
    """Returns the cases that ran on the CPU."""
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
    for case in ready:
        for kernels in ("tuned", "portable"):
            for precision in TOLERANCES:
                way = Way(machine.device, precision, kernels)
                check(f"{case.name}: {precision}, {kernels}", partial(case.against_cpu, way))
        check(f"{case.name}: bf16, resumed", partial(case.resume, Way(machine.device, "bf16")))
    return ready


def check_ranks(machine: Machine, cases: list[Case]) -> None:
    if machine.pair is None:
        machine.session.add("2 ranks", SKIPPED, "PyTorch sees fewer than two GPUs")
        return
    for case in cases:
        for shard, precision in SHARDINGS:
            way = Way(machine.pair, precision, shard=shard)
            name = f"{case.name}: {precision}, 2 ranks, {shard}"
            machine.session.check(name, partial(case.against_one_rank, way))
