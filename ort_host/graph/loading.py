"""From a path, bytes or a `ModelProto` to a graph."""

import hashlib
import io
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from ort_host.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile
from ort_host.graph.ir import Constants, Graph, Model
from ort_host.graph.reader import GraphReader, read_opsets
from ort_host.graph.schemas import Schemas
from ort_host.graph.tensors import TensorReader
from ort_host.graph.wire import strip_weights

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def load(source: ModelSource, schemas: Schemas) -> tuple[Graph, ModelMetadata]:
    """The model's top graph, without inferred types. Nothing in it refers to the model file afterwards."""
    if isinstance(source, ModelProto):
        return _read(source, schemas, TensorReader(), None)
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return _read(_parse(data, "the given bytes"), schemas, TensorReader(io.BytesIO(data)), None)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source)
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise InvalidArgument(f"{path} is empty")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                proto = _parse(mapped, str(path))
            return _read(proto, schemas, TensorReader(file, path), path)
    except OSError as error:
        raise NoSuchFile(f"cannot read the model {path}: {error.strerror}") from error


def _parse(data: bytes | mmap.mmap, origin: str) -> ModelProto:
    try:
        return onnx.load_model_from_string(strip_weights(data))
    except DecodeError as error:
        raise InvalidProtobuf(f"cannot parse {origin} as an ONNX model: {error}") from error


def _read(proto: ModelProto, schemas: Schemas, tensors: TensorReader, path: Path | None) -> tuple[Graph, ModelMetadata]:
    if not proto.HasField("graph"):
        raise InvalidArgument("the model is empty: it has no graph")
    if proto.ir_version > onnx.IR_VERSION:
        raise Fail(
            f"the model has IR version {proto.ir_version}, but the newest known is {onnx.IR_VERSION}. Upgrade onnx."
        )
    location = None if path is None else str(path)
    model = Model(read_opsets(proto.opset_import), proto.ir_version, schemas, location, _fingerprint(proto, location))
    graph = GraphReader(model, Constants(), tensors, proto.functions).read(proto.graph)
    model.checked_inputs.update(name for name in graph.inputs if name not in model.input_defaults)
    metadata = ModelMetadata(
        proto.producer_name,
        proto.graph.name,
        proto.graph.doc_string,
        proto.domain,
        proto.doc_string,
        proto.model_version,
        {entry.key: entry.value for entry in proto.metadata_props},
    )
    return graph, metadata


def _fingerprint(proto: ModelProto, path: str | None) -> int:
    """Tells models apart by path, or else by the names of their values. It ignores weights, so it is no cache key."""
    graph = proto.graph
    names = path or [value.name for value in graph.input] + [name for node in graph.node for name in node.output]
    return int.from_bytes(hashlib.blake2b(ascii(names).encode(), digest_size=8).digest())
