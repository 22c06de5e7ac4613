"""The rows of scripts/checks/cuda-run, which builds what they need."""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "common"))

from budgets import check_budgets
from failures import check_faults, check_killing
from machine import STAND_IN, Machine
from photos import train_on_photos
from processes import Failed
from session import FAILED, SKIPPED, Session
from training import check_ranks, check_recipes

STAND_IN_GPUS = 4
# The interpreter takes ten times as long over these.
PORTABLE_ON_STAND_INS = [("gpt", "f32"), ("tabular", "bf16")]


def test_kernels(machine: Machine, tests: Path) -> str:
    ended = machine.session.execute([tests, "gpu::"], machine.environment)
    verdict = ended.stdout.strip().rpartition("\n")[2]
    if ended.status != 0 or " 0 passed" in verdict or STAND_IN in ended.stderr:
        raise Failed(f"{verdict}\n{ended.stdout}{ended.stderr}")
    return verdict


def check_photos(machine: Machine, coco: Path, ranks: int) -> None:
    session, name = machine.session, f"LLaVA on photos: {ranks} of the GPUs"
    if not coco.is_dir():
        session.add(name, SKIPPED, f"there is no {coco} (RECIPEC_CHECK_DATA)")
    elif not machine.devices(ranks):
        session.add(name, SKIPPED, "there are not so many GPUs")
    else:
        session.check(name, partial(train_on_photos, machine, coco, ranks))


def check_all(machine: Machine, args: argparse.Namespace) -> None:
    session, photos = machine.session, partial(check_photos, machine, args.data / "coco")
    session.allow(until=float("inf"), each=600)
    session.together(
        [
            partial(photos, 1),
            partial(session.check, "doctor", machine.compare_kernels),
            partial(session.check, "tests/gpu", partial(test_kernels, machine, args.tests)),
        ]
    )
    photos(2)
    cases = check_recipes(machine, None if args.gpus else PORTABLE_ON_STAND_INS)
    check_ranks(machine, cases, is_brief=not args.gpus)
    check_killing(machine)
    if args.gpus:
        session.add("faults", SKIPPED, "only the stand-ins can be made to fail: use --stand-ins")
        session.add("launches and waits", SKIPPED, "only the stand-ins count them")
    else:
        check_budgets(machine)
        check_faults(machine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("recipec", "cpu-build", "tests", "data", "out"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--gpus", type=int, required=True, help="real ones; 0 for the stand-ins")
    args = parser.parse_args()

    workers = 1 if args.gpus else min(len(os.sched_getaffinity(0)), 4)
    session, gpus = Session(args.out, workers), args.gpus or STAND_IN_GPUS
    with tempfile.TemporaryDirectory() as folder:
        check_all(Machine(session, Path(folder), args.recipec, args.cpu_build, gpus=gpus), args)
    print(session.table(), end="")
    print("This ran on real GPUs." if args.gpus else "This ran on stand-ins, not on a GPU.")
    sys.exit(f"The log is {session.log_path}" if session.count(FAILED) else 0)


if __name__ == "__main__":
    main()
