"""Looks for a saved session to start from: in the model itself if that is a trusted compiled one, else in the cache."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from ort_host._process.interruptions import ignoring, raise_if_interrupted
from ort_host.engine.runtime import Runtime
from ort_host.sdk import SavedPartition
from ort_host.session.config import TRUST
from ort_host.session.model.origin import Origin
from ort_host.session.options import GraphOptimizationLevel, SessionOptions
from ort_host.session.saved.compiled_file import CompiledFile
from ort_host.session.saved.entry import Entry, is_worth_saving
from ort_host.session.saved.snapshot import Placed, Snapshot, restore

TRUST_VARIABLE = "ORT_HOST_TRUST_COMPILED"


class WarmStart:
    """`setting` gives the key of all but the model, unless the session can have none.

    Afterwards, `entry` is where the session is to be saved, if anywhere.
    """

    def __init__(
        self, origin: Origin, options: SessionOptions, runtime: Runtime, setting: Callable[[], str] | None
    ) -> None:
        self.compiled = CompiledFile.sniff(origin.path if origin.path is not None else origin.data or b"")
        self.entry: Entry | None = None
        self._origin, self._options, self._runtime, self._setting = origin, options, runtime, setting

    def resume(self) -> tuple[Placed, Snapshot] | None:
        if self.compiled and (resumed := self._from_file(self.compiled)):
            return resumed
        if self._setting and is_worth_saving(self._origin):
            with ignoring(OSError):  # Loading the model will say what is wrong with its file.
                self.entry = Entry(self._origin, self._setting(), self._options._data_files)
        if self.entry is None:
            return None
        return self._restore(self.entry.find, partial(self._runtime.logger.info, "starting anew: %s"))

    def _from_file(self, file: CompiledFile) -> tuple[Placed, Snapshot] | None:
        hint = partial(self._runtime.logger.warning, "the compiled code in %s is not used: %s", file.name)
        if self._options._config.get(TRUST, os.environ.get(TRUST_VARIABLE)) != "1":
            hint(f"if you trust the file as you would a program, set {TRUST_VARIABLE}=1 or the entry {TRUST} to 1")
        elif not self._setting or file.key != self._setting():
            hint("it is for other options, providers, releases or processors. Compile the model again to start sooner")
        else:
            return self._restore(file.saved, hint)
        return None

    def _restore(
        self, find: Callable[[], SavedPartition | None], explain: Callable[[object], None]
    ) -> tuple[Placed, Snapshot] | None:
        runtime = self._runtime
        runtime.folds_constants = self._options.graph_optimization_level >= GraphOptimizationLevel.ORT_ENABLE_BASIC
        try:
            with np.errstate(all="ignore"):
                stored = find()
                return restore(stored, runtime, self._origin.path) if stored else None
        except Exception as error:
            raise_if_interrupted(error)
            explain(error)
            return None
