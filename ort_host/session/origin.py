"""Where a session's model came from, so that the very same model can be loaded again."""

import hashlib
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import EncodeError
from onnx import ModelProto

from ort_host.errors import Fail
from ort_host.graph.loading import ModelSource

# A file this small can be loaded and rewritten within one tick of the file system's clock.
_HASHED_UP_TO_BYTES = 1 << 20


class Origin:
    """It is made before the model is read, so that it notices any later change."""

    def __init__(self, source: ModelSource) -> None:
        self.path: str | None = None
        self.data: bytes | None = None
        self._stamps: dict[Path, object] = {}
        if isinstance(source, str | os.PathLike):
            self.path = os.fspath(source)
            self.watch([Path(source)])
        elif isinstance(source, ModelProto):
            with suppress(EncodeError, ValueError):
                self.data = source.SerializeToString()
        elif isinstance(source, bytes | bytearray | memoryview):
            self.data = bytes(source)

    def watch(self, files: Iterable[Path]) -> None:
        self._stamps |= {file.absolute(): _stamp(file) for file in files}

    def source(self) -> Path | bytes:
        """What to load. Fails if that would no longer give the same model."""
        for file, stamp in self._stamps.items():
            if stamp is None or stamp != _stamp(file):
                raise Fail(
                    f"the model cannot be loaded again: {file} no longer holds what the session read from it. "
                    "Create a new session, or create it from the model's bytes."
                )
        if self.path is not None:
            return next(iter(self._stamps))
        if self.data is None:
            raise Fail("a ModelProto over 2 GB cannot be loaded again. Create the session from a file.")
        return self.data

    def digests(self) -> list[bytes]:
        """Stands for the contents of the model's files, on any machine."""
        return [_digest(file) for file in self._stamps]


def _stamp(file: Path) -> object:
    """None for a missing file, and for one that can be read only once, such as a pipe."""
    with suppress(OSError, ValueError):
        status = file.stat()
        if stat.S_ISREG(status.st_mode):
            small = status.st_size <= _HASHED_UP_TO_BYTES
            return _digest(file) if small else (status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def _digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
