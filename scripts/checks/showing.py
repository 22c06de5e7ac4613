"""Check that TensorBoard reads a run's events, and that report.html works in Firefox.

`firefox` and `geckodriver` must be on PATH, or the pages are skipped. conda-forge has both, in the
packages firefox, geckodriver, gtk3 and alsa-lib.
"""

import io
import json
import os
import signal
import sys
from ctypes import c_float
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

from PIL import Image
from tensorboard.backend.event_processing import event_accumulator  # type: ignore[import-not-found]

import harness
import runs
from browser import Absent, Browser, firefox
from processes import execute

TAGS = {
    "loss/train": "loss",
    "loss/validation": "val_loss",
    "optimizer/lr": "lr",
    "optimizer/grad_norm": "grad_norm",
    "speed/tokens_per_s": "tokens_per_s",
    "speed/flops_per_s": "flops_per_s",
}
STOP, CHECKPOINT, KILL, STEPS = 20, 100, 110, 120
SMALL = {"width": 32, "seq_len": 32, "eval.every": 4, "eval.max_samples": 8}
CHARTS = 5
PHONE = (360, 740)
README_PICTURE = (1280, 980)
# It leaves an attribute, the title or a script, and has no slash, so that it can name a file.
MARKUP = "\"'><img id=injected src=x onerror=ran=1>&amp;<script>ran=1<!--"
CLOSING = "</title></script></p><script id=injected>ran=1</script>"


def killed_after_checkpoint(recipec: harness.Recipec, run: Path) -> int:
    """Returns the last step that was logged."""
    recipec("build", "gpt", *runs.flags({**SMALL, "train.steps": STEPS}))
    recipec("run", "plan.json", "--out", run, "--stop-after", STOP)

    def logged() -> int:
        return (run / "metrics.jsonl").read_text().count("\n")

    def kill(pid: int) -> None:
        if logged() >= KILL:
            os.kill(pid, signal.SIGKILL)

    # However late the kill comes, this run has not ended.
    saving = {
        "train.steps": 100_000,
        "checkpoint.every": CHECKPOINT,
        "checkpoint.keep_best": "false",
    }
    command = [recipec.binary, "run", run, *runs.flags(saving)]
    execute(command, {"RECIPEC_CACHE": str(recipec.folder / "cache")}, limit=60, watch=kill)
    return logged()


