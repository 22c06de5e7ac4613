"""Check that two ranks started by mpirun or torchrun train as `--devices cpu:2` does.

A launcher that is not installed is skipped. clusters.py checks srun.
"""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import harness
import runs
from processes import Failed, execute

STEPS = 4
ONE_RANK_TOLERANCE = 1e-5
LIMIT_SECONDS = 120
SETTINGS = {
    "dropout": 0.1,
    "train.steps": STEPS,
    "eval.max_samples": 16,
    "parallel.shard": "full",
    # Ranks that a launcher has put in process groups of their own end by themselves.
    "parallel.stall_seconds": LIMIT_SECONDS // 2,
}
ENVIRONMENT = {
    # Launchers give their ranks different numbers of cores.
    "RAYON_NUM_THREADS": "1",
    # Open MPI's own settings: containers run as root, and may have a single core.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # torchrun's TCP store would listen on every interface.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


class Absent(Exception):
    """This machine does not have the launcher."""


def program(name: str) -> str:
    # torchrun is beside Python, whose environment need not be active.
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise Absent(f"{name} is not on PATH")


def mpirun(_folder: Path) -> list[str]:
    return [program("mpirun"), "-n", "2", "--host", "localhost:2", "--bind-to", "none"]


def torchrun(folder: Path) -> list[str]:
    store = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/store",
    ]
    own = ["--no-python", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    return [program("torchrun"), *own, *store]


LAUNCHERS: dict[str, Callable[[Path], list[str]]] = {
    "mpirun": mpirun,
    "torchrun": torchrun,
}


def train(
    recipec: harness.Recipec, name: str, launcher: Sequence[str], devices: str, ranks: int
) -> list[runs.Record]:
    folder, out = recipec.folder, recipec.folder / name
    command = [recipec.binary, "run", folder / "plan.json", "--json", "--devices", devices]
    environment = {**ENVIRONMENT, "RECIPEC_CACHE": str(folder / "cache")}
    ended = execute([*launcher, *command, "--out", out], environment, limit=LIMIT_SECONDS)
    runs.require_sound(ended, gpu=False, ranks=ranks)
    return runs.metrics(out, STEPS)


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument(
        "--require", action="append", default=[], choices=LAUNCHERS, help="fail if it is absent"
    )
    args = parser.parse_args()
    report = harness.Report()
    with report.case("launchers", args.recipec) as recipec:
        recipec("build", "gpt", *runs.flags(SETTINGS))
        alone = train(recipec, "alone", [], "cpu", 1)
        supervised = train(recipec, "supervised", [], "cpu:2", 2)
        for name, launcher in LAUNCHERS.items():
            try:
                launched = train(recipec, name, launcher(recipec.folder), "cpu", 2)
                runs.require_close(launched, supervised, 0)
                summary = runs.require_close(launched, alone, ONE_RANK_TOLERANCE)
                report.check(True, f"{name}: exactly as cpu:2; against one rank, {summary}")
            except Absent as reason:
                if name in args.require:
                    report.check(False, f"{name}: {reason}")
                else:
                    print(f"SKIPPED {name}: {reason}", flush=True)
            except Failed as failure:
                report.check(False, f"{name}: {failure}")
    report.finish()


if __name__ == "__main__":
    main()
