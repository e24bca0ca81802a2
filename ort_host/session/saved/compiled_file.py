"""The format of compiled model files, which docs/deployment.md describes. Only `saved` needs the file to be trusted."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from ort_host._process.digests import PIECE, digest, digest_of_pieces, mapping_digest
from ort_host._process.imports import late_import
from ort_host._process.interruptions import ignoring
from ort_host._process.mappings import HUGE_PAGE, FileMapping
from ort_host._process.records import Record
from ort_host._process.system import open_replaceable
from ort_host.errors import Fail, InvalidProtobuf
from ort_host.sdk import Array, SavedPartition
from ort_host.session.saved.weights import Layout, SavedRecord, array_digest, contents_of

MAGIC = b"\x00ORTHOST"  # No protobuf message starts with a zero.
VERSION = 1

_HEADER = struct.Struct("<8sQQQ")
_MAPPING_GRANULARITY = 64 << 10  # On Windows, and on the systems with the largest pages.


class _Section(Record):
    offset: int
    size: int
    digest: str


class CompiledFile:
    """`key` says for which options, releases and processor its saved session is."""

    def __init__(self, source: str | bytes) -> None:
        self.name = source if isinstance(source, str) else "the given model"
        self._source = source
        try:
            with _open(self._source) as file:
                self._size = file.seek(0, io.SEEK_END)
                file.seek(0)
                _, version, offset, size = _HEADER.unpack(file.read(_HEADER.size))
            if version > VERSION:
                raise Fail(f"{self.name} is a compiled model of version {version}. Upgrade ort-host to open it.")
            contents = late_import("json").loads(self._read(_Section(offset, size, "")))
            self._model = self._section(contents["model"])
            self._data_files = {name: self._section(found) for name, found in contents["data_files"].items()}
            self._record, self._weights = self._section(contents["record"]), self._section(contents["weights"])
            self.key: str = contents["key"]
        except (struct.error, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self._damaged() from error

    @classmethod
    def sniff(cls, source: str | bytes) -> CompiledFile | None:
        """None for anything else, such as an ONNX model or a missing file."""
        head = source if isinstance(source, bytes) else b""
        with ignoring(OSError, ValueError):
            if isinstance(source, str) and os.path.isfile(source):
                with open(source, "rb", buffering=0) as file:
                    head = file.read(len(MAGIC))
        return cls(source) if head.startswith(MAGIC) else None

    def model(self) -> tuple[bytes, dict[str, bytes]]:
        """The ONNX model that it was compiled from, and that model's external data files."""
        if sum(section.size for section in (self._model, *self._data_files.values())) > self._size:
            raise self._damaged()
        return self._checked(self._model), {name: self._checked(found) for name, found in self._data_files.items()}

    def saved(self) -> SavedPartition:
        """What the session saved. It holds pickles and machine code."""
        return SavedRecord.from_bytes(self._checked(self._record)).attach([self._map(self._weights)])

    def _section(self, found: Any) -> _Section:
        section = _Section(**found)
        if not (type(section.offset) is type(section.size) is int):
            raise self._damaged()
        return section

    def _read(self, section: _Section) -> bytes:
        if not 0 <= section.offset <= section.offset + section.size <= self._size:
            raise self._damaged()
        with _open(self._source) as file:
            file.seek(section.offset)
            return file.read(section.size)

    def _checked(self, section: _Section) -> bytes:
        data = self._read(section)
        if digest(data) != section.digest:
            raise self._damaged()
        return data

    def _map(self, section: _Section) -> Array:
        if isinstance(self._source, bytes):
            room = np.empty(section.size + 64, np.uint8)
            contents = room[-room.ctypes.data % 64 :][: section.size]
            contents[:] = np.frombuffer(self._checked(section), np.uint8)
            contents.flags.writeable = False
            return contents
        with open(open_replaceable(os.path.realpath(self._source)), "rb") as file:
            mapping = FileMapping.of(file.fileno(), section.offset, section.size)
        if mapping_digest(mapping) != section.digest:
            raise self._damaged()
        return contents_of(mapping)

    def _damaged(self) -> InvalidProtobuf:
        return InvalidProtobuf(f"{self.name} is a damaged or truncated compiled model. Copy or compile it again.")


def write_compiled(
    file: BinaryIO, model: str | bytes, data_files: Mapping[str, str | bytes], key: str, saved: SavedPartition
) -> None:
    file.write(bytes(_HEADER.size))
    contents: dict[str, object] = {"key": key, "model": _append(file, model)}
    contents["data_files"] = {name: _append(file, source) for name, source in data_files.items()}
    digests = {name: array_digest(array) for name, array in saved.arrays.items()}
    layout = Layout({digests[name]: array for name, array in saved.arrays.items()})
    file.write(bytes(-file.tell() % (HUGE_PAGE if layout.size >= HUGE_PAGE else _MAPPING_GRANULARITY)))
    offset, blob = file.tell(), layout.write(file.write)
    contents["weights"] = asdict(_Section(offset, layout.size, blob.checksum))
    contents["record"] = _append(file, SavedRecord.of(saved, digests, [blob]).to_bytes())
    table = _append(file, late_import("json").dumps(contents).encode())
    file.seek(0)
    file.write(_HEADER.pack(MAGIC, VERSION, table["offset"], table["size"]))


def _open(source: str | bytes) -> BinaryIO:
    return open(source, "rb") if isinstance(source, str) else io.BytesIO(source)


def _append(file: BinaryIO, source: str | bytes) -> dict[str, Any]:
    def written(pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            file.write(piece)
            yield piece

    offset = file.tell()
    with _open(source) as stream:
        checksum = digest_of_pieces(written(iter(partial(stream.read, PIECE), b"")))
    return asdict(_Section(offset, file.tell() - offset, checksum))
