"""One session's place in the cache."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from ort_host import onnx_io
from ort_host._process.digests import digest, file_digest
from ort_host._process.interruptions import ignoring
from ort_host.engine.runtime import Runtime
from ort_host.errors import Error
from ort_host.sdk import SavedPartition
from ort_host.session.model.origin import Origin
from ort_host.session.saved.snapshot import Snapshot
from ort_host.session.saved.store import Store, cache_size

_SMALL_BYTES = 256 << 10


def is_worth_saving(origin: Origin) -> bool:
    """A small model gains only the imports, so it is left alone by a process that has paid for those."""
    if origin.size is None or not cache_size() or os.environ.get("ORT_HOST_DUMP"):
        return False
    return origin.size >= _SMALL_BYTES or "onnx" not in sys.modules or origin.may_have_data_files()


class Entry:
    """Its key has the contents of the model and of its external data, hashed before they are read."""

    def __init__(self, origin: Origin, setting: str, data_files: Mapping[str, bytes]) -> None:
        self._origin, self._store = origin, Store()
        model = digest(origin.data) if origin.data is not None else file_digest(origin.path or "")
        self._model_key = ascii([setting, model, sorted((name, digest(data)) for name, data in data_files.items())])
        self._digests: dict[str, str] = {}

    def watch(self, file: os.PathLike[str], location: str) -> None:
        self._origin.watch(file, location)
        if location not in self._digests:
            self._digests[location] = file_digest(os.fspath(file))

    def find(self) -> SavedPartition | None:
        origin = self._origin
        with ignoring(Error, OSError):  # Loading the model will say what is wrong with its files.
            for location in self._store.get_locations(self._model_key):
                self.watch(onnx_io.find_data_file(location, origin.path, origin.data_folder), location)
            return self._store.get(self._key)
        return None

    def save(self, snapshot: Snapshot, runtime: Runtime) -> None:
        runtime.has_news = False
        try:
            if (encoded := snapshot.encode()) and (stored := self._store.put(self._key, encoded)):
                self._store.put_locations(self._model_key, list(self._digests))
                snapshot.rebase(stored)
            else:
                snapshot.abandon()
        except Exception as error:
            snapshot.abandon()
            runtime.logger.warning("the session is not saved for later processes: %r", error)

    @property
    def _key(self) -> str:
        return ascii([self._model_key, sorted(self._digests.items())])
