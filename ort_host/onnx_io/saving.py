"""Saves a model as the rewrites left it."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from ort_host import errors
from ort_host.errors import Fail
from ort_host.ir.graph import Graph
from ort_host.ir.metadata import ModelMetadata
from ort_host.onnx_io.export import to_model

FORMAT = "session.save_model_format"
DATA_FILE = "session.optimized_model_external_initializers_file_name"
LEAST_DATA_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"


def save(graph: Graph, metadata: ModelMetadata, file: str | os.PathLike[str], config: Mapping[str, str]) -> None:
    """Files are replaced whole, so that a failure leaves the old ones as they were."""
    path = Path(file)
    if path.suffix.lower() == ".ort" and config.get(FORMAT) != "ONNX":
        raise errors.NotImplemented(f"ort-host does not write the .ort format. Name the file {path.stem}.onnx.")
    model = _described(to_model(graph), metadata)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
            saved = Path(scratch, path.name)
            onnx.save(
                model,
                saved,
                "protobuf",
                save_as_external_data=DATA_FILE in config,
                location=config.get(DATA_FILE),
                size_threshold=int(config.get(LEAST_DATA_BYTES, 1024)),
            )
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file == saved):
                file.replace(path.parent / file.name)
    except EncodeError as error:
        raise Fail(f"the optimized model is over 2 GB. Name a file for its weights in {DATA_FILE}.") from error
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise Fail(f"cannot write the optimized model {path}: {getattr(error, 'strerror', error)}") from error


def _described(model: onnx.ModelProto, metadata: ModelMetadata) -> onnx.ModelProto:
    model.producer_name = metadata.producer_name
    model.domain = metadata.domain
    model.doc_string = metadata.description
    model.model_version = metadata.version
    model.graph.doc_string = metadata.graph_description
    onnx.helper.set_model_props(model, metadata.custom_metadata_map)
    return model
