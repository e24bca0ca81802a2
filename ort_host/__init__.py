"""An ONNX inference runtime whose execution providers are plugins. Its API is spelled as onnxruntime spells it."""

from ort_host import errors
from ort_host.session.logs import set_default_logger_severity
from ort_host.session.options import GraphOptimizationLevel, RunOptions, SessionOptions
from ort_host.session.selection import get_available_providers
from ort_host.session.session import InferenceSession
from ort_host.session.signature import NodeArg

__all__ = [
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "errors",
    "get_available_providers",
    "set_default_logger_severity",
]
