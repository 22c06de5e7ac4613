"""Test recipec on this machine's GPU, in under 10 minutes, and print one table.

Run it from the bundle that scripts/gpu-check packs. It exits with 1 if a row fails.
"""

import argparse
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(BUNDLE / "common"), str(BUNDLE / "benchmark")]

from bundle import install, survey  # noqa: E402
from failures import check_killing  # noqa: E402
from machine import Machine  # noqa: E402
from session import FAILED, Session  # noqa: E402
from speed import check_speed  # noqa: E402
from training import check_ranks, check_recipes  # noqa: E402


def check_all(machine: Machine, *, skip_compile: bool) -> None:
    """Each part has a deadline of its own, so that one that hangs leaves time for the rest."""
    session = machine.session
    session.allow(until=100, each=80)
    if not session.check("recipec", partial(install, machine)):
        return
    session.check("PyTorch", partial(survey, machine))
    session.check("kernels against their portable forms", machine.compare_kernels)
    session.allow(until=370, each=40)
    cases = check_recipes(machine)
    session.allow(until=430, each=30)
    check_ranks(machine, cases)
    check_killing(machine)
    session.allow(until=570, each=75)
    check_speed(machine, skip_compile=skip_compile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--out", type=Path, default=Path("gpu-results"), help="for table.md and log.txt")
    option("--rehearse", action="store_true", help="use the CPU, with a tiny benchmark")
    option("--skip-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    if not (BUNDLE / "recipec.gz").is_file():
        parser.error("this is not a bundle; scripts/gpu-check packs one")
    # Unwinding ends the running command too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

    session = Session(args.out)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        binary = Path(folder, "recipec")
        machine = Machine(session, Path(folder), binary, binary, is_gpu=not args.rehearse)
        check_all(machine, skip_compile=args.skip_compile)
    print(session.table(), end="")
    if args.rehearse:
        print("This was a rehearsal: nothing ran on a GPU.")
    sys.exit(1 if session.count(FAILED) else 0)


if __name__ == "__main__":
    main()
