"""Check the templates and the worked examples as an outsider uses them, outside the checkout.

Needs cargo with clippy, a rustc (or RUSTC) with the wasm32-unknown-unknown target, and
componentize-py or a package index to install it from. Reuses RECIPEC_CACHE and CARGO_TARGET_DIR if
they are set.
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import harness
from harness import Batch, Recipec, Refused, Report

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TEXT = "".join(f"{a} plus {b} is {a + b}.\n" for a in range(40) for b in range(40))
SECRET = "not for recipes"
STEPS = 3
TOLERANCE = 1e-4

# Compiling a Python component is slow, so one serves every check: this wraps the example.
PROBE = """
import json
import os
import random
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import example
from recipec import Draft, Problem, RecipeContext, recipe


@dataclass
class Parameters(example.Parameters):
    probe: str = ""
    path: str = ""


def attempt(action: Callable[[], object]) -> object:
    try:
        return action()
    except OSError:
        return "refused"


def facts(context: RecipeContext, probe: str, path: str) -> object:
    if probe == "chance":
        return [time.time(), time.monotonic(), random.random(), os.urandom(8).hex()]
    if probe == "walls":
        time.sleep(3600)
        return {
            "file": attempt(Path(path).read_text),
            "nearby file": attempt(Path(Path(path).name).read_text),
            "new file": attempt(lambda: Path(path).with_name("new.txt").write_text("text")),
            "variable": os.environ.get("OUTSIDER_SECRET"),
            "socket": attempt(lambda: socket.socket().close()),
        }
    if probe == "inputs":
        (source,) = context.input("data")
        return [
            context.entries(source),
            context.read(source, "a.txt").decode(),
            list(context.records(source, "more/b.jsonl")),
        ]
    if probe == "kmers":
        return context.tokenizer("bytes", options={"k": 2}).vocab_size
    if probe == "alphabet":
        return context.tokenizer("bytes", options={"alphabet": 7})
    if probe == "unlisted":
        return context.tokenizer("bpe")
    if probe == "late":
        import fractions
    return example.size(context, None)


@recipe(
    name="probe",
    summary="The example, and attempts on the sandbox",
    inputs={"data": "Text"},
    plugins=example.build.manifest["plugins"],
)
def build(context: RecipeContext, parameters: Parameters) -> Draft:
    draft: Any = example.build(context, parameters)
    if parameters.probe == "live":
        draft["model"]["decoder"]["blocks"]["mlp"]["activation"] = abs
    elif parameters.probe:
        print("probing", parameters.probe)
        draft["model"]["decoder"]["family"] = json.dumps(
            facts(context, parameters.probe, parameters.path)
        )
    return draft
