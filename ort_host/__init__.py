"""An ONNX inference runtime whose execution providers are plugins. Its API is spelled as onnxruntime spells it."""

from typing import TYPE_CHECKING

from ort_host._process.collector import making_lasting_objects

with making_lasting_objects():
    # NumPy comes first. Many imports deep, its own would make CPython map and unmap a block of frames for each call.
    import numpy  # noqa: F401

    from ort_host import errors
    from ort_host._process.imports import lazy_exports
    from ort_host.engine.partition.assignments import AssignedNode as OrtEpAssignedNode
    from ort_host.engine.partition.assignments import Assignment as OrtEpAssignedSubgraph
    from ort_host.ir.metadata import ModelMetadata
    from ort_host.sdk import AllocatorType as OrtAllocatorType
    from ort_host.sdk import MemoryInfo as OrtMemoryInfo
    from ort_host.sdk import MemType as OrtMemType
    from ort_host.sdk._memory import OrtDeviceMemoryType, OrtMemoryInfoDeviceType
    from ort_host.session.environment import (
        disable_telemetry_events,
        enable_telemetry_events,
        get_all_providers,
        get_build_info,
        get_device,
        get_version_string,
        has_collective_ops,
        preload_dlls,
        print_debug_info,
        set_default_logger_verbosity,
        set_global_thread_pool_sizes,
    )
    from ort_host.session.logs import set_default_logger_callback, set_default_logger_severity
    from ort_host.session.model.signature import NodeArg
    from ort_host.session.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from ort_host.session.selection import get_available_providers
    from ort_host.session.session import InferenceSession
    from ort_host.session.tensors.shared_allocators import (
        OrtArenaCfg,
        create_and_register_allocator,
        register_allocator,
        unregister_allocator,
    )
    from ort_host.session.tensors.values import OrtValue

if TYPE_CHECKING:
    from ort_host.sdk._random import set_seed
    from ort_host.session.adapters.lora import AdapterFormat, LoraAdapter
    from ort_host.session.compiler import ModelCompiler, OrtCompileApiFlags
    from ort_host.session.hardware.kinds import OrtDevice, OrtDeviceVendorId, OrtHardwareDeviceType
    from ort_host.session.hardware.listing import OrtEpDevice, OrtHardwareDevice, OrtSyncStream, get_ep_devices
    from ort_host.session.hardware.memory import create_and_register_allocator_v2
    from ort_host.session.hardware.policies import OrtExecutionProviderDevicePolicy
    from ort_host.session.tensors.binding import IOBinding, SessionIOBinding
    from ort_host.session.tensors.vectors import OrtValueVector, copy_tensors
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "ort_host.sdk._random": ["set_seed"],
            "ort_host.session.adapters.lora": ["AdapterFormat", "LoraAdapter"],
            "ort_host.session.compiler": ["ModelCompiler", "OrtCompileApiFlags"],
            "ort_host.session.hardware.kinds": ["OrtDevice", "OrtDeviceVendorId", "OrtHardwareDeviceType"],
            "ort_host.session.hardware.listing": [
                "OrtEpDevice",
                "OrtHardwareDevice",
                "OrtSyncStream",
                "get_ep_devices",
            ],
            "ort_host.session.hardware.memory": ["create_and_register_allocator_v2"],
            "ort_host.session.hardware.policies": ["OrtExecutionProviderDevicePolicy"],
            "ort_host.session.tensors.binding": ["IOBinding", "SessionIOBinding"],
            "ort_host.session.tensors.vectors": ["OrtValueVector", "copy_tensors"],
        },
    )

__version__ = version = get_version_string()
package_name = "ort-host"

__all__ = [
    "AdapterFormat",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "LoraAdapter",
    "ModelCompiler",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtCompileApiFlags",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSyncStream",
    "OrtValue",
    "OrtValueVector",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "errors",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "package_name",
    "preload_dlls",
    "print_debug_info",
    "register_allocator",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_allocator",
    "version",
]
