"""Reads and writes ONNX, and asks the onnx package about its operators.

onnx is slow to import, so the layers above call `onnx_io.load` and the like, which import it on first use. Only
`schemas`, `sources` and `data_folders` can be imported without it.
"""

from typing import TYPE_CHECKING

from ort_host._process.imports import lazy_exports

if TYPE_CHECKING:
    from onnx import ModelProto as ModelProto

    from ort_host.onnx_io.data_folders import find_data_file as find_data_file
    from ort_host.onnx_io.export import to_model as to_model
    from ort_host.onnx_io.functions import inline_function as inline_function
    from ort_host.onnx_io.inference import infer_standard as infer_standard
    from ort_host.onnx_io.loading import load as load
    from ort_host.onnx_io.loading import read_header as read_header
    from ort_host.onnx_io.loading import serialized as serialized
    from ort_host.onnx_io.saving import save as save
    from ort_host.onnx_io.standard import NEWEST_OPSETS as NEWEST_OPSETS
    from ort_host.onnx_io.standard import standard_schema as standard_schema
    from ort_host.onnx_io.tensors import from_stored as from_stored
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "ort_host.onnx_io.data_folders": ["find_data_file"],
            "ort_host.onnx_io.standard": ["NEWEST_OPSETS", "standard_schema"],
            "ort_host.onnx_io.tensors": ["from_stored"],
            "ort_host.onnx_io.inference": ["infer_standard"],
            "ort_host.onnx_io.functions": ["inline_function"],
            "ort_host.onnx_io.loading": ["load", "read_header", "serialized"],
            "ort_host.onnx_io.saving": ["save"],
            "ort_host.onnx_io.export": ["to_model"],
        },
    )