"""


@dataclass(frozen=True)
class Outsider(Recipec):
    """`shared` holds what is slow to make, and outlives the case."""

    shared: Path

    def attempt(self, *words: object, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        environment = {**os.environ, "RECIPEC": str(self.binary), "OUTSIDER_SECRET": SECRET}
        for name, usual in (("RECIPEC_CACHE", "cache"), ("CARGO_TARGET_DIR", "target")):
            environment[name] = str(Path(os.environ.get(name) or self.shared / usual).resolve())
        if words[0] == "cargo":
            # It is for the guests' target, and clippy works only with the rustc that it came with.
            environment.pop("RUSTC", None)
        return subprocess.run(
            [str(word) for word in words],
            cwd=cwd or self.folder,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
        )

    def execute(self, *words: object, cwd: Path | None = None) -> str:
        done = self.attempt(*words, cwd=cwd)
        if done.returncode != 0:
            said = done.stdout + done.stderr
            raise Refused(f"{shlex.join(done.args)}\nexited with {done.returncode}:\n{said}")
        return done.stdout

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def plan(self, *words: object) -> Any:
        self("build", *words, "--out", "plan.json")
        return json.loads((self.folder / "plan.json").read_text())

    def problems(self, *words: object) -> list[dict[str, Any]]:
        """The diagnostics of a build, whether or not it fails."""
        done = self.attempt(self.binary, "build", *words, "--json")
        return [line for line in harness.json_lines(done.stderr) if "severity" in line]

    def errors(self, *words: object) -> list[dict[str, Any]]:
        return [problem for problem in self.problems(*words) if problem["severity"] == "error"]

    def project(self, name: str, language: str, *flags: str) -> Path:
        """Make a project and run its own tests, unless an earlier case has."""
        project = self.shared / name
        if not project.exists():
            self("new", project, "--lang", language, *flags)
            tests = ["cargo", "test"] if language == "rust" else [sys.executable, "-m", "unittest"]
            self.execute(*tests, cwd=project)
        return project

    def build(self, project: Path, name: str, files: Mapping[str, str] | None = None) -> Path:
        """Build a project with `files` in place of its own, unless an earlier case has."""
        component = self.shared / f"built-{name}.wasm"
        if component.exists():
            return component
        paths = [project / each for each in files or {}]
        originals = {path: path.read_text() for path in paths if path.exists()}
        try:
            for path, text in (files or {}).items():
                (project / path).write_text(text)
            self.execute(project / "build.sh")
            if (project / "Cargo.toml").exists():
                self.execute("cargo", "clippy", "--", "-D", "warnings", cwd=project)
        finally:
            for original, text in originals.items():
                original.write_text(text)
        return Path(shutil.move(project / f"{project.name}.wasm", component))

    def template(self, language: str, kind: str) -> Path:
        flags = ["--plugin"] if kind == "plugin" else []
        return self.project(f"{language}-{kind}", language, *flags)

    def rust_example(self, kind: str, name: str) -> Path:
        source = (EXAMPLES / f"{name}.rs").read_text()
        return self.build(self.template("rust", kind), name, {"src/lib.rs": source})

    def probe(self) -> Path:
        files = {"app.py": PROBE, "example.py": (EXAMPLES / "python_recipe.py").read_text()}
        return self.build(self.template("python", "recipe"), "probe", files)


def digest(path: Path) -> str:
    return "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()


def same(report: Report, name: str, found: object, expected: object) -> None:
    passed = found == expected
    report.check(passed, f"{name}: {found}" + ("" if passed else f", not {expected}"))


def places(problems: Sequence[Mapping[str, Any]]) -> list[tuple[str, str]]:
    return [(problem["code"], problem["at"]) for problem in problems]


def template(language: str, kind: str) -> Callable[[Report, Outsider], None]:
    name = f"{language}-{kind}"

    def check(report: Report, outsider: Outsider) -> None:
        component = outsider.build(outsider.template(language, kind), name)
        recipe = [component] if kind == "recipe" else ["gpt", "--plugin", f"bytes={component}"]
        words = harness.choices({"data": outsider.write("text.txt", TEXT)}, {"train.steps": 2})
        made_by = outsider.plan(*recipe, *words)["recipe"]
        recorded = made_by["digest"] if kind == "recipe" else made_by["plugins"]["bytes"]
        same(report, f"{name}: the plan's digest", recorded, digest(component))
        same(report, f"{name}: steps trained", len(outsider.train("run", "plan.json")), 2)

    return check


def python_recipe(report: Report, outsider: Outsider) -> None:
    probe, data = outsider.probe(), outsider.write("text.txt", TEXT)
    plan = outsider.plan(probe, *harness.choices({"data": data}, {"seq_len": 32}))
    same(report, "python: the plan's digest", plan["recipe"]["digest"], digest(probe))
    steps = outsider.train("run", "plan.json")
    first, last = steps[0]["loss"], steps[-1]["val_loss"]
    report.check(last < first / 2, f"python: the loss goes from {first:.3f} to {last:.3f}")

    # With 24 weights for each square of the width, these suit widths of 64 and 128.
    widths = []
    for copies in (1, 4):
        words = harness.choices(
            {"data": outsider.write("sized.txt", TEXT * copies)},
            {"tokens_per_weight": len(TEXT) / (24 * 64**2)},
        )
        widths.append(outsider.plan(probe, *words)["model"]["decoder"]["blocks"]["width"])
    same(report, "python: the widths for some data and four times as much", widths, [64, 128])

    outsider.write("folder/a.txt", TEXT)
    outsider.write("folder/more/b.jsonl", '{"text": "one"}\n{"text": "two"}\n')
    found = facts(outsider, "inputs", data=outsider.folder / "folder")
    expected = [["a.txt", "more/"], TEXT, [{"text": "one"}, {"text": "two"}]]
    report.check(found == expected, "python: it lists a folder, reads a file and streams records")


def python_finetune(report: Report, outsider: Outsider) -> None:
    files = {"app.py": (EXAMPLES / "python_finetune.py").read_text()}
    recipe = outsider.build(outsider.template("python", "recipe"), "signed", files)
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Quite so."}]
    data = outsider.write_records("chats.jsonl", [{"messages": turns}] * 20)
    inputs = {"model": harness.FAMILIES / "llama", "data": data}
    for settings, rank in (({}, 8), ({"lora_rank": 2}, 2)):
        words = harness.choices(inputs, {"template": "chatml", "signature": "Bye", **settings})
        plan = outsider.plan(recipe, *words)
        found = [plan["model"]["lora"]["rank"], plan["model"]["frozen"], plan["optimizer"]["lr"]]
        same(
            report,
            "extends: the rank, the frozen parts and the rate",
            found,
            [rank, ["decoder"], 5e-4],
        )
    report.check("Quite so" not in json.dumps(plan), "extends: the plan holds no data")
    data.unlink()
    text = "".join(it["text"] for it in outsider("explain", "plan.json")[0]["sample"]["passages"])
    report.check("Quite so. Bye" in text, f"extends: it trains on {text!r}")
    same(report, "extends: steps trained", len(outsider.train("run", "plan.json")), 2)


def probing(outsider: Outsider, probe: str, data: Path | None = None) -> list[object]:
    inputs = {"data": data or outsider.write("text.txt", TEXT)}
    settings = {"probe": probe, "path": outsider.write("secret.txt", SECRET)}
    return [outsider.probe(), *harness.choices(inputs, settings)]


def facts(outsider: Outsider, probe: str, *words: object, data: Path | None = None) -> object:
    """What the recipe saw, which it leaves in a field that the host does not read."""
    plan = outsider.plan(*probing(outsider, probe, data), *words)
    return json.loads(plan["model"]["decoder"]["family"])


def python_sandbox(report: Report, outsider: Outsider) -> None:
    plans = []
    for _ in range(2):
        seen = facts(outsider, "chance")
        plans.append((outsider.folder / "plan.json").read_bytes())
    report.check(plans[0] == plans[1], f"sandbox: two plans are the same bytes, holding {seen}")

    start = time.monotonic()
    walls = facts(outsider, "walls")
    seconds = time.monotonic() - start
    refused = dict.fromkeys(["file", "nearby file", "new file", "socket"], "refused")
    same(report, "sandbox: the recipe gets", walls, {**refused, "variable": None})
    report.check(seconds < 30, f"sandbox: an hour's sleep takes {seconds:.1f} s")
    problems = outsider.problems(*probing(outsider, "chance"))
    logs = [problem["message"] for problem in problems if problem["code"] == "guest-log"]
    report.check(any("probing chance" in log for log in logs), f"sandbox: it printed {logs}")


def python_errors(report: Report, outsider: Outsider) -> None:
    (error,) = outsider.errors(*probing(outsider, "crash"))
    shown = ["AttributeError", 'File "app.py"', 'File "example.py"', "example.size(context, None)"]
    report.check(
        error["code"] == "guest-failed"
        and all(part in error["message"] for part in shown)
        and "guest.py" not in error["message"],
        f"errors: an exception gives {error['code']}: {error['message']}",
    )
    (error,) = outsider.errors(*probing(outsider, "late"))
    report.check("at the top" in error["hint"], f"errors: a late import gives: {error['hint']}")
    live = [("wrong-type", "model.decoder.blocks.mlp.activation")]
    same(report, "errors: a function", places(outsider.errors(*probing(outsider, "live"))), live)
    codes = [error["code"] for error in outsider.errors(*probing(outsider, "unlisted"))]
    same(report, "errors: a plugin that is not listed", codes, ["access-denied"])
    for setting, code in (("width=48", "not-divisible"), ("attention=some", "invalid-value")):
        found = places(outsider.errors(*probing(outsider, ""), "--set", setting))
        same(report, f"errors: {setting}", found, [(code, setting.split("=")[0])])
    plugin = outsider.build(outsider.template("python", "plugin"), "python-plugin")
    found = places(outsider.errors(*probing(outsider, "alphabet"), "--plugin", f"bytes={plugin}"))
    same(report, "errors: a plugin's option", found, [("wrong-type", "alphabet")])


def llava_variant(report: Report, outsider: Outsider) -> None:
    component = outsider.rust_example("recipe", "llava_variant")
    steps = outsider.train("run", component, "--set", "train.steps=2")
    same(report, "llava-variant: steps trained", len(steps), 2)


def kmers(report: Report, outsider: Outsider) -> None:
    component = outsider.rust_example("plugin", "kmers")
    plugin = ["--plugin", f"bytes={component}"]
    # AAA, ACG, TTT and GAT; T and A, cut short by N; CCC; a last G; the end.
    sequence, expected = "AAAACGttt\nGATTANCCCG", [0, 6, 63, 35, 67, 64, 68, 21, 66, 69]
    inputs = {
        "data": outsider.write("train.txt", "GATTACA" * 200),
        "validation": outsider.write("validation.txt", sequence),
    }
    settings = {"size": "tiny", "seq_len": len(expected) - 1, "train.steps": 20}
    plan = outsider.plan("gpt", *plugin, *harness.choices(inputs, settings))
    same(report, "kmers: the plan's digest", plan["recipe"]["plugins"]["bytes"], digest(component))
    loss = outsider.train("run", "plan.json")[-1]["val_loss"]
    outsider("export", "run", "--out", "export", "--dtype", "f32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(outsider.folder / "export")
    same(report, "kmers: ids", [*tokenizer.encode(sequence), tokenizer.eos_token_id], expected)
    # The host shows no ids, but it would measure another loss on any others.
    model = transformers.AutoModelForCausalLM.from_pretrained(outsider.folder / "export")
    theirs = harness.mean_loss(model, windows(expected, len(expected) - 1)).item()
    report.close("kmers: the loss on those ids", loss, theirs, TOLERANCE)
    size = facts(outsider, "kmers", *plugin, data=outsider.write("dna.txt", "GATTACA" * 3000))
    same(report, "kmers: ids for k = 2, asked from Python", size, 22)


def windows(ids: Sequence[int], length: int) -> list[Batch]:
    rows = torch.tensor(ids).unfold(0, length + 1, length)
    return [Batch({"input_ids": row[None, :-1]}, row[1:]) for row in rows]


def random_model(family: str, folder: Path, words: Sequence[str], **options: object) -> Any:
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        bos_token_id=0,
        eos_token_id=0,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Fresh biases are zero and fresh norms one, which would hide a wrong tensor map.
    for tensor in model.parameters():
        tensor.data += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder, max_shard_size="1GB" if config.tie_word_embeddings else "40KB")
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0])
    wrapped.save_pretrained(folder)
    return model


def model_plugin(
    report: Report, outsider: Outsider, family: str, variants: Mapping[str, Mapping[str, object]]
) -> list[Any]:
    """Trains each variant beside transformers. Returns the arguments that build the last."""
    plugin = ["--plugin", f"hf-model={outsider.rust_example('plugin', family)}"]
    torch.manual_seed(0)
    words, length, count = ["<|endoftext|>", *(f"w{n}" for n in range(63))], 16, 4
    # With its end token the text is exactly one batch, so every step sees the same windows.
    ids = torch.randint(1, len(words), (length * count,)).tolist()
    data = outsider.write("text.txt", " ".join(words[each] for each in ids))
    batches = windows([*ids, 0], length)
    settings = {
        "seq_len": length,
        "data.split": "100",
        "train.steps": STEPS,
        "train.global_batch": count,
        "train.precision": "f32",
        "optimizer.lr": 1e-3,
        "optimizer.weight_decay": 0,
        "optimizer.schedule": "{}",
    }
    for variant, options in variants.items():
        name, folder = f"{family} {variant}", outsider.folder / variant
        model = random_model(family, folder, words, **options)
        chosen = harness.choices({"model": folder, "data": data}, settings)
        adam = outsider.plan("gpt", *plugin, *chosen)["optimizer"]
        steps = outsider.train(f"{variant}-run", "plan.json")
        same(report, f"{name}: steps trained", len(steps), STEPS)
        optimizer = torch.optim.Adam(model.parameters(), adam["lr"], adam["betas"], adam["eps"])
        for number, step in enumerate(steps, 1):
            optimizer.zero_grad()
            loss = harness.mean_loss(model, batches)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), adam["clip"])
            optimizer.step()
            for key, theirs in (("loss", loss), ("grad_norm", norm)):
                report.close(f"{name}: step {number} {key}", step[key], theirs.item(), TOLERANCE)

        export = outsider.folder / f"{variant}-export"
        outsider("export", f"{variant}-run", "--out", export, "--dtype", "f32")
        auto = transformers.AutoModelForCausalLM
        exported, loading = auto.from_pretrained(export, output_loading_info=True)
        faults = {kind: keys for kind, keys in loading.items() if keys}
        loaded = (type(exported).__name__, faults)
        same(report, f"{name}: the export loads as", loaded, (type(model).__name__, {}))
        ours, theirs = (harness.mean_loss(each, batches).item() for each in (exported, model))
        report.close(f"{name}: the export's loss", ours, theirs, TOLERANCE)

    codes = [error["code"] for error in outsider.errors("gpt", *chosen)]
    same(report, f"{family}: without the plugin", codes, ["unsupported-model"])
    return [*plugin, *chosen]


def starcoder2(report: Report, outsider: Outsider) -> None:
    variants: dict[str, dict[str, object]] = {
        "usual": {
            "sliding_window": 6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50},
        },
        "untied": {"use_bias": False, "tie_word_embeddings": False, "hidden_act": "gelu"},
    }
    arguments = model_plugin(report, outsider, "starcoder2", variants)
    folder = outsider.folder / "untied"
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_act": "mish", "rope_parameters": {"rope_type": "linear", "factor": 2}}
    (folder / "config.json").write_text(json.dumps(config))
    named = [error["at"].split()[-1] for error in outsider.errors("gpt", *arguments)]
    same(report, "starcoder2: refused options", named, ["hidden_act", "rope_parameters.rope_type"])


def cohere(report: Report, outsider: Outsider) -> None:
    variants: dict[str, dict[str, object]] = {
        "normed": {
            "use_qk_norm": True,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50},
        },
        "untied": {"attention_bias": True, "tie_word_embeddings": False, "logit_scale": 0.5},
    }
    model_plugin(report, outsider, "cohere", variants)


def main() -> None:
    cases = {
        f"{language}-{kind}": template(language, kind)
        for language in ("rust", "python")
        for kind in ("recipe", "plugin")
    }
    cases |= {
        "python": python_recipe,
        "extends": python_finetune,
        "sandbox": python_sandbox,
        "errors": python_errors,
        "llava-variant": llava_variant,
        "kmers": kmers,
        "starcoder2": starcoder2,
        "cohere": cohere,
    }
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    args = parser.parse_args()

    report = Report()
    with tempfile.TemporaryDirectory() as shared:
        for name in args.only:
            start = time.monotonic()
            with report.case(name, args.recipec) as recipec:
                cases[name](report, Outsider(recipec.binary, recipec.folder, Path(shared)))
            print(f"     {name} took {time.monotonic() - start:.0f} s", flush=True)
    report.finish()


if __name__ == "__main__":
    main()
