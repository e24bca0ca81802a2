"""Starts an engine as a user's program would: in a new interpreter that goes straight for one result."""

import compileall
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.first_result import ANSWERED, LOADED
from benchmarks.report import Settings
from benchmarks.workloads import Workload
from ort_host.cli.measuring.process import CannotLoad, EngineFailure


@dataclass(frozen=True)
class Launch:
    pid: int
    seconds: float
    peak_mib: float
    """Like `seconds`, up to the first result."""
    outputs: list[Any]


@dataclass(frozen=True)
class Launcher:
    """Launches of one engine on one workload, which share a cache that is empty at first."""

    arguments: list[str]
    scratch: Path

    def launch(self) -> Launch:
        """Returns once the process has exited, and so has saved all that it saves."""
        with self.worker() as launch:
            return launch

    @contextmanager
    def worker(self) -> Iterator[Launch]:
        """A process that has given its first result and stays until the block ends."""
        feeds, outputs = self.scratch / "feeds", self.scratch / "outputs"
        command = [sys.executable, "-m", "benchmarks.first_result", *self.arguments, str(feeds), str(outputs)]
        root = Path(__file__).parent.parent
        variables = os.environ | {"ORT_HOST_CACHE_DIR": str(self.scratch / "cache")}
        start = time.time()
        with subprocess.Popen(
            command,
            cwd=root,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            said = _read_until(ANSWERED, process)
            try:
                if ANSWERED in said:
                    end, peak_mib, results = pickle.loads(outputs.read_bytes())
                    yield Launch(process.pid, end - start, peak_mib, results)
            finally:
                said += process.communicate()[0].splitlines()
        if process.returncode or ANSWERED not in said:
            failure = EngineFailure if LOADED in said else CannotLoad
            raise failure(f"exit status {process.returncode}. {''.join(said[-1:])}")


@contextmanager
def open_launcher(engine: str, workload: Workload, settings: Settings) -> Iterator[Launcher]:
    _compile_to_bytecode()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "feeds").write_bytes(pickle.dumps(workload.feeds(settings.batch_scale)))
        yield Launcher([engine, str(workload.model()), str(settings.threads)], Path(scratch))


def _read_until(last: str, process: subprocess.Popen[str]) -> list[str]:
    lines = []
    for line in process.stdout or ():
        lines.append(line.strip())
        if lines[-1] == last:
            break
    return lines


@cache
def _compile_to_bytecode() -> None:
    """As pip does on installing, for the peers too. An editable install may have none."""
    plugins = [entry_point.module.partition(".")[0] for entry_point in entry_points(group="ort_host.providers")]
    for spec in filter(None, map(find_spec, ("benchmarks", "ort_host", *plugins))):
        for folder in spec.submodule_search_locations or ():
            compileall.compile_dir(folder, quiet=1)
