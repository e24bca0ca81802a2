"""An ONNX inference runtime whose execution providers are plugins. Its API is spelled as onnxruntime spells it."""

from ort_host import errors
from ort_host.sdk import AllocatorType as OrtAllocatorType
from ort_host.sdk import MemoryInfo as OrtMemoryInfo
from ort_host.sdk import MemType as OrtMemType
from ort_host.session.binding import IOBinding
from ort_host.session.logs import set_default_logger_severity
from ort_host.session.options import GraphOptimizationLevel, RunOptions, SessionOptions
from ort_host.session.selection import get_available_providers
from ort_host.session.session import InferenceSession
from ort_host.session.shared_allocators import (
    OrtArenaCfg,
    create_and_register_allocator,
    register_allocator,
    unregister_allocator,
)
from ort_host.session.signature import NodeArg
from ort_host.session.values import OrtValue

__all__ = [
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "create_and_register_allocator",
    "errors",
    "get_available_providers",
    "register_allocator",
    "set_default_logger_severity",
    "unregister_allocator",
]
