"""Check ranks on two hosts, and under Slurm with the job scripts of docs/gpus.md.

The hosts are namespaces of this machine, and the cluster is a private one on them. It needs root,
a CPU build, and Debian's iproute2, munge and slurm-wlm. A part that cannot run is skipped.
"""

import argparse
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import runs
from namespaces import (
    LIMIT_SECONDS,
    Host,
    Unavailable,
    require_namespaces,
    two_hosts,
    wait_for,
)
from processes import Ended, Failed, execute
from slurm import Cluster, Job, private_cluster
from small_run import STEPS, Process, Run, Workspace

PAGE = Path(__file__).resolve().parents[2] / "docs" / "gpus.md"
INTERRUPTED = 75
STALL_SECONDS = 10
# What the page allows beyond parallel.stall_seconds.
GRACE_SECONDS = 5
INTERRUPTIONS = 5
ENDLESS = {"train.steps": 100_000_000}


class Report:
    def __init__(self) -> None:
        self.failures = 0

    def fail(self, name: str, reason: object) -> None:
        print(f"FAIL {name}: {reason}", flush=True)
        self.failures += 1

    def check(self, name: str, case: Callable[[], str]) -> None:
        try:
            print(f"ok   {name}: {case()}", flush=True)
        except (Failed, OSError) as failure:
            self.fail(name, failure)


def start_on_hosts(
    hosts: tuple[Host, Host],
    run: Run,
    settings: Mapping[str, object],
    variables: Mapping[str, str],
) -> tuple[list[Future[Ended]], str]:
    """Starts a rank on each, as torchrun does. Also returns the address that rank 0 listens on."""
    pool = ThreadPoolExecutor()

    def start(rank: int) -> Future[Ended]:
        place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        environment = {**run.workspace.environment, **variables, **place}
        words = [*run.command(), *runs.flags(settings)]
        command = hosts[rank].command(*words, environment=environment)
        return pool.submit(execute, command, {}, limit=LIMIT_SECONDS)

    def listeners() -> list[str]:
        return re.findall(r"(\S+):\d+ ", hosts[0].run("ss", "--tcp", "--listening", "--numeric"))

    first = start(0)
    wait_for("rank 0 to listen", lambda: first.done() or listeners())
    address = " ".join(listeners())
    ranks = [first, start(1)]
    pool.shutdown(wait=False)
    return ranks, address


def require_error(ended: Ended, code: str, *phrases: str) -> str:
    """Returns the message, if the rank failed with one error that has all the phrases."""
    errors = [said for said in runs.records(ended.stderr) if said.get("severity") == "error"]
    if ended.status != 1 or [error["code"] for error in errors] != [code]:
        raise Failed(f"expected status 1 and one {code}, found {ended.status}\n{ended.stderr}")
    text = f"{errors[0]['message']}; {errors[0]['hint']}"
    if absent := [phrase for phrase in phrases if phrase not in text]:
        raise Failed(f"the error lacks {absent}: {text}")
    return str(errors[0]["message"])


def meet(reference: Run, *, by_name: bool) -> str:
    run = reference.workspace.run("by-name" if by_name else "by-address")
    with two_hosts() as hosts:
        variables, expected = {}, "0.0.0.0"
        if not by_name:
            hosts[1].set_known_hosts({})
            variables, expected = {"RECIPEC_ADDRESS": hosts[0].address}, hosts[0].address
        ranks, address = start_on_hosts(hosts, run, {}, variables)
        runs.require_sound(ranks[0].result(), gpu=False, ranks=2)
        ranks[1].result().require_success()
    if address != expected:
        raise Failed(f"rank 0 listened on {address}, not {expected}")
    run.require_same(reference)
    return f"exactly as cpu:2, with rank 0 listening on {address}"


