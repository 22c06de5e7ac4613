"""Fails if the modules of any folder of Rust source import each other in a circle.

A folder's own `mod.rs` or `lib.rs` is not among its modules: what it defines, they may all use.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ROOT_FILES = ("mod.rs", "lib.rs", "main.rs")
PATH = re.compile(r"\b(?:crate|super)(?:::\w+)*(?:::\{[^;]*\}(?=;))?")
IMPORT = re.compile(r"^(?:pub(?:\(\w+\))? )?use (?:self::|crate::)?([^;]+);", re.MULTILINE)


def code_of(file: Path) -> str:
    return re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]")[0])


def expanded(tree: str) -> Iterator[list[str]]:
    """Each path in a tree such as `a::{b, c::{d, e}}`."""
    prefixes: list[list[str]] = [[]]
    words: list[str] = []
    for token in [*re.findall(r"\w+|[{},*]", re.sub(r" as \w+", "", tree)), ","]:
        if token == "{":
            prefixes.append(prefixes[-1] + words)
        elif token not in ",}":
            words.append(token)
            continue
        elif words:
            yield prefixes[-1] + words
        if token == "}":
            prefixes.pop()
        words = []


def child(folder: Path, name: str) -> Path | None:
    return next((it for it in (folder / name, folder / f"{name}.rs") if it.exists()), None)


def home(folder: Path, path: list[str]) -> Path:
    """The module that defines what `path` names, seen from `folder`."""
    if not path or not folder.is_dir():
        return folder
    if module := child(folder, path[0]):
        return home(module, path[1:])
    for file in (folder / name for name in ROOT_FILES):
        for tree in IMPORT.findall(code_of(file)) if file.exists() else []:
            for source in expanded(tree):
                if source[-1] == path[0] and child(folder, source[0]):
                    return home(folder, source + path[1:])
    defines = re.compile(rf"\bpub (?:struct|enum|trait|fn|const|type) {path[0]}\b")
    files = [file for file in folder.glob("*.rs") if file.name not in ROOT_FILES]
    return next((file for file in files if defines.search(code_of(file))), folder)


def imports(source: Path, file: Path) -> Iterator[Path]:
    parent = file.parent.parent if file.name in ROOT_FILES else file.parent
    for tree in PATH.findall(code_of(file)):
        for first, *rest in expanded(tree):
            folder = source if first == "crate" else parent
            while rest[:1] == ["super"]:
                folder, rest = folder.parent, rest[1:]
            yield home(folder, rest)


def circles(source: Path) -> Iterator[str]:
    graphs: dict[Path, dict[str, set[str]]] = {}
    for file in source.rglob("*.rs"):
        for target in imports(source, file):
            for depth, (own, other) in enumerate(zip(file.parts, target.parts, strict=False)):
                if own != other:
                    if own not in ROOT_FILES:
                        graph = graphs.setdefault(Path(*file.parts[:depth]), {})
                        graph.setdefault(own, set()).add(other)
                    break
    for folder, graph in sorted(graphs.items()):
        while True:
            try:
                TopologicalSorter(graph).prepare()
                break
            except CycleError as error:
                circle = error.args[1][::-1]
                yield f"{folder.relative_to(ROOT)}: {' → '.join(circle)}"
                graph[circle[0]].remove(circle[1])


def main() -> int:
    sources = sorted(ROOT.glob("*/*/src"))
    found = [circle for source in sources for circle in circles(source)]
    print(*found, f"{len(found)} circles in {len(sources)} crates", sep="\n")
    return 1 if found or not sources else 0


if __name__ == "__main__":
    sys.exit(main())
