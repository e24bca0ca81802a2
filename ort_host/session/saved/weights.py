"""Lays arrays end to end, each content once, so that one mapping serves them all."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from ort_host._process.digests import PIECE, digest, digest_of_pieces
from ort_host._process.mappings import HUGE_PAGE, FileMapping
from ort_host._process.records import Record
from ort_host.sdk import Array, SavedPartition

if TYPE_CHECKING:
    import numpy.typing as npt

_ALIGNMENT = 64


class Blob(Record):
    """Stored arrays: the offset of each, by the digest of its bytes."""

    checksum: str
    offsets: dict[str, int]


class SavedRecord(Record):
    """An encoded value whose arrays are in blobs. Each array has a digest, a dtype and a shape."""

    data: bytes
    arrays: dict[str, tuple[str, npt.DTypeLike, tuple[int, ...]]]
    blobs: list[Blob]

    @classmethod
    def of(cls, encoded: SavedPartition, digests: Mapping[str, str], blobs: list[Blob]) -> Self:
        arrays = {name: (digests[name], _spelling(array), array.shape) for name, array in encoded.arrays.items()}
        return cls(encoded.data, arrays, blobs)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        record: Self = pickle.loads(data)
        return record

    def to_bytes(self) -> bytes:
        return pickle.dumps(self, pickle.HIGHEST_PROTOCOL)

    def attach(self, contents: Sequence[Array]) -> SavedPartition:
        """The encoded value again, given the bytes of each blob."""
        places = {
            found: (whole, offset)
            for blob, whole in zip(self.blobs, contents, strict=True)
            for found, offset in blob.offsets.items()
        }
        arrays: dict[str, Array] = {
            name: np.ndarray(shape, dtype, *places[found]) for name, (found, dtype, shape) in self.arrays.items()
        }
        return SavedPartition(self.data, arrays)


class Layout:
    """Where some arrays, given by their digests, go in a new blob."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        # Small ones come first and together, so that they keep no huge page of an unused weight resident.
        self._arrays = dict(sorted(arrays.items(), key=lambda entry: entry[1].nbytes >= HUGE_PAGE))
        self._arrays[""] = np.zeros(_ALIGNMENT, np.uint8)  # A vector load may reach past the last array's end.
        self._offsets, end = {}, 0
        for found, array in self._arrays.items():
            self._offsets[found] = end
            end += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.size = end

    def write(self, write: Callable[[memoryview], object]) -> Blob:
        def written() -> Iterator[memoryview]:
            for piece in self._pieces():
                write(piece)
                yield piece

        return Blob(digest_of_pieces(written()), self._offsets)

    def _pieces(self) -> Iterator[memoryview]:
        """A file that is written in whole huge pages can be mapped in them."""
        buffer, filled = np.empty(PIECE, np.uint8), 0
        ends = [*self._offsets.values(), self.size][1:]
        for (found, array), end in zip(self._arrays.items(), ends, strict=True):
            for rest in (bytes_of(array), np.zeros(end - self._offsets[found] - array.nbytes, np.uint8)):
                while rest.size:
                    taken, rest = rest[: PIECE - filled], rest[PIECE - filled :]
                    buffer[filled : filled + taken.size] = taken
                    filled = (filled + taken.size) % PIECE
                    if not filled:
                        yield buffer.data
        if filled:
            yield buffer[:filled].data


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def contents_of(mapping: FileMapping) -> Array:
    return np.frombuffer(mapping, np.uint8)


def array_digest(array: Array) -> str:
    return digest(bytes_of(array).data)


def _spelling(array: Array) -> npt.DTypeLike:
    """What gives NumPy's very own dtype again."""
    return array.dtype.type if array.dtype == np.dtype(array.dtype.type) else array.dtype