def fail_to_meet(workspace: Workspace) -> str:
    with two_hosts() as hosts:
        hosts[1].set_known_hosts({})
        settings = {"parallel.stall_seconds": STALL_SECONDS // 2}
        ranks, _ = start_on_hosts(hosts, workspace.run("unknown-name"), settings, {})
        first, second = (rank.result() for rank in ranks)
    require_error(first, "rank-failed", "did not join: 1", "RECIPEC_ADDRESS")
    return require_error(second, "rank-failed", hosts[0].name, "RECIPEC_ADDRESS")


def cut_link(workspace: Workspace) -> str:
    run = workspace.run("cut")
    with two_hosts() as hosts:
        settings = {**ENDLESS, "parallel.stall_seconds": STALL_SECONDS}
        ranks, _ = start_on_hosts(hosts, run, settings, {})
        wait_for("the first step", lambda: run.steps_taken() or ranks[0].done())
        hosts[1].unplug()
        cut = time.monotonic()
        first, second = (rank.result() for rank in ranks)
        seconds = time.monotonic() - cut
    require_error(first, "stalled", "rank 1 has not answered")
    require_error(second, "stalled", "rank 0 has not answered")
    summary = f"both ranks ended after {seconds:.1f} s, with stall_seconds={STALL_SECONDS}"
    if seconds > STALL_SECONDS + GRACE_SECONDS:
        raise Failed(summary)
    return f"{summary}, and each named the other"


def check_hosts(report: Report, reference: Run) -> None:
    report.check("hosts, by name", partial(meet, reference, by_name=True))
    report.check("hosts, by RECIPEC_ADDRESS", partial(meet, reference, by_name=False))
    report.check("hosts, by neither", partial(fail_to_meet, reference.workspace))
    report.check("hosts, link cut", partial(cut_link, reference.workspace))


def documented(pattern: str) -> str:
    if found := re.search(pattern, PAGE.read_text(), re.DOTALL):
        return found[1]
    raise Failed(f"{PAGE.name} has nothing like {pattern}")


def replaced(script: str, changes: Mapping[str, str]) -> str:
    for pattern, new in changes.items():
        script, count = re.subn(pattern, new, script)
        if not count:
            raise Failed(f"the script in {PAGE.name} has nothing like {pattern}")
    return script


def job_script(run: Run, changes: Mapping[str, str] = {}) -> Path:
    """The page's script, for two CPU ranks on each of its two nodes."""
    script = documented(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```")
    ours = {
        r" --gpus-per-node=\d+": "",
        r"--ntasks-per-node=\d+": "--ntasks-per-node=2",
        r"--out /shared/\S+": f"--out /shared/{run.out.name}",
        **changes,
        r"/shared/": f"{run.workspace.folder}/",
        r"\brecipec run\b": f"{run.workspace.binary} run",
    }
    path = run.out.with_suffix(".sh")
    path.write_text(replaced(script, ours))
    return path


def job_script_without_srun(run: Run) -> Path:
    """As the page's prose has it, for two CPU ranks on one node."""
    changes = {
        r"--nodes=\d+ --ntasks-per-node=\d+": "--nodes=1 --ntasks-per-node=1",
        r"--signal=\S+": documented(r"`(--signal=B:\S+)`"),
        r"srun .*recipec run": documented(r"`(exec recipec run) …`") + " --devices cpu:2",
    }
    return job_script(run, changes)


def start_training(cluster: Cluster, run: Run, script: Path) -> tuple[Job, dict[int, Process]]:
    before = run.steps_taken()
    job = cluster.submit(script)
    wait_for("a step", lambda: run.steps_taken() > before or job.has_ended())
    if ranks := run.ranks():
        return job, ranks
    raise Failed(f"the job ended too soon\n{job.output()}")


def require_ending(job: Job, status: int, pattern: str) -> re.Match[str]:
    if (found := job.wait()) != status:
        raise Failed(f"the job ended with {found}, not {status}\n{job.output()}")
    if said := re.search(pattern, job.output()):
        return said
    raise Failed(f"the job did not say `{pattern}`\n{job.output()}")


def require_saved(job: Job, run: Run) -> int:
    step = int(require_ending(job, INTERRUPTED, r"interrupted at step (\d+)")[1])
    if step != run.steps_taken():
        raise Failed(f"it saved step {step}, having taken {run.steps_taken()}")
    run.tensors(step)
    return step


def launch(cluster: Cluster, reference: Run, name: str, options: str) -> str:
    run = reference.workspace.run(name)
    ended = cluster.execute("srun", *options.split(), *run.command())
    runs.require_sound(ended, gpu=False, ranks=2)
    run.require_same(reference)
    return "exactly as cpu:2"


def run_out_of_time(cluster: Cluster, reference: Run, write_script: Callable[[Run], Path]) -> str:
    run = reference.workspace.run(f"timed-{reference.out.name}")
    script = write_script(run)
    job, ranks = start_training(cluster, run, script)

    # Slurm looks at time limits every 30 s. Stopped ranks cannot finish before it does.
    for rank in ranks.values():
        rank.send(signal.SIGSTOP)
    wait_for("the ranks to stop", lambda: all(rank.awaits_signal() for rank in ranks.values()))
    warning = documented(r"--signal=USR1@(\d+)")
    cluster.run("scontrol", "update", f"JobId={job.number}", f"TimeLimit=0:{warning}")
    # Slurm wakes the tasks that it signals, but not the children of a script.
    wait_for("Slurm's signal", lambda: not any(rank.awaits_signal() for rank in ranks.values()))
    for rank in ranks.values():
        with suppress(ProcessLookupError):
            rank.send(signal.SIGCONT)
    step = require_saved(job, run)

    again = cluster.submit(script)
    require_ending(again, 0, f"finished at step {STEPS}")
    require_ending(again, 0, rf"resuming after step {step}\b")
    run.require_same(reference)
    return f"saved step {step}, ended with {INTERRUPTED}, and resumed exactly as cpu:{len(ranks)}"


def endless_script(run: Run) -> Path:
    return job_script(run, {"--out": " ".join([*runs.flags(ENDLESS), "--out"])})


def interrupt_often(cluster: Cluster, workspace: Workspace) -> str:
    """The first rank to exit with 75 makes `srun --kill-on-bad-exit` turn on the others."""
    run = workspace.run("interrupted")
    for _ in range(INTERRUPTIONS):
        job, _ = start_training(cluster, run, endless_script(run))
        cluster.run("scancel", "--signal=USR1", job.number)
        require_saved(job, run)
    return f"saved, said so and ended with {INTERRUPTED}, {INTERRUPTIONS} times"


def kill_task(cluster: Cluster, workspace: Workspace, rank: int) -> str:
    run = workspace.run(f"killed-{rank}")
    job, ranks = start_training(cluster, run, endless_script(run))
    ranks[rank].send(signal.SIGKILL)
    said = require_ending(job, 128 + signal.SIGKILL, f"rank {rank} died.*")
    if left := run.ranks():
        raise Failed(f"ranks {sorted(left)} outlived the job")
    return said[0]


def check_slurm(report: Report, reference: Run) -> None:
    workspace = reference.workspace
    with ThreadPoolExecutor() as pool, private_cluster(workspace.environment) as cluster:
        print(cluster.run("srun", "--version"), flush=True)
        # These mostly wait for Slurm's clock.
        without_srun = pool.submit(run_out_of_time, cluster, reference, job_script_without_srun)
        with_srun = pool.submit(run_out_of_time, cluster, workspace.reference(4), job_script)

        for name, options in {
            "one-node": "--nodes=1 --ntasks=2",
            "pmi2": "--nodes=2 --ntasks=2 --mpi=pmi2",
        }.items():
            report.check(f"srun {options}", partial(launch, cluster, reference, name, options))
        report.check("scancel --signal=USR1", partial(interrupt_often, cluster, workspace))
        for rank in (0, 3):
            report.check(f"task {rank} killed", partial(kill_task, cluster, workspace, rank))
        report.check("time limit, with srun", with_srun.result)
        report.check("time limit, without srun", without_srun.result)


PARTS = {"hosts": check_hosts, "slurm": check_slurm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipec", required=True, help="the recipec binary")
    parser.add_argument(
        "--require", action="append", default=[], choices=PARTS, help="fail if it cannot run"
    )
    args = parser.parse_args()
    if not (binary := shutil.which(args.recipec)):
        parser.error(f"{args.recipec} is not a program")

    report = Report()
    for name, check in PARTS.items():
        try:
            require_namespaces()
            with tempfile.TemporaryDirectory() as folder:
                workspace = Workspace(Path(binary).resolve(), Path(folder))
                workspace.build()
                check(report, workspace.reference(2))
        except Unavailable as reason:
            if name in args.require:
                report.fail(name, reason)
            else:
                print(f"SKIPPED {name}: {reason}", flush=True)
        except Failed as failure:
            report.fail(name, failure)
    sys.exit(f"{report.failures} failed" if report.failures else 0)


if __name__ == "__main__":
    main()
