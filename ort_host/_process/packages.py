"""What code a package has. A version number would miss the edits to one that is being developed."""

import os
import sys
import time
from collections.abc import Iterator
from functools import cache
from operator import attrgetter

from ort_host._process.digests import digest_of_pieces, file_digest
from ort_host._process.interruptions import ignoring, raise_if_interrupted

_IMPORTED_AT = time.time()
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
# The host's layers above the session, on which nothing saved depends.
_ABOVE = {os.path.join(sys.modules["ort_host"].__path__[0], name) for name in ("batch", "cli", "compat", "testing")}


@cache
def package_digest(package: str) -> str:
    """Stands for the files of an imported package, in the key of something that its code has made."""
    module = sys.modules[package]
    folders = getattr(module, "__path__", ())
    files = [file for folder in folders for file in _files(folder)] if folders else [module.__file__ or ""]
    if not files:  # A zipped or frozen application holds them.
        return file_digest(getattr(module.__loader__, "archive", sys.executable))
    return digest_of_pieces(map(_read, files))


def _files(folder: str) -> Iterator[str]:
    with ignoring(OSError), os.scandir(folder) as entries:
        for entry in sorted(entries, key=attrgetter("name")):
            if not entry.is_dir(follow_symlinks=False):
                yield entry.path
            elif entry.name != "__pycache__" and entry.path not in _ABOVE:
                yield from _files(entry.path)


def _read(path: str) -> bytes:
    """A warm start reads hundreds, and `open` and `ignoring` would each add to that."""
    try:
        file = os.open(path, _READING)
        try:
            status = os.fstat(file)
            # After an upgrade under a running process, the files no longer say what code it runs.
            return os.urandom(16) if _IMPORTED_AT < status.st_ctime <= time.time() else os.read(file, status.st_size)
        finally:
            os.close(file)
    except OSError as error:
        raise_if_interrupted(error)
        return b""
