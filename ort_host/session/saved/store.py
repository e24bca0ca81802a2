"""Saved sessions in the cache folder: a small record for each, and blobs of weights that are never rewritten."""

import os

from ort_host._process.cache import FileCache
from ort_host._process.digests import mapping_digest
from ort_host._process.interruptions import ignoring
from ort_host._process.mappings import FileMapping
from ort_host.errors import InvalidArgument
from ort_host.sdk import Array, SavedPartition
from ort_host.session.saved.weights import Blob, Layout, SavedRecord, array_digest, contents_of

SIZE_VARIABLE = "ORT_HOST_SESSION_CACHE_SIZE"

_DEFAULT_SIZE = "10G"
_MOST_BLOBS = 8  # Each holds a file descriptor.


def cache_size() -> int:
    """The most bytes that saved sessions may take."""
    text = os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE
    number, unit = (text[:-1], text[-1].upper()) if text[-1].isalpha() else (text, "B")
    if unit not in "BKMGT" or not number.isdecimal():
        raise InvalidArgument(f"{SIZE_VARIABLE} is a size such as 500M or 20G, or 0 to save nothing, not {text!r}")
    return int(number) << 10 * "BKMGT".index(unit)


class Store:
    """Serves one session. Whatever is missing, damaged or cannot be written is a miss."""

    def __init__(self) -> None:
        self._files = FileCache("sessions", cache_size())
        self._contents: dict[str, Array] = {}
        self._attached: list[tuple[SavedRecord, SavedPartition]] = []

    def get_locations(self, key: str) -> list[str]:
        """The external data files that a model names."""
        data = self._files.get(f"locations {key}")
        return data.decode().split("\0") if data else []

    def put_locations(self, key: str, locations: list[str]) -> None:
        if locations:
            self._files.put(f"locations {key}", "\0".join(locations).encode())

    def get(self, key: str) -> SavedPartition | None:
        record = self._record(key)
        return self._attach(record) if record and all(map(self._map, record.blobs)) else None

    def put(self, key: str, encoded: SavedPartition) -> SavedPartition | None:
        """Writes only the arrays that the last record under this key lacks. Returns the value as `get` would."""
        digests = self._digests(encoded)
        wanted = {digests[name]: array for name, array in encoded.arrays.items()}
        last = self._record(key)
        blobs = [blob for blob in (last.blobs if last else ()) if wanted.keys() & blob.offsets and self._map(blob)]
        if len(blobs) >= _MOST_BLOBS:
            blobs = [max(blobs, key=lambda blob: self._contents[blob.checksum].size)]
        if new := {found: array for found, array in wanted.items() if all(found not in blob.offsets for blob in blobs)}:
            if not (blob := self._write(Layout(new))):
                return None
            blobs.append(blob)
        record = SavedRecord.of(encoded, digests, blobs)
        self._files.put(key, record.to_bytes())
        return self._attach(record)

    def _record(self, key: str) -> SavedRecord | None:
        data = self._files.get(key)
        return SavedRecord.from_bytes(data) if data else None

    def _attach(self, record: SavedRecord) -> SavedPartition:
        encoded = record.attach([self._contents[blob.checksum] for blob in record.blobs])
        self._attached = [*self._attached[:1], (record, encoded)]
        return encoded

    def _digests(self, encoded: SavedPartition) -> dict[str, str]:
        """Arrays that came from here are not read again, which would make them resident."""
        known = {
            (array.ctypes.data, array.nbytes): record.arrays[name][0]
            for record, attached in self._attached
            for name, array in attached.arrays.items()
        }
        return {
            name: known.get((array.ctypes.data, array.nbytes)) or array_digest(array)
            for name, array in encoded.arrays.items()
        }

    def _map(self, blob: Blob) -> bool:
        """Whether the cache has the blob, undamaged. A mapping outlives the eviction of its file."""
        with ignoring(OSError, ValueError), self._files.open(blob.checksum) as file:
            if blob.checksum not in self._contents:
                mapping = FileMapping.of(file.fileno())
                if mapping_digest(mapping) != blob.checksum:
                    return False
                self._contents[blob.checksum] = contents_of(mapping)
            return True
        return False

    def _write(self, layout: Layout) -> Blob | None:
        with ignoring(OSError):
            blob = self._files.write(layout.size, lambda file: layout.write(file.write), lambda blob: blob.checksum)
            return blob if self._map(blob) else None
        return None
