"""A folder of checksummed entries, for providers that keep compiled code between processes."""

from __future__ import annotations

import errno
import os
import re
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from xxhash import xxh3_128_digest

from ort_host._process.forks import delay_forks
from ort_host._process.imports import late_import
from ort_host._process.interruptions import ignoring
from ort_host._process.system import open_replaceable, replace_mapped, require_private

if TYPE_CHECKING:
    from pathlib import Path

_CHECKSUM_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}")
_UNFINISHED = re.compile(r"unfinished-\w+")
_ABANDONED_AFTER_SECONDS = 600

_Result = TypeVar("_Result")


def cache_directory() -> str:
    """Where caches are kept: `ORT_HOST_CACHE_DIR` if it is set, else the user's cache folder."""
    if chosen := os.environ.get("ORT_HOST_CACHE_DIR"):
        return os.path.expanduser(chosen)
    if sys.platform == "linux" and not os.environ.get("XDG_CACHE_HOME"):
        return os.path.expanduser("~/.cache/ort-host")  # What platformdirs says, without its import.
    return str(late_import("platformdirs").user_cache_dir("ort-host"))


class DiskCache:
    """Bytes by key, in the subfolder `name` of the cache directory.

    No method raises: an entry that is missing, damaged or open to other users is a miss, and one that cannot be written
    is dropped. Any number of threads and processes may share a cache. Past `max_bytes`, the entries that were used
    least recently go.
    """

    def __init__(self, name: str, max_bytes: int = 128 << 20) -> None:
        self._name = name
        self._max_bytes = max_bytes
        self._bytes_until_trim = 0

    @property
    def directory(self) -> Path:
        directory: Path = late_import("pathlib").Path(self._folder)
        return directory

    @property
    def _folder(self) -> str:
        return os.path.join(cache_directory(), self._name)

    def get(self, key: str) -> bytes | None:
        """The data last stored under `key`, or None."""
        path = self._path(key)
        content = b""
        with ignoring(OSError), _open_private(path) as file:
            content = file.read() or b""
        checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._checksum(key, data):
            return None
        with ignoring(OSError):
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        """Store `data` under `key`. Readers see all of it or none."""
        content = self._checksum(key, data) + data
        if len(content) > self._max_bytes:
            return
        with ignoring(OSError):
            _write_private(self._folder, lambda file: file.write(content), lambda _: self._path(key), os.replace)
        self._bytes_until_trim -= len(content)
        if self._bytes_until_trim < 0:
            self._trim()

    def clear(self) -> None:
        """Remove every entry. Files that the cache did not write stay."""
        for path, _ in self._files(_ENTRY) + self._files(_UNFINISHED):
            _remove(path)

    def entry_count(self) -> int:
        return len(self._files(_ENTRY))

    def size(self) -> int:
        """The bytes that all entries take."""
        return sum(status.st_size for _, status in self._files(_ENTRY))

    def _path(self, key: str) -> str:
        return os.path.join(self._folder, self._hash(key.encode(errors="surrogatepass")).hex())

    def _checksum(self, key: str, data: bytes) -> bytes:
        return self._hash(self._hash(key.encode(errors="surrogatepass")) + data)

    def _hash(self, data: bytes) -> bytes:
        return bytes(late_import("hashlib").sha256(data).digest())

    def _trim(self) -> None:
        """Make room for many entries at once, because listing the folder costs far more than writing one."""
        self._bytes_until_trim = self._max_bytes // 8
        self._shrink_to(self._max_bytes - self._bytes_until_trim)

    def _shrink_to(self, room: int) -> None:
        for path, status in self._files(_UNFINISHED):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                _remove(path)
        for path, status in sorted(self._files(_ENTRY), key=lambda file: file[1].st_mtime_ns, reverse=True):
            room -= status.st_size
            if room < 0:
                _remove(path)

    def _files(self, pattern: re.Pattern[str]) -> list[tuple[str, os.stat_result]]:
        files = []
        with ignoring(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                if pattern.fullmatch(entry.name):
                    with ignoring(OSError):
                        files.append((entry.path, entry.stat(follow_symlinks=False)))
        return files


class FileCache(DiskCache):
    """Also holds large files, which their readers map and check themselves. Its methods for those raise `OSError`.

    It never takes more than half of the room that its disk would have without it.
    """

    def open(self, key: str) -> BinaryIO:
        path = self._path(key)
        with ignoring(OSError):
            os.utime(path)
        return _open_private(path)

    def write(self, size: int, fill: Callable[[BinaryIO], _Result], key_of: Callable[[_Result], str]) -> _Result:
        """Makes room for `size` bytes, lets `fill` write them, and names the file by what that returns."""
        with delay_forks():
            import shutil

        _make_private(self._folder)
        room = min(self._max_bytes * 7 // 8, (shutil.disk_usage(self._folder).free + self.size()) // 2)
        if size > room:
            raise OSError(errno.ENOSPC, "the cache has no room for it")
        self._shrink_to(room - size)
        return _write_private(self._folder, fill, lambda result: self._path(key_of(result)), replace_mapped)

    def _hash(self, data: bytes) -> bytes:
        return xxh3_128_digest(data) + xxh3_128_digest(data, seed=1)


def _open_private(path: str) -> BinaryIO:
    require_private(os.path.dirname(path))
    file = open(path, "rb", opener=lambda name, _: open_replaceable(name))  # noqa: SIM115
    try:
        require_private(file.fileno())
    except BaseException:
        file.close()
        raise
    return file


def _make_private(folder: str) -> None:
    if not os.path.isdir(folder):
        for level in (os.path.dirname(folder), folder):
            os.makedirs(level, mode=0o700, exist_ok=True)
    require_private(folder)


def _write_private(
    folder: str,
    fill: Callable[[BinaryIO], _Result],
    path_of: Callable[[_Result], str],
    replace: Callable[[str, str], None],
) -> _Result:
    with delay_forks():
        import tempfile

    _make_private(folder)
    descriptor, unfinished = tempfile.mkstemp(prefix="unfinished-", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            result = fill(file)
        replace(unfinished, path_of(result))
    except BaseException:
        _remove(unfinished)
        raise
    return result


def _remove(path: str) -> None:
    with ignoring(OSError):
        os.unlink(path)
