"""Where a session's model came from, so that the very same model can be loaded again."""

import os
import stat

from ort_host import onnx_io
from ort_host._process.digests import file_digest
from ort_host._process.files import read_bytes
from ort_host._process.imports import late_import
from ort_host._process.interruptions import ignoring
from ort_host._process.system import change_time
from ort_host.errors import Fail
from ort_host.onnx_io.sources import ModelSource

# A file this small can be loaded and rewritten within one tick of the file system's clock.
_HASHED_UP_TO_BYTES = 1 << 20


class Origin:
    """It learns of each file before that is read, so that it notices any later change."""

    def __init__(self, source: ModelSource, data_folder: str | None) -> None:
        self.data_folder = os.path.abspath(data_folder) if data_folder else None
        self.path: str | None = None
        self.data: bytes | None = None
        self.data_files: dict[str, str] = {}
        self._stamps: dict[str, object] = {}
        if isinstance(source, str | os.PathLike):
            self.path = os.fspath(source)
            self.watch(self.path)
        elif isinstance(source, bytes | bytearray | memoryview):
            self.data = bytes(source)
        else:
            self.data = onnx_io.serialized(source)

    @property
    def size(self) -> int | None:
        """The bytes of the model without its external data, if it can be read more than once."""
        if self.path is None:
            return None if self.data is None else len(self.data)
        with ignoring(OSError):
            return None if None in self._stamps.values() else os.path.getsize(self.path)
        return None

    def may_have_data_files(self) -> bool:
        """Looks for the key that each reference to external data has. It reads the whole model."""
        with ignoring(OSError):
            return b"\n\x08location\x12" in (read_bytes(self.path) if self.path else self.data or b"")
        return False

    def watch(self, file: str | os.PathLike[str], location: str | None = None) -> None:
        """`location` is the model's name for a file of external data."""
        # `abspath` would drop a link that `..` follows.
        path = os.fspath(file) if os.path.isabs(file) else os.path.join(os.getcwd(), file)
        self._stamps.setdefault(path, _stamp(path))
        if location is not None:
            self.data_files[location] = path
        if self.path is None and self.data_folder is None:
            self.data_folder = os.getcwd()  # The process may have moved on by the time it loads the model again.

    def check_read_whole(self) -> None:
        """Fails if the model may have been put together from two versions of its files."""
        for file, stamp in self._stamps.items():
            if stamp is not None and stamp != _stamp(file):
                raise Fail(f"{file} changed while the model was being loaded. Load it again once it is written.")

    def source(self) -> str | bytes:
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

    def digests(self) -> list[str]:
        """Stands for the contents of the model's files, on any machine."""
        return [_digest(file) for file in dict.fromkeys(map(os.path.realpath, self._stamps))]


def _stamp(file: str) -> object:
    """None for a missing file, and for one that can be read only once, such as a pipe."""
    with ignoring(OSError, ValueError):
        status = os.stat(file)
        if stat.S_ISREG(status.st_mode):
            if status.st_size <= _HASHED_UP_TO_BYTES:
                return file_digest(file)
            return status.st_ino, status.st_size, status.st_mtime_ns, change_time(file)
    return None


def _digest(file: str) -> str:
    with open(file, "rb") as stream:
        return str(late_import("hashlib").file_digest(stream, "sha256").hexdigest())
