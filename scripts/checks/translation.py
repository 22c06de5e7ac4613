"""Check `translate` against transformers, the sentencepiece package and sacreBLEU.

Downloads t5-small.
"""

import struct
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import sacrebleu  # type: ignore[import-not-found]
import sentencepiece  # type: ignore[import-not-found]
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import harness
import indexed_dataset
import real_models
from harness import Batch, Recipec, Report

T5 = "google-t5/t5-small"
PREFIX = "translate English to German: "
TRAINED, TRANSLATED = 4, 20
SCORE_TOLERANCE = 0.1


def corpus(data: Path) -> list[Path]:
    return [data / "parallel" / f"newstest2019.{language}" for language in ("en", "de")]


def excerpt(recipec: Recipec, data: Path, count: int) -> list[Path]:
    paths = [recipec.folder / f"{count}{whole.suffix}" for whole in corpus(data)]
    for path, whole in zip(paths, corpus(data), strict=True):
        path.write_bytes(b"".join(whole.read_bytes().splitlines(keepends=True)[:count]))
    return paths


def t5_small(report: Report, recipec: Recipec, data: Path) -> None:
    source, target = excerpt(recipec, data, TRAINED)
    inputs = {"model": f"hf:{T5}", **harness.parallel(source, target)}
    settings = {
        **real_models.SETTINGS,
        "prefix": PREFIX,
        "train.label_smoothing": 0,
        "train.global_batch": TRAINED,
        "train.micro_batch": 2,
    }
    recipec("build", "translate", *harness.choices(inputs, settings), "--out", "plan.json")
    tokenizer = AutoTokenizer.from_pretrained(T5)
    pairs = zip(harness.lines(source), harness.lines(target), strict=True)
    batches = [Batch.of_pair(tokenizer, PREFIX + english, german) for english, german in pairs]
    model = AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
    real_models.check_steps(
        report, "t5-small", recipec, model, lambda: harness.mean_loss(model, batches), 1e-3
    )

    source, target = excerpt(recipec, data, TRANSLATED)
    (ours,) = recipec("eval", "run", *harness.choices({"source": source, "target": target}, {}))
    given = [answer["given"] for answer in ours["answers"]]
    for key, metric in (("bleu", sacrebleu.BLEU()), ("chrf", sacrebleu.CHRF())):
        theirs = metric.corpus_score(given, [harness.lines(target)]).score
        error = abs(ours[key] - theirs)
        report.check(
            len(given) == TRANSLATED and theirs > 0 and error <= SCORE_TOLERANCE,
            f"t5-small: {key} {ours[key]:.4f} against {theirs:.4f} over {len(given)} translations, "
            f"error {error:.1e} (bound {SCORE_TOLERANCE:g})",
        )


def documents(prefix: Path) -> list[list[int]]:
    index = Path(f"{prefix}.idx").read_bytes()
    count = indexed_dataset.HEADER.unpack_from(index)[3]
    lengths = struct.unpack_from(f"<{count}i", index, indexed_dataset.HEADER.size)
    ids = indexed_dataset.read(prefix)
    return [list(ids[start:end]) for start, end in pairwise(accumulate(lengths, initial=0))]


def differing_lines(ours: list[list[int]], theirs: list[list[int]]) -> list[int]:
    return [line for line, (a, b) in enumerate(zip(ours, theirs, strict=True), 1) if a != b]


def compare_ids(report: Report, name: str, recipec: Recipec, model: Path, data: Path) -> None:
    source, target = corpus(data)
    inputs = {"source": source, "target": target, "source_tokenizer": model}
    recipec("build", "translate", *harness.choices(inputs, {"size": "tiny"}))
    cached = recipec.folder.glob("cache/**/lines.bin")
    ours = [documents(path.with_suffix("")) for path in cached]
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    for path in (source, target):
        theirs = processor.encode(harness.lines(path))
        # The cache does not say which file is which side.
        wrong = min((differing_lines(side, theirs) for side in ours), key=len)
        verdict = f"differ on lines {wrong}" if wrong else "are identical"
        count = sum(map(len, theirs))
        report.check(
            not wrong, f"{name}: {count} ids of {len(theirs)} {path.suffix} lines {verdict}"
        )


def sentencepiece_model(name: str, folder: Path, data: Path) -> Path:
    if name == "unigram":
        return data / "tokenizers" / "sentencepiece_test_model.model"
    if name == "spiece":
        return Path(hf_hub_download(T5, "spiece.model"))
    sentencepiece.SentencePieceTrainer.train(
        input=[str(path) for path in corpus(data)],
        model_prefix=str(folder / "bpe"),
        model_type="bpe",
        vocab_size=4000,
        minloglevel=2,
    )
    return folder / "bpe.model"


def youtokentome(report: Report, recipec: Recipec, data: Path) -> None:
    source, target = corpus(data)
    model = data / "tokenizers" / "bpe8k_yttm.model"
    inputs = {"source": source, "target": target, "source_tokenizer": model}
    settings = {"size": "tiny", "train.steps": 20, "train.global_batch": 8, "eval.max_samples": 16}
    steps = recipec.train("run", "translate", *harness.choices(inputs, settings))
    first, last = steps[0]["loss"], steps[-1]["loss"]
    report.check(last < first - 0.5, f"yttm: the loss goes from {first:.3f} to {last:.3f}")


def main() -> None:
    names = ["t5-small", "unigram", "spiece", "bpe", "yttm"]
    parser = harness.parser(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    report = Report()
    for name in args.only:
        with report.case(name, args.recipec) as recipec:
            if name == "t5-small":
                t5_small(report, recipec, args.data)
            elif name == "yttm":
                youtokentome(report, recipec, args.data)
            else:
                model = sentencepiece_model(name, recipec.folder, args.data)
                compare_ids(report, name, recipec, model, args.data)
    report.finish()


if __name__ == "__main__":
    main()
