"""Finds the NVIDIA libraries that the loader does not."""

import os
import re
import sys
from pathlib import Path

from processes import Failed
from session import Session

SYSTEM_FOLDERS = ["/usr/local/cuda/lib64", "/usr/local/nvidia/lib64"]


def candidates() -> list[Path]:
    wheels = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    return [*wheels, *map(Path, SYSTEM_FOLDERS)]


def loader_environment(session: Session, binary: Path) -> dict[str, str]:
    """What `binary` needs in its environment to start."""
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    # A library that is found may need others.
    while True:
        environment = {"LD_LIBRARY_PATH": ":".join(folders)}
        listing = session.execute(["ldd", binary], {**environment, "LC_ALL": "C"})
        missing = re.findall(r"(\S+) => not found", listing.require_success().stdout)
        if not missing:
            return environment
        for folder in candidates():
            if str(folder) not in folders and any((folder / name).exists() for name in missing):
                folders.append(str(folder))
                break
        else:
            raise Failed(f"cannot find {', '.join(missing)}; add the folder to LD_LIBRARY_PATH")
