"""Engines take turns at one task. A machine's speed drifts, so only times from the same round are compared."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ort_host.cli.measuring.process import Engine, EngineFailure, EngineProcess

_TURN_SECONDS = 0.2
PAUSE_SECONDS = 0.15  # Idle threads spin for a while, which would slow the next engine.

Task: TypeAlias = Callable[[Any], Any]
"""An importable function of a session."""


@dataclass
class Entrant:
    seconds: list[float] = field(default_factory=list)
    """The task's median time in each round."""
    outputs: list[Any] = field(default_factory=list)
    """What the task gave the first time, and at the end of each round."""
    first_result: float | None = None
    """The time to load the model and do the task once."""
    description: Any = None
    failure: EngineFailure | None = None


def race(
    engines: Mapping[str, Engine],
    task: Task,
    rounds: int,
    *,
    describe: Task | None = None,
    advance: Callable[[int], None] = lambda done: None,
) -> dict[str, Entrant]:
    """`describe` sees each session after its first result. It advances for each engine's start, and for each turn."""
    entrants = {name: Entrant() for name in engines}
    with ExitStack() as stack:
        processes = {}
        for name, entrant in entrants.items():
            with _noting_failure(entrant):
                process = processes[name] = stack.enter_context(EngineProcess(engines[name]))
                entrant.first_result = process.load_seconds + _take_turn(entrant, process, task, 0)
                entrant.description = describe and process.call(describe)
            advance(1)
        for _ in range(rounds):
            for name, entrant in entrants.items():
                if not entrant.failure:
                    time.sleep(PAUSE_SECONDS)
                    with _noting_failure(entrant):
                        entrant.seconds.append(_take_turn(entrant, processes[name], task, _TURN_SECONDS))
                advance(1)
    return entrants


def infer(session: Any, feeds: Mapping[str, Any]) -> Any:
    return session.run(None, feeds)


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


@contextmanager
def _noting_failure(entrant: Entrant) -> Iterator[None]:
    try:
        yield
    except EngineFailure as failure:
        entrant.failure = failure


def _take_turn(entrant: Entrant, process: EngineProcess, task: Task, length: float) -> float:
    seconds, outputs = process.call(repeat_for, task, length)
    entrant.outputs.append(outputs)
    return seconds


def repeat_for(session: Any, task: Task, length: float) -> tuple[float, Any]:
    """The median time of the task, and its last result."""
    seconds = []
    turn_end = time.perf_counter() + length
    while True:
        start = time.perf_counter()
        outputs = task(session)
        end = time.perf_counter()
        seconds.append(end - start)
        if end >= turn_end:
            return statistics.median(seconds), outputs
