"""Builds data of ordinary sizes under the default limits, and a tenth of each, from an empty cache.

It prints the time and the peak memory, and checks the memory.
It needs GNU time, and an idle machine.
"""

import random
from collections.abc import Callable
from pathlib import Path

from harness import Recipec, Report, parser

MOST_BYTES = 2 << 30
Writer = Callable[[Path, list[str], int], list[str]]


def sentence(words: list[str], count: int) -> str:
    start = random.randrange(len(words) - count)
    return " ".join(words[start : start + count])


def pairs(folder: Path, words: list[str], tenths: int) -> list[str]:
    for side in ("source", "target"):
        lines = (sentence(words, 20) + "\n" for _ in range(10_000 * tenths))
        (folder / side).write_text("".join(lines))
    return ["translate", "--input", "source=source", "--input", "target=target"]


def long_table(folder: Path, words: list[str], tenths: int) -> list[str]:
    def row(n: int) -> str:
        day = f"2024-{1 + n % 12:02}-{1 + n % 28:02} {n % 24:02}:{n % 59:02}:{n % 60:02}"
        cells = [day, f"user{n}@example.org", "NSEW"[n % 4], words[n % 500].strip(",")]
        return ",".join([*cells, str(n % 977), f"{random.random():.4f}", f"${n % 313}.50\n"])

    rows = "".join(map(row, range(100_000 * tenths)))
    (folder / "t.csv").write_text("time,email,region,word,count,share,price\n" + rows)
    return ["tabular", "--input", "data=t.csv"]


def wide_table(folder: Path, _: list[str], tenths: int) -> list[str]:
    with (folder / "t.csv").open("w") as file:
        print(",".join(f"f{column}" for column in range(1000)), file=file)
        for row in range(2000 * tenths):
            cells = (f"{row + n}" if n % 2 else f"{random.random():.4f}" for n in range(1000))
            print(",".join(cells), file=file)
    return ["tabular", "--input", "data=t.csv"]


def many_files(folder: Path, words: list[str], tenths: int) -> list[str]:
    (folder / "texts").mkdir()
    for number in range(1000 * tenths):
        (folder / "texts" / f"{number}.txt").write_text(sentence(words, 300))
    return ["gpt", "--input", "data=texts"]


def one_line(folder: Path, words: list[str], tenths: int) -> list[str]:
    with (folder / "line.txt").open("w") as file:
        while file.tell() < 6_000_000 * tenths:
            file.write(sentence(words, 1000) + " ")
    tokenizer = "tokenizer=hf:openai-community/gpt2"
    return ["gpt", "--input", "data=line.txt", "--input", tokenizer]


CASES: dict[str, Writer] = {
    "100,000 sentence pairs": pairs,
    "1,000,000 rows": long_table,
    "1,000 columns by 20,000 rows": wide_table,
    "10,000 files": many_files,
    "60 MB on one line": one_line,
}


def measure(recipec: Recipec, words: list[str]) -> tuple[float, int]:
    """The seconds and the bytes that a build takes."""
    # A child of this process would start with this one's peak.
    recipec.execute("time", "-o", "usage", "-f", "%e %M", recipec.binary, "build", *words)
    seconds, kib = (recipec.folder / "usage").read_text().split()
    return float(seconds), int(kib) << 10


def main() -> None:
    arguments, report = parser(__doc__, data=True).parse_args(), Report()
    words = (arguments.data / "text" / "tinyshakespeare.txt").read_text().split()
    random.seed(0)
    for name, write in CASES.items():
        for tenths, share in [(1, "a tenth of "), (10, "")]:
            with report.case(name, arguments.recipec) as recipec:
                seconds, size = measure(recipec, write(recipec.folder, words, tenths))
                line = f"{share}{name}: {seconds:.1f} s, {size >> 20} MiB"
                report.check(size < MOST_BYTES, line)
    report.finish()


if __name__ == "__main__":
    main()
