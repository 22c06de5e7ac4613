"""Check that `tabular`, with its defaults, generates lifelike penguins, and few copies."""

import csv
import io
import random
import re
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import harness
from harness import Report

ROWS = 1000
MISSING = "NA"
INTEGER, DECIMAL = r"\d+", r"\d+(\.\d+)?"
NUMERIC = {
    "bill_length_mm": DECIMAL,
    "bill_depth_mm": DECIMAL,
    "flipper_length_mm": INTEGER,
    "body_mass_g": INTEGER,
    "year": INTEGER,
}
DISTANCE, FLIPPERS, MORE_COPIES = 0.15, 0.05, 0.01

Row = dict[str, str]


def numbers(rows: Sequence[Row], column: str) -> list[float]:
    return sorted(float(row[column]) for row in rows if row[column] != MISSING)


def kolmogorov_smirnov(a: Sequence[float], b: Sequence[float]) -> float:
    """Both are sorted."""
    return max(abs(bisect_right(a, x) / len(a) - bisect_right(b, x) / len(b)) for x in [*a, *b])


def parses(cells: Sequence[str], real: Sequence[Row]) -> bool:
    def fits(column: str, cell: str) -> bool:
        if column in NUMERIC and cell != MISSING:
            return re.fullmatch(NUMERIC[column], cell) is not None
        return any(row[column] == cell for row in real)

    return len(cells) == len(real[0]) and all(map(fits, real[0], cells))


def identity(row: Row) -> tuple[str | float, ...]:
    """18 and 18.0 are the same cell."""
    return tuple(float(v) if k in NUMERIC and v != MISSING else v for k, v in row.items())


def compare(report: Report, written: str, real: Sequence[Row]) -> None:
    header, *lines = csv.reader(io.StringIO(written), strict=True)
    rows = [dict(zip(real[0], cells, strict=True)) for cells in lines if parses(cells, real)]
    report.check(header == list(real[0]), f"the header is {','.join(header)}")
    report.check(len(rows) == len(lines) == ROWS, f"{len(rows)} of {len(lines)} rows parse")
    if not rows:
        return
    for column in NUMERIC:
        distance = kolmogorov_smirnov(numbers(rows, column), numbers(real, column))
        report.check(
            distance <= DISTANCE, f"{column}: KS distance {distance:.3f} (bound {DISTANCE})"
        )
    for species in sorted({row["species"] for row in real}):
        ours, theirs = (
            fmean(numbers([row for row in table if row["species"] == species], "flipper_length_mm"))
            for table in (rows, real)
        )
        report.close(f"{species}: mean flipper length", ours, theirs, FLIPPERS)


def people(count: int) -> list[Row]:
    """Nothing in a row follows from the rest, so all that a model can learn of it is by heart."""
    return [
        {
            "email": f"p{random.getrandbits(32)}@example.org",
            "diagnosis": random.choice(["flu", "asthma", "diabetes", "gout"]),
            "age": str(random.randint(18, 90)),
            "district": str(random.randint(100, 500)),
        }
        for _ in range(count)
    ]


def copies(report: Report, binary: Path, name: str, rows: Sequence[Row], trained: int) -> None:
    """Trains on the first rows, which generated ones may equal about as rarely as the others do."""
    with report.case(name, binary) as recipec:
        data = recipec.folder / "t.csv"
        lines = [list(rows[0]), *(list(row.values()) for row in rows[:trained])]
        data.write_text("".join(",".join(line) + "\n" for line in lines))
        recipec.train("run", "tabular", "--input", f"data={data}")
        written = recipec.execute(binary, "generate", "run", "--rows", ROWS)
        generated = list(csv.DictReader(io.StringIO(written)))

        def learned(row: Row) -> tuple[str | float, ...]:
            return identity({column: row[column] for column in generated[0]})

        known = set(map(learned, rows[:trained]))
        ours, usual = (fmean(learned(r) in known for r in it) for it in (generated, rows[trained:]))
        report.check(
            ours <= usual + MORE_COPIES,
            f"{name}: {ours:.1%} of generated rows are copies, and {usual:.1%} of held-out ones",
        )


def main() -> None:
    args = harness.parser(__doc__, data=True).parse_args()
    path = args.data / "tables" / "penguins.csv"
    real = list(csv.DictReader(io.StringIO(path.read_text())))

    report = Report()
    with report.case("penguins", args.recipec) as recipec:
        recipec.train("run", "tabular", "--input", f"data={path}")
        compare(report, recipec.execute(recipec.binary, "generate", "run", "--rows", ROWS), real)
    random.seed(0)
    copies(report, args.recipec, "275 penguins", random.sample(real, len(real)), 275)
    copies(report, args.recipec, "200 people", people(1200), 200)
    report.finish()


if __name__ == "__main__":
    main()
