"""Engines take turns at one task. A machine's speed drifts, so only times from the same round are compared."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.agreement import relative_error
from benchmarks.engines import PEER, Session
from benchmarks.process import EngineFailure, EngineProcess
from benchmarks.report import Settings

TURN_SECONDS = 0.2
PAUSE_SECONDS = 0.15  # idle threads spin for a while, which would slow the next engine

Task = Callable[[Session], Sequence[Any]]


@dataclass
class Entrant:
    seconds: list[float] = field(default_factory=list)
    """The time that the task took in each round."""
    error: float = 0.0
    """The worst distance from the peer's outputs in any round."""
    failure: EngineFailure | None = None


def race(model: Path, task: Task, settings: Settings) -> dict[str, Entrant]:
    """Raises EngineFailure if the peer fails, since nothing can be compared then."""
    entrants = {engine: Entrant() for engine in settings.engines}
    with ExitStack() as stack:
        processes = {PEER: stack.enter_context(EngineProcess(PEER, model, settings.threads))}
        expected = processes[PEER].call(task)
        for engine in settings.rivals:
            try:
                process = stack.enter_context(EngineProcess(engine, model, settings.threads))
                entrants[engine].error = relative_error(process.call(task), expected)
                processes[engine] = process
            except EngineFailure as failure:
                entrants[engine].failure = failure
        for _ in range(settings.rounds):
            for engine, process in processes.items():
                _take_turn(entrants[engine], process, task, expected)
    if peer_failure := entrants[PEER].failure:
        raise peer_failure
    return entrants


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


def _take_turn(entrant: Entrant, process: EngineProcess, task: Task, expected: Sequence[Any]) -> None:
    if entrant.failure:
        return
    time.sleep(PAUSE_SECONDS)
    try:
        seconds, outputs = process.call(_repeat, task)
    except EngineFailure as failure:
        entrant.failure = failure
    else:
        entrant.seconds.append(seconds)
        entrant.error = max(entrant.error, relative_error(outputs, expected))


def _repeat(session: Session, task: Task) -> tuple[float, Sequence[Any]]:
    seconds = []
    turn_end = time.perf_counter() + TURN_SECONDS
    while True:
        start = time.perf_counter()
        outputs = task(session)
        end = time.perf_counter()
        seconds.append(end - start)
        if end >= turn_end:
            return statistics.median(seconds), outputs
