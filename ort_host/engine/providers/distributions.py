"""What is installed, read straight from the metadata folders.

importlib_metadata takes longer to import and to ask than all the rest of a warm start. So it is left for a path that
has more than folders on it, as in a zipped or frozen application.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from importlib import import_module
from typing import Any, NamedTuple

from ort_host._process.forks import delay_forks
from ort_host._process.interruptions import ignoring
from ort_host._process.records import Record


class EntryPoint(Record):
    name: str
    value: str
    distribution: str

    @property
    def module(self) -> str:
        return self.value.partition("[")[0].partition(":")[0].strip()

    def load(self) -> Any:
        attributes = self.value.partition("[")[0].partition(":")[2].strip().split(".")
        return reduce(getattr, filter(None, attributes), import_module(self.module))


class _Distribution(NamedTuple):
    read: Callable[[str], str | None]
    version: str | None
    """If the name of its folder has it."""

    def field(self, name: str) -> list[str]:
        head = (self.read("METADATA") or self.read("PKG-INFO") or "").partition("\n\n")[0]
        return [line.partition(":")[2].strip() for line in head.splitlines() if line.startswith(f"{name}:")]


def entry_points(group: str) -> list[EntryPoint]:
    return [
        EntryPoint(name, value, distribution)
        for distribution, text in _advertised(tuple(sys.path)).items()
        for name, value in _section(text, group)
    ]


def name_and_version(distribution: str) -> tuple[str, str]:
    """As its metadata spells them."""
    found = _installed(tuple(sys.path)).get(distribution)
    names, versions = (found.field("Name"), found.field("Version")) if found else ([], [])
    return next(iter(names), distribution), next(iter(versions), "")


def required_versions(distribution: str) -> list[tuple[str, object]]:
    """The installed versions of a distribution and of those that it always requires."""
    installed, own = _installed(tuple(sys.path)), _normalized(distribution)
    requirements = installed[own].field("Requires-Dist") if own in installed else []
    names = [own, *(_normalized(re.split(r"[^\w.-]", line)[0]) for line in requirements if "extra ==" not in line)]
    return [(name, installed[name].version or installed[name].field("Version")) for name in names if name in installed]


@lru_cache(1)
def _advertised(path: tuple[str, ...]) -> dict[str, str]:
    texts = {name: found.read("entry_points.txt") for name, found in _installed(path).items()}
    return {name: text for name, text in texts.items() if text and "ort_host." in text}


@lru_cache(1)
def _installed(path: tuple[str, ...]) -> dict[str, _Distribution]:
    """Of two with one name, the first on the path counts."""
    is_plain = not (getattr(sys, "frozen", False) or any(map(os.path.isfile, path)))
    installed: dict[str, _Distribution] = {}
    for name, found in _in_folders(path) if is_plain else _anywhere():
        installed.setdefault(_normalized(name), found)
    return installed


def _in_folders(path: tuple[str, ...]) -> Iterator[tuple[str, _Distribution]]:
    for folder in path:
        with ignoring(OSError):
            for child in os.listdir(folder or "."):
                stem, _, kind = child.rpartition(".")
                if kind in ("dist-info", "egg-info"):
                    name, _, version = stem.partition("-")
                    yield name, _Distribution(partial(_read, f"{os.fspath(folder) or '.'}/{child}"), version or None)


def _anywhere() -> list[tuple[str, _Distribution]]:
    with delay_forks():
        from importlib_metadata import distributions

        found = [_Distribution(each.read_text, None) for each in distributions()]
        return [(name, each) for each in found for name in each.field("Name")]


def _read(folder: str, name: str) -> str | None:
    try:
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace").replace("\r\n", "\n")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return None


def _section(text: str, group: str) -> Iterator[tuple[str, str]]:
    is_inside = False
    for line in map(str.strip, text.splitlines()):
        name, equals, value = line.partition("=")
        if line.startswith("["):
            is_inside = line == f"[{group}]"
        elif is_inside and equals and not line.startswith("#"):
            yield name.strip(), value.strip()


def _normalized(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")
