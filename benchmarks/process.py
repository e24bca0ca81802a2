"""Gives each engine a process of its own, so that no two share threads, memory or a crash."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from benchmarks.engines import ENGINES, Session

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_session: Session  # set only in an engine's process


class EngineFailure(Exception):
    """The engine raised an error, or its process died."""


class CannotLoad(EngineFailure):
    """The engine is not installed, or it refused the model."""


class EngineProcess:
    """One session of one engine. `kernel_cache` moves ort-host's cache of compiled kernels."""

    def __init__(self, engine: str, model: Path, threads: int, kernel_cache: Path | None = None) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            self._process.submit(_load, ENGINES[engine], model, threads, kernel_cache).result()
        except Exception as error:
            self._process.shutdown()
            raise CannotLoad(str(error)) from error

    def call(
        self,
        function: Callable[Concatenate[Session, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Runs `function(session, ...)` in the engine's process. The function must be importable."""
        try:
            return self._process.submit(_call, function, args, kwargs).result()
        except Exception as error:
            raise EngineFailure(str(error)) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()


def _load(engine: Callable[[str, int], Session], model: Path, threads: int, kernel_cache: Path | None) -> None:
    global _session
    if kernel_cache:
        os.environ["ORT_HOST_CACHE_DIR"] = str(kernel_cache)
    _session = _with_plain_errors(engine, str(model), threads)


def _call(function: Callable[..., Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
    return _with_plain_errors(function, _session, *args, **kwargs)


def _with_plain_errors(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """An engine's own exception classes may not survive pickling."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