def check_events(report: harness.Report, run: Path, last: int) -> None:
    metrics = harness.json_lines((run / "metrics.jsonl").read_text())
    steps = [record["step"] for record in metrics]
    report.check(steps == list(range(1, last + 1)), f"metrics.jsonl has {last} steps, each once")
    # Purging would hide a step that was written twice.
    events = event_accumulator.EventAccumulator(
        str(run / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False
    )
    found = events.Reload().Tags()["scalars"]
    for tag, key in TAGS.items():
        ours = [(line["step"], c_float(line[key]).value) for line in metrics if key in line]
        read = [(event.step, event.value) for event in events.Scalars(tag)] if tag in found else []
        report.check(bool(ours) and read == ours, f"TensorBoard reads {len(read)} of {tag}")


def run_with_markup(recipec: harness.Recipec) -> Path:
    """Markup is in its name, its data, its data's name and its recipe's name."""
    record = {"instruction": f"asked {CLOSING}", "output": f"answered {CLOSING}"}
    data = recipec.write_records(f"data {MARKUP}.jsonl", [record] * 20)
    settings = {"size": "tiny", "train.steps": 2, "eval.answers": 1}
    recipec("build", "finetune", *harness.choices({"data": data}, settings))
    plan = json.loads((recipec.folder / "plan.json").read_text())
    plan["recipe"]["name"] = f"recipe {CLOSING}"
    (recipec.folder / "plan.json").write_text(json.dumps(plan))
    recipec("run", "plan.json", "--out", f"run {MARKUP}")
    return recipec.folder / f"run {MARKUP}"


def edit_samples(run: Path) -> None:
    """Puts markup in every kind of string, and in place of a picture."""
    pictures = [MARKUP + CLOSING]
    passages = [{"text": f"{kind} {CLOSING}", "supervised": kind} for kind in (True, False)]
    answer = {key: f"{key} {CLOSING}" for key in ("place", "expected", "given")}
    training = {"pictures": pictures, "source": f"source {CLOSING}", "passages": passages}
    samples = {"training": [training], "answers": [{"pictures": pictures, **answer}]}
    (run / "samples.json").write_text(json.dumps(samples))


class Pages:
    def __init__(self, report: harness.Report, browser: Browser) -> None:
        self.report, self.browser = report, browser

    def check_watcher(self, folder: Path) -> None:
        """A watcher that notices nothing would pass every page."""
        page = folder / "faulty.html"
        policy = '<meta http-equiv="Content-Security-Policy" content="style-src data:">'
        page.write_text(
            f"{policy}<style>p {{}}</style><img src=absent.png><script>absent()</script>"
        )
        self.browser.open(page)
        said = " ".join(self.browser.faults())
        noticed = all(fault in said for fault in ("violation", "link to", "absent is not defined"))
        self.report.check(noticed, "the faults of a faulty page are noticed")

    def check(self, name: str, page: Path, *, curves: int = 1, pictures: bool = False) -> None:
        """`curves` is how many each chart has."""
        browser, check = self.browser, self.report.check
        browser.open(page)
        boxes = browser.value("all('polyline').map((line) => line.getBoundingClientRect())")
        strokes = browser.value("all('polyline').map((line) => getComputedStyle(line).stroke)")
        drawn = [box for box in boxes if box["width"] > 20 and box["height"] > 0]
        check(
            len(drawn) == CHARTS * curves and len(set(strokes) - {"none"}) == curves,
            f"{name}: {len(drawn)} curves are drawn, in a colour for each run",
        )
        readings = []
        for chart in browser.value("all('figure svg')"):
            browser.point_at(chart)
            readings.append(browser.value("all('output > *').map((line) => line.innerText)"))
        check(
            [sum(" at step " in line for line in lines) for lines in readings] == [curves] * CHARTS,
            f"{name}: pointing at each chart shows a reading, such as {readings[:1]}",
        )
        widths = browser.value("all('img').map((picture) => picture.naturalWidth)")
        check(bool(widths) == pictures and all(widths), f"{name}: {len(widths)} pictures decode")
        faults = browser.faults()
        check(not faults, f"{name}: no request, violation or error {' '.join(faults)}".strip())
        self.check_refresh(name, page, live=False)
        self.check_phone(name)

    def check_phone(self, name: str) -> None:
        self.browser.resize(PHONE)
        width = self.browser.value("document.documentElement.scrollWidth")
        self.report.check(width <= PHONE[0], f"{name}: {width} pixels wide on a phone's {PHONE[0]}")

    def check_refresh(self, name: str, page: Path, *, live: bool) -> None:
        self.browser.open(page)
        tags = self.browser.value("all('meta[http-equiv=refresh]').length")
        self.report.check(tags == live, f"{name}: it {'reloads' if live else 'does not reload'}")

    def check_text(self, name: str, page: Path, texts: list[str]) -> None:
        self.browser.open(page)
        shown = self.browser.value("document.body.innerText")
        missing = [text for text in texts if text not in shown]
        self.report.check(not missing, f"{name}: markup shows as text {missing or ''}".strip())
        found = self.browser.value("[all('script, #injected, [onerror]').length, 'ran' in window]")
        # What stands in for a picture cannot decode.
        faults = set(self.browser.faults()) - {"error: img did not load"}
        self.report.check(found == [1, False] and not faults, f"{name}: and runs nothing")
        self.check_phone(name)


def check_pages(pages: Pages, recipec: harness.Recipec, text: Path, live: Path) -> None:
    pages.check_watcher(recipec.folder)
    pages.check_refresh("in progress", live, live=True)
    pages.check("text", text / "report.html")

    short = {"train.steps": 8, "train.global_batch": 4, "eval.every": 4, "eval.max_samples": 8}
    recipec("run", "llava", "--out", "shapes", *runs.flags({**short, "eval.answers": 4}))
    pages.check("llava", recipec.folder / "shapes" / "report.html", pictures=True)

    recipec("run", "gpt", "--out", "other", *runs.flags({**SMALL, "train.steps": STEPS // 2}))
    recipec("report", text, "other")
    pages.check("overlay", recipec.folder / "report.html", curves=2)

    run = run_with_markup(recipec)
    texts = [f"{word} {MARKUP}" for word in ("run", "data")]
    texts += [f"{word} {CLOSING}" for word in ("recipe", "asked", "answered")]
    pages.check_text("data and names", run / "report.html", texts)
    edit_samples(run)
    recipec("report", text, run)
    words = ("True", "False", "place", "expected", "given", "source")
    texts = [*texts[:3], *(f"{word} {CLOSING}" for word in words)]
    pages.check_text("edited samples", recipec.folder / "report.html", texts)


def save_screenshot(browser: Browser, recipec: harness.Recipec, file: Path) -> None:
    recipec("run", "llava.wasm")
    browser.open(recipec.folder / "runs" / "llava" / "report.html", README_PICTURE)
    picture = Image.open(io.BytesIO(browser.screenshot())).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "PNG", optimize=True)


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--require-browser", action="store_true", help="fail if it is absent")
    parser.add_argument(
        "--screenshot",
        type=Path,
        metavar="FILE",
        help="also picture the report of `run llava.wasm`",
    )
    args = parser.parse_args()
    report = harness.Report()
    with report.case("showing", args.recipec) as recipec:
        run, live = recipec.folder / "text", recipec.folder / "live.html"
        killed = killed_after_checkpoint(recipec, run)
        report.check(killed >= KILL, f"stopped at step {STOP}, and killed at step {killed}")
        live.write_bytes((run / "report.html").read_bytes())
        recipec("run", run, "--set", f"train.steps={killed + STOP}")
        check_events(report, run, killed + STOP)
        try:
            with firefox() as browser:
                check_pages(Pages(report, browser), recipec, run, live)
                if args.screenshot:
                    save_screenshot(browser, recipec, args.screenshot)
        except Absent as reason:
            if args.require_browser or args.screenshot:
                report.check(False, f"report.html: {reason}")
            else:
                print(f"SKIPPED report.html in a browser: {reason}", flush=True)
    report.finish()


if __name__ == "__main__":
    main()
