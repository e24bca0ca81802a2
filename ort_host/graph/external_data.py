"""The files in which a model keeps its weights apart. They are memory-mapped, and so must not change while in use."""

import mmap
import tempfile
from collections.abc import Mapping, Sequence
from io import BufferedIOBase, BytesIO
from pathlib import Path

import numpy as np

from ort_host.errors import InvalidGraph, NoSuchFile
from ort_host.graph.diagnosis import HEAD_BYTES, LFS_POINTER, is_lfs_pointer
from ort_host.graph.types import Array

_LEAST_MAPPED_BYTES = 64 << 10
# Each mapping holds a file descriptor, and a model may have a file for each of thousands of tensors.
_MAX_MAPPINGS = 256
_COPY_STEP = 16 << 20


class ExternalData:
    """Data is looked for in each of `folders`, and must lie under one of them once links are followed.

    `in_memory` has contents that take the place of files, by location.
    """

    def __init__(self, folders: Sequence[Path] = (), in_memory: Mapping[str, bytes] | None = None) -> None:
        self._folders = folders
        self._in_memory = in_memory or {}
        self._paths: dict[str, Path] = {}
        self._mappings: dict[tuple[Path, int], Array] = {}

    @property
    def files(self) -> list[Path]:
        """Those that have been read."""
        return list(self._paths.values())

    def read(self, tensor: str, location: str, offset: int, size: int, alignment: int) -> Array:
        """Read-only bytes, at an address that is a multiple of `alignment`."""
        subject = f"tensor '{tensor}' is stored in '{location}'"
        if location in self._in_memory:
            contents = BytesIO(self._in_memory[location])
            _check_extent(subject, contents, offset, size)
            return read_bytes(contents, offset, size)
        try:
            if location not in self._paths:
                self._paths[location] = self._locate(subject, location)
            path = self._paths[location]
            with path.open("rb") as file:
                _check_extent(subject, file, offset, size)
                if size < _LEAST_MAPPED_BYTES or not (
                    (path, 0) in self._mappings or len(self._mappings) < _MAX_MAPPINGS
                ):
                    return read_bytes(file, offset, size)
                if offset % alignment:
                    return self._realigned(path, file, offset, size)
                if (path, 0) not in self._mappings:
                    self._mappings[path, 0] = _mapped(file)
                return self._mappings[path, 0][offset : offset + size]
        except (OSError, RuntimeError) as error:
            raise NoSuchFile(f"{subject}, which cannot be read: {error}") from error

    def _locate(self, subject: str, location: str) -> Path:
        if not self._folders:
            raise InvalidGraph(f"{subject}, so the model must be loaded by its path, not from memory")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InvalidGraph(f"{subject}, outside the model's folder. Save the model with its data beside it.")
        found = next((path.resolve() for folder in self._folders if (path := folder / location).is_file()), None)
        if found is None:
            raise NoSuchFile(
                f"{subject}, which is missing. Download or copy that file into {self._folders[0].absolute()}"
            )
        if not any(found.is_relative_to(folder.resolve()) for folder in self._folders):
            raise InvalidGraph(f"{subject}, which links outside the model's folder. Put the file itself there.")
        return found

    def _realigned(self, path: Path, file: BufferedIOBase, offset: int, size: int) -> Array:
        """NumPy would copy a misaligned weight in every run, so an unnamed temporary copy is mapped in its place."""
        if len(self._mappings) >= _MAX_MAPPINGS:
            return read_bytes(file, offset, size)
        try:
            with tempfile.TemporaryFile() as copy:
                for start in range(0, size, _COPY_STEP):
                    copy.write(read_bytes(file, offset + start, min(_COPY_STEP, size - start)).data)
                copy.flush()
                self._mappings[path, offset] = _mapped(copy)
                return self._mappings[path, offset]
        except OSError:
            return read_bytes(file, offset, size)


def read_bytes(file: BufferedIOBase, offset: int, size: int) -> Array:
    data = np.empty(size, np.uint8)
    file.seek(offset)
    if file.readinto(data.data) != size:
        raise ValueError("its file became shorter while it was read")
    return data


def evict(array: Array) -> None:
    """Takes a mapped array's pages out of this process's resident memory. They come back if it is read again."""
    whole = array.base
    mapping = whole.base.obj if isinstance(whole, np.ndarray) and isinstance(whole.base, memoryview) else None
    if isinstance(whole, np.ndarray) and isinstance(mapping, _FileMapping) and hasattr(mmap, "MADV_DONTNEED"):
        start, stop = (bound - whole.ctypes.data for bound in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


class _FileMapping(mmap.mmap):
    """One of ours, whose pages can always be read again. A user's own mapping may be the only copy of its data."""


def _check_extent(subject: str, file: BufferedIOBase, offset: int, size: int) -> None:
    if is_lfs_pointer(file.read(HEAD_BYTES)):
        raise InvalidGraph(f"{subject}, which is {LFS_POINTER}")
    length = file.seek(0, 2)
    if not 0 <= offset <= length - size:
        raise InvalidGraph(
            f"{subject} at bytes {offset} to {offset + size}, but that file has only {length}. "
            "It is truncated or belongs to another model: download it again."
        )


def _mapped(file: BufferedIOBase) -> Array:
    return np.frombuffer(_FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
