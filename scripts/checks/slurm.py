"""A private Slurm cluster of two nodes, which uses nothing of the machine's own Slurm."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from namespaces import LIMIT_SECONDS, Host, require_programs, two_hosts, wait_for
from processes import Ended, Failed, execute

CONFIGURATION = """
ClusterName=private
SlurmctldHost={first.name}({first.address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# The nodes claim more CPUs than there are, so that no job waits for another.
SlurmdParameters=config_overrides
NodeName={first.name} NodeAddr={first.address} CPUs=128
NodeName={second.name} NodeAddr={second.address} CPUs=128
PartitionName=all Nodes=ALL Default=YES
"""


@dataclass(frozen=True)
class Cluster:
    login: Host
    # Jobs inherit it.
    environment: Mapping[str, object]

    def execute(self, *words: object) -> Ended:
        command = self.login.command(*words, environment=self.environment)
        return execute(command, {}, limit=LIMIT_SECONDS)

    def run(self, *words: object) -> str:
        return self.execute(*words).require_success().stdout.strip()

    def submit(self, script: Path) -> "Job":
        number = self.run("sbatch", "--parsable", f"--chdir={script.parent}", script)
        return Job(self, number, script.parent / f"slurm-{number}.out")


@dataclass(frozen=True)
class Job:
    cluster: Cluster
    number: str
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def fields(self) -> dict[str, str]:
        shown = self.cluster.run("scontrol", "show", "job", self.number)
        return dict(re.findall(r"(\w+)=(\S*)", shown))

    def has_ended(self) -> bool:
        return self.fields()["JobState"] not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")

    def wait(self) -> int:
        """Returns the exit status, as a shell would give it."""
        wait_for(f"the end of job {self.number}", self.has_ended)
        status, signal = map(int, self.fields()["ExitCode"].split(":"))
        return 128 + signal if signal else status


def start_daemons(cluster: Cluster, nodes: tuple[Host, Host], folder: Path) -> None:
    key = folder / "munge.key"
    key.touch(mode=0o600)
    key.write_bytes(os.urandom(128))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
    # Without --force, it refuses a socket that other users cannot reach.
    cluster.run("munged", "--force", f"--socket={folder}/munge.socket", *files)

    text = CONFIGURATION.format(first=nodes[0], second=nodes[1], folder=folder)
    (folder / "slurm.conf").write_text(text)
    # No cgroup is used, but the plugin for version 2 would ask systemd for one.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "state").mkdir()
    # A daemon may not have left its process group yet when `execute` kills that.
    cluster.run("setsid", "slurmctld")
    for node in nodes:
        (folder / f"spool-{node.name}").mkdir()
        node.run("setsid", "slurmd", environment=cluster.environment)
    states = ["sinfo", "--noheader", "--Node", "--format=%t"]
    wait_for("two idle nodes", lambda: cluster.run(*states).split() == ["idle", "idle"])


@contextmanager
def private_cluster(environment: Mapping[str, object]) -> Iterator[Cluster]:
    """Its daemons and jobs end with its hosts."""
    require_programs("munged", "slurmctld", "slurmd", "sbatch", "srun")
    with tempfile.TemporaryDirectory() as name, two_hosts() as nodes:
        folder = Path(name)
        cluster = Cluster(nodes[0], {**environment, "SLURM_CONF": folder / "slurm.conf"})
        try:
            start_daemons(cluster, nodes, folder)
        except Failed as failure:
            logs = "".join(log.read_text() for log in sorted(folder.glob("*.log")))
            raise Failed(f"Slurm did not start: {failure}\n{logs}") from failure
        yield cluster
