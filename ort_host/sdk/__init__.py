"""Everything that a provider or a tool plugin needs, and the only module that one imports."""

from typing import TYPE_CHECKING

from ort_host._process.cache import DiskCache
from ort_host._process.collector import collecting_rarely
from ort_host._process.dumps import dump
from ort_host._process.forks import delay_forks
from ort_host._process.imports import lazy_exports
from ort_host._process.interruptions import is_interruption
from ort_host._process.limits import check_fits
from ort_host._process.packages import package_digest
from ort_host._process.records import Record
from ort_host._process.threads import default_thread_count
from ort_host.analysis.viewer import GraphViewer
from ort_host.errors import Fail, InvalidArgument
from ort_host.ir.graph import Graph, Node
from ort_host.ir.schemas import OperatorSchema
from ort_host.ir.types import Array, DType, ValueType, numpy_dtype
from ort_host.sdk._arena import Arena
from ort_host.sdk._capability import (
    ComputeCapability,
    FusedNodeAndGraph,
    MetaDef,
    NodeComputeInfo,
    SavedPartition,
    kernel_capabilities,
    make_compute_capability,
)
from ort_host.sdk._context import Run, SessionContext, current_run
from ort_host.sdk._hookspecs import hookimpl
from ort_host.sdk._kernel_info import OpKernelInfo
from ort_host.sdk._kernels import Compute, KernelDef, KernelRegistry
from ort_host.sdk._memory import (
    CPU,
    Allocator,
    AllocatorStats,
    AllocatorType,
    CpuAllocator,
    Destination,
    Device,
    DeviceTensor,
    MemoryInfo,
    MemType,
    Tensor,
)
from ort_host.sdk._provider import API_VERSION, CPU_PROVIDER, ExecutionProvider, HardwareDevice
from ort_host.sdk._transfers import DataTransferManager

if TYPE_CHECKING:
    from ort_host.analysis.patterns.attention import find_attentions
    from ort_host.analysis.patterns.gelu import find_gelus
    from ort_host.analysis.patterns.normalization import find_norms
    from ort_host.operators.activations import Activation
    from ort_host.operators.attention import AttentionForm, head_shape, padding_layout
    from ort_host.operators.caches import CacheForm
    from ort_host.operators.einsum import einsum_labels
    from ort_host.operators.experts import ExpertLayer, ExpertsForm
    from ort_host.operators.features import Encoding, FeatureScaling, Imputation
    from ort_host.operators.geometry import (
        Window,
        normalize_axes,
        normalize_axis,
        reshaped,
        slice_span,
        split_sizes,
        transposed_windows,
        windows,
    )
    from ort_host.operators.linear_models import LinearModel, SupportVectorMachine
    from ort_host.operators.recurrence import RecurrentForm
    from ort_host.operators.resizing import Sampling, axis_sampling, cubic_weights, resized_axes
    from ort_host.operators.rotary import RotaryForm
    from ort_host.operators.scores import Scoring
    from ort_host.operators.trees import TreeEnsemble
    from ort_host.sdk._partitions import create_supported_partitions, select_with_bodies
    from ort_host.sdk._random import random_generator
    from ort_host.sdk._shape_arithmetic import find_shape_arithmetic, size_operands
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "ort_host.analysis.patterns.attention": ["find_attentions"],
            "ort_host.analysis.patterns.gelu": ["find_gelus"],
            "ort_host.analysis.patterns.normalization": ["find_norms"],
            "ort_host.operators.activations": ["Activation"],
            "ort_host.operators.attention": ["AttentionForm", "head_shape", "padding_layout"],
            "ort_host.operators.caches": ["CacheForm"],
            "ort_host.operators.einsum": ["einsum_labels"],
            "ort_host.operators.experts": ["ExpertLayer", "ExpertsForm"],
            "ort_host.operators.features": ["Encoding", "FeatureScaling", "Imputation"],
            "ort_host.operators.geometry": [
                "Window",
                "normalize_axes",
                "normalize_axis",
                "reshaped",
                "slice_span",
                "split_sizes",
                "transposed_windows",
                "windows",
            ],
            "ort_host.operators.linear_models": ["LinearModel", "SupportVectorMachine"],
            "ort_host.operators.recurrence": ["RecurrentForm"],
            "ort_host.operators.resizing": ["Sampling", "axis_sampling", "cubic_weights", "resized_axes"],
            "ort_host.operators.rotary": ["RotaryForm"],
            "ort_host.operators.scores": ["Scoring"],
            "ort_host.operators.trees": ["TreeEnsemble"],
            "ort_host.sdk._partitions": ["create_supported_partitions", "select_with_bodies"],
            "ort_host.sdk._random": ["random_generator"],
            "ort_host.sdk._shape_arithmetic": ["find_shape_arithmetic", "size_operands"],
        },
    )

__all__ = [
    "API_VERSION",
    "CPU",
    "CPU_PROVIDER",
    "Activation",
    "Allocator",
    "AllocatorStats",
    "AllocatorType",
    "Arena",
    "Array",
    "AttentionForm",
    "CacheForm",
    "Compute",
    "ComputeCapability",
    "CpuAllocator",
    "DType",
    "DataTransferManager",
    "Destination",
    "Device",
    "DeviceTensor",
    "DiskCache",
    "Encoding",
    "ExecutionProvider",
    "ExpertLayer",
    "ExpertsForm",
    "Fail",
    "FeatureScaling",
    "FusedNodeAndGraph",
    "Graph",
    "GraphViewer",
    "HardwareDevice",
    "Imputation",
    "InvalidArgument",
    "KernelDef",
    "KernelRegistry",
    "LinearModel",
    "MemType",
    "MemoryInfo",
    "MetaDef",
    "Node",
    "NodeComputeInfo",
    "OpKernelInfo",
    "OperatorSchema",
    "Record",
    "RecurrentForm",
    "RotaryForm",
    "Run",
    "Sampling",
    "SavedPartition",
    "Scoring",
    "SessionContext",
    "SupportVectorMachine",
    "Tensor",
    "TreeEnsemble",
    "ValueType",
    "Window",
    "axis_sampling",
    "check_fits",
    "collecting_rarely",
    "create_supported_partitions",
    "cubic_weights",
    "current_run",
    "default_thread_count",
    "delay_forks",
    "dump",
    "einsum_labels",
    "find_attentions",
    "find_gelus",
    "find_norms",
    "find_shape_arithmetic",
    "head_shape",
    "hookimpl",
    "is_interruption",
    "kernel_capabilities",
    "make_compute_capability",
    "normalize_axes",
    "normalize_axis",
    "numpy_dtype",
    "package_digest",
    "padding_layout",
    "random_generator",
    "reshaped",
    "resized_axes",
    "select_with_bodies",
    "size_operands",
    "slice_span",
    "split_sizes",
    "transposed_windows",
    "windows",
]
