"""From `TensorProto` to arrays, wherever the bytes are."""

import math
import mmap
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from ort_host.errors import InvalidGraph, NoSuchFile
from ort_host.graph.types import Array, numpy_dtype
from ort_host.graph.wire import SPAN_KEY

_PACKED_BITS: dict[int, int] = {
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}


class TensorReader:
    """Reads the tensors of one model. `source` holds its bytes, and external data lies beside `path`."""

    def __init__(self, source: BinaryIO | None = None, path: Path | None = None) -> None:
        self._source = source
        self._path = path
        self._mapped: dict[str, Array] = {}

    def dense(self, proto: TensorProto) -> Array:
        try:
            return self._dense(proto)
        except (ValueError, TypeError) as error:
            raise InvalidGraph(f"tensor '{proto.name}' is malformed: {error}") from error

    def sparse(self, proto: SparseTensorProto) -> Array:
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        try:
            dense = np.full(tuple(proto.dims), "" if values.dtype == object else 0, values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise InvalidGraph(f"sparse tensor '{proto.values.name}' is malformed: {error}") from error
        return dense

    def _dense(self, proto: TensorProto) -> Array:
        dtype, shape = numpy_dtype(proto.data_type), tuple(proto.dims)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {list(shape)}")
        place = {entry.key: entry.value for entry in proto.external_data}
        bits = _PACKED_BITS.get(proto.data_type, 8 * dtype.itemsize)
        size = (math.prod(shape) * bits + 7) // 8
        if proto.data_location == TensorProto.EXTERNAL:
            data = self._external(proto.name, place, size)
        elif SPAN_KEY in place:
            data = self._inline(place[SPAN_KEY], size)
        else:
            return numpy_helper.to_array(proto)
        if proto.data_type in _PACKED_BITS:
            return numpy_helper.to_array(TensorProto(data_type=proto.data_type, dims=shape, raw_data=data.tobytes()))
        return np.require(data.view(dtype).reshape(shape), requirements="A")

    def _inline(self, span: str, size: int) -> Array:
        offset, length = map(int, span.split(":"))
        _check_length(length, size)
        if self._source is None or offset + length > self._source.seek(0, 2):
            raise ValueError("its data lies outside the model")
        data = np.empty(size, np.uint8)
        self._source.seek(offset)
        _check_length(self._source.readinto(data), size)  # type: ignore[attr-defined]
        return data

    def _external(self, name: str, place: dict[str, str], size: int) -> Array:
        location, offset = place.get("location", ""), int(place.get("offset", 0))
        _check_length(int(place.get("length", size)), size)
        if location not in self._mapped:
            with self._locate(name, location).open("rb") as file:
                contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.seek(0, 2) else b""
            self._mapped[location] = np.frombuffer(contents, np.uint8)
        data = self._mapped[location]
        if not 0 <= offset <= len(data) - size:
            raise ValueError(f"it needs {size} bytes at {offset} of '{location}', which has only {len(data)}")
        return data[offset : offset + size]

    def _locate(self, name: str, location: str) -> Path:
        if self._path is None:
            raise InvalidGraph(f"tensor '{name}' is stored in '{location}', so the model must be loaded by its path")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InvalidGraph(f"tensor '{name}' is stored in '{location}', outside the model's folder")
        found = (self._path.parent / location).resolve()
        if not any(map(found.is_relative_to, [self._path.parent.resolve(), self._path.resolve().parent])):
            raise InvalidGraph(f"tensor '{name}' is stored in '{location}', which links outside the model's folder")
        if not found.is_file():
            raise NoSuchFile(f"tensor '{name}' is stored in '{location}', which must lie beside {self._path}")
        return found


def _check_length(length: int, size: int) -> None:
    if length != size:
        raise ValueError(f"its shape and type need {size} bytes, but it has {length}")
