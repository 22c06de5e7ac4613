"""Check that each export behaves as its run did, merged and as an adapter.

Through the `Auto` classes it must give the token ids that were trained on, the same loss, the same
greedy text and the same stop. With --run, it takes an existing run that answers questions.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import harness
from export_cases import GENERATION, Case, Record, cases, conversations, say
from harness import FAMILIES, Batch, Recipec, Report
from served import Served

IMAGES = FAMILIES / "images"
PAIRS = [FAMILIES / "t5" / "expected" / f"pairs.{end}" for end in ("src", "tgt")]
TEXTS = ["What is", "the other", "No. 12,\n"]
ANSWER_TOKENS = 40
# Enough that some answers end, and too few for every answer to be learned.
TRAINING = {
    "train.steps": 60,
    "train.global_batch": 4,
    "train.micro_batch": 4,
    "optimizer.lr": 0.01,
}
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Comparison:
    report: Report
    name: str
    recipec: Recipec
    run: Path
    served: Served
    limit: int

    def same(self, what: str, ours: object, theirs: object) -> None:
        verdict = "from both" if ours == theirs else f"from recipec, {theirs!r} from the export"
        self.report.check(ours == theirs, f"{self.name}: {what} gives {ours!r} {verdict}")

    def generated(self, text: str, images: Sequence[Path] = ()) -> tuple[str, int, str]:
        pictures = [word for path in images for word in ("--image", path)]
        options = ["--greedy", "--max-tokens", self.limit, "--prompt", text, *pictures]
        (result,) = self.recipec("generate", self.run, *options)
        return result["text"], result["tokens"], result["ending"]

    def continuation(self, text: str) -> None:
        inputs = self.served.tokenizer(text, return_tensors="pt")
        written, *rest = self.served.greedy(inputs, self.limit)
        is_reply = self.served.model.config.is_encoder_decoder
        theirs = (written.lstrip() if is_reply else written, *rest)
        self.same(repr(text), self.generated(text), theirs)

    def first_answer(self, record: Record, images: Path) -> str:
        """Return how it ended."""
        question = record["messages"][0]["content"]
        count = question.count("<image>")
        ours = self.generated(question, [images / it for it in record.get("images", [])[:count]])
        inputs = self.served.prompt(record, 1, images, typed=True)
        text, *rest = self.served.greedy(inputs, self.limit)
        # The space that starts an answer belongs to the template.
        self.same(repr(question), ours, (text.lstrip(), *rest))
        return ours[2]

    def prompts(self, records: Sequence[Record]) -> None:
        trained = []
        for sample in self.recipec.samples_of(self.run / "plan.json"):
            tokens, labels = sample["tokens"].tolist(), sample["labels"].tolist()
            marks = "".join("-" if label == harness.UNSUPERVISED else "x" for label in labels)
            trained += [tokens[: answer.start() + 1] for answer in re.finditer("x+", marks)]
        for form in ("strings", "parts"):
            given = [
                self.served.prompt(record, turn, IMAGES, typed=form == "parts")["input_ids"][0]
                for record in records
                for turn, message in enumerate(record["messages"])
                if message["role"] == "assistant"
            ]
            pairs = zip(trained, [ids.tolist() for ids in given], strict=True)
            spell = self.served.tokenizer.convert_ids_to_tokens
            wrong = [f"\n  {spell(a)}\n  {spell(b)}" for a, b in pairs if a != b]
            line = f"{self.name}: {len(given)} prompts as {form} have the trained ids"
            self.report.check(not wrong, line + "".join(wrong[:1]))

    def last_answers(self, records: Sequence[Record]) -> None:
        """These follow system messages, tools and earlier turns."""
        # A template may make several samples of one conversation.
        asked = ["--answers", 10 * len(records), "--max-tokens", ANSWER_TOKENS]
        (result,) = self.recipec("eval", self.run, *asked)
        for answer in result["answers"]:
            record = records[int(re.findall(r":(\d+)", answer["place"])[0]) - 1]
            turn = [message["content"] for message in record["messages"]].index(answer["expected"])
            inputs = self.served.prompt(record, turn, IMAGES, typed=False)
            self.same(
                answer["place"],
                answer["given"],
                self.served.greedy(inputs, ANSWER_TOKENS)[0].strip(),
            )

    def loss(self) -> None:
        if self.served.model.config.is_encoder_decoder:
            lines = zip(*map(harness.lines, PAIRS), strict=True)
            start = self.served.generation.decoder_start_token_id
            batches = [Batch.of_pair(self.served.tokenizer, a, b, start) for a, b in lines]
        else:
            samples = self.recipec.samples_of(self.run / "plan.json")
            batches = [self.batch_of(sample) for sample in samples]
        (result,) = self.recipec("eval", self.run)
        theirs = harness.mean_loss(self.served.model, batches).item()
        self.report.close(f"{self.name}: loss", result["loss"], theirs, TOLERANCE)

    def batch_of(self, sample: dict[str, torch.Tensor]) -> Batch:
        inputs = {"input_ids": sample["tokens"][None]}
        if (tiles := sample.get("pixels")) is not None:
            is_nested = self.served.model.config.model_type == "idefics3"
            inputs["pixel_values"] = tiles[None] if is_nested else tiles
        return Batch(inputs, sample["labels"])

    def kept_settings(self, source: Path) -> None:
        before, after = transformers.AutoTokenizer.from_pretrained(source), self.served.tokenizer
        for key in ("padding_side", "model_max_length"):
            self.same(key, getattr(before, key), getattr(after, key))
        if (source / "generation_config.json").exists():
            theirs = transformers.GenerationConfig.from_pretrained(source)
            if theirs.do_sample:
                kept = {key: getattr(self.served.generation, key) for key in GENERATION}
                self.same("sampling", GENERATION, kept)
                lost = set(theirs.eos_token_id) - set(self.served.generation.eos_token_id)
                self.same("losing stop ids", set(), lost)

    def everything(self, case: Case) -> None:
        faults = self.served.loading_faults
        loaded = f"{type(self.served.model).__name__} loads {faults or 'every tensor'}"
        self.report.check(not faults, f"{self.name}: {loaded}")
        self.loss()
        if case.records:
            self.prompts(case.records)
            self.last_answers(case.records)
            asked = [it for it in case.records if it["messages"][0]["role"] == "user"]
            endings = [self.first_answer(it, IMAGES) for it in asked if "tools" not in it]
            self.report.check("end_token" in endings, f"{self.name}: some answer ends by itself")
        elif self.served.tokenizer:
            for text in harness.lines(PAIRS[0]) if case.recipe == "translate" else TEXTS:
                self.continuation(text)


def data_for(recipec: Recipec, case: Case) -> dict[str, object]:
    if case.recipe == "translate":
        return harness.parallel(*PAIRS)
    if case.recipe == "tabular":
        return {}
    if case.records:
        data = recipec.write_records("records.jsonl", case.records)
    else:
        data = recipec.folder / "text.txt"
        data.write_text(" ".join(turn for each in conversations.ALL for turn in each.turns) * 4)
    return {"data": data, "validation": data} | (
        {"images": IMAGES} if case.recipe == "llava" else {}
    )


def check(report: Report, name: str, recipec: Recipec, case: Case, limit: int) -> None:
    inputs = data_for(recipec, case)
    for key, model in case.inputs.items():
        inputs[key] = model if isinstance(model, Path) else recipec.folder / key
        if not isinstance(model, Path):
            model(recipec.folder / key)
    trainings: dict[str, dict[str, object]] = {"whole": {}}
    if "model" in inputs:
        trainings["lora"] = {"lora_rank": 8}
    for training, settings in trainings.items():
        run = recipec.folder / training
        words = harness.choices(inputs, TRAINING | case.settings | settings)
        recipec.train(training, case.recipe, *words)
        forms = {"merged": [], "adapter": ["--adapter"]} if settings else {training: []}
        for form, flags in forms.items():
            folder = recipec.folder / f"export-{form}"
            recipec("export", run, "--out", folder, "--dtype", "f32", *flags)
            served = Served.load(folder)
            comparison = Comparison(report, f"{name}, {form}", recipec, run, served, limit)
            comparison.everything(case)
            if "model" in inputs:
                comparison.kept_settings(Path(str(inputs["model"])))


def first_questions(path: Path, count: int) -> list[Record]:
    return [
        {
            "messages": [say("user", record["conversations"][0]["value"])],
            "images": [record["image"]] if "image" in record else [],
        }
        for record in json.loads(path.read_text(encoding="utf-8"))[:count]
    ]


def main() -> None:
    known = cases()
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--run", type=harness.absolute, help="an existing run to check instead")
    parser.add_argument("--adapter", action="store_true", help="export --run as an adapter")
    parser.add_argument("--questions", type=harness.absolute, help="LLaVA JSON, for --run")
    parser.add_argument("--images", type=harness.absolute, help="its pictures' folder")
    parser.add_argument("--count", type=int, default=5, help="how many of its records to ask")
    parser.add_argument("--max-tokens", type=int, default=30)
    args = parser.parse_args()
    if not bool(args.run) == bool(args.questions) == bool(args.images):
        parser.error("--run, --questions and --images go together")
    if min(args.count, args.max_tokens) < 1:
        parser.error("--count and --max-tokens are at least 1")

    torch.set_grad_enabled(False)
    report = Report()
    if args.run:
        with report.case(args.run.name, args.recipec) as recipec:
            recipec(
                "export",
                args.run,
                "--out",
                "export",
                "--dtype",
                "f32",
                *["--adapter"] * args.adapter,
            )
            served = Served.load(recipec.folder / "export")
            own = Comparison(report, args.run.name, recipec, args.run, served, args.max_tokens)
            for record in first_questions(args.questions, args.count):
                own.first_answer(record, args.images)
    else:
        print("SKIPPED molmo: only its repository's own code can load its export")
        for name in args.only:
            with report.case(name, args.recipec) as recipec:
                check(report, name, recipec, known[name], args.max_tokens)
    report.finish()


if __name__ == "__main__":
    main()
