"""Hosts made of Linux namespaces, which share the file system and can reach only each other.

Needs root. Each host has its own name, address, /etc/hosts and processes. All that runs on it ends
with it, even if this process is killed. `scripts/common` must be on the import path.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from processes import Failed, execute

# From a range that is reserved for documentation.
ADDRESSES = {"node-a": "192.0.2.1", "node-b": "192.0.2.2"}
INTERFACE = "eth0"
LIMIT_SECONDS = 300
POLL_SECONDS = 0.05
# The PATH of `su` and cron lacks the folders that hold daemons.
PATH = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
NAMESPACES = ["--net", "--uts", "--mount"]
UNSHARE = ["unshare", *NAMESPACES, "--pid", "--fork", "--mount-proc"]
# A host's first process. It reaps orphans until its input closes, and its end kills all others.
INIT = """
set -e
echo "$1" > /proc/sys/kernel/hostname
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
ip link set lo up
echo ready
read -r
"""


class Unavailable(Exception):
    """This machine cannot run that part."""


def wait_for(what: str, has_happened: Callable[[], object]) -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    while not has_happened():
        if time.monotonic() > deadline:
            raise Failed(f"waited {LIMIT_SECONDS} s for {what}")
        time.sleep(POLL_SECONDS)


def require_programs(*names: str) -> None:
    if absent := [name for name in names if not shutil.which(name, path=PATH)]:
        raise Unavailable(f"not on PATH: {', '.join(absent)}")


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    # Of the process that holds its namespaces.
    pid: int
    etc: Path

    def command(self, *words: object, environment: Mapping[str, object] = {}) -> list[str]:
        """The command that runs `words` on this host. Of our variables, it gets only PATH."""
        processes = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        enter = ["nsenter", f"--target={self.pid}", *NAMESPACES, processes]
        variables = [f"{key}={value}" for key, value in {"PATH": PATH, **environment}.items()]
        return [*enter, "env", "-i", *variables, *map(str, words)]

    def run(self, *words: object, environment: Mapping[str, object] = {}) -> str:
        command = self.command(*words, environment=environment)
        return execute(command, {}, limit=LIMIT_SECONDS).require_success().stdout

    def set_known_hosts(self, addresses: Mapping[str, str]) -> None:
        """As on Debian, the host's own name stands for 127.0.1.1."""
        known = {"localhost": "127.0.0.1", **addresses, self.name: "127.0.1.1"}
        lines = [f"{address} {name}\n" for name, address in known.items()]
        (self.etc / "hosts").write_text("".join(lines))

    def unplug(self) -> None:
        self.run("ip", "link", "set", INTERFACE, "down")


def require_namespaces() -> None:
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Unavailable("namespaces need root on Linux")
    require_programs("unshare", "nsenter", "mount", "ip")
    probe = [*UNSHARE, "ip", "link", "add", "name", INTERFACE, "type", "veth"]
    ended = execute(probe, {"PATH": PATH}, limit=LIMIT_SECONDS)
    if ended.status != 0:
        raise Unavailable(f"no namespaces with veth: {ended.stderr.strip()}")


@contextmanager
def booted(name: str) -> Iterator[Host]:
    with tempfile.TemporaryDirectory() as folder:
        etc = Path(folder)
        (etc / "hosts").touch()
        (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        with subprocess.Popen(
            [*UNSHARE, "bash", "-c", INIT, "init", name, folder],
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        ) as holder:
            if not holder.stdout or holder.stdout.readline() != b"ready\n":
                raise Failed(f"{name} did not start")
            yield Host(name, ADDRESSES[name], holder.pid, etc)


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """They are joined by a cable, and know each other's names."""
    require_namespaces()
    first_name, second_name = ADDRESSES
    with booted(first_name) as first, booted(second_name) as second:
        # Not `first.run`: the other host's process id means nothing there.
        cable = f"name {INTERFACE} type veth peer name {INTERFACE} netns {second.pid}".split()
        plug = ["nsenter", f"--target={first.pid}", "--net", "ip", "link", "add", *cable]
        execute(plug, {"PATH": PATH}, limit=LIMIT_SECONDS).require_success()
        for host in (first, second):
            host.set_known_hosts(ADDRESSES)
            host.run("ip", "address", "add", f"{host.address}/24", "dev", INTERFACE)
            host.run("ip", "link", "set", INTERFACE, "up")
        yield first, second
