from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from ort_host.sdk import (
    ComputeCapability,
    ExecutionProvider,
    FusedNodeAndGraph,
    GraphViewer,
    InvalidArgument,
    NodeComputeInfo,
    SessionContext,
    create_supported_partitions,
    hookimpl,
)
from ort_host_openvino.partition import PROVIDER, Partition, core
from ort_host_openvino.support import objection


class OpenVINOExecutionProvider(ExecutionProvider):
    """OpenVINO takes and returns host memory on any of its devices, so the host sees a provider on the CPU."""

    type = PROVIDER
    api_version = 1

    def __init__(self, device_type: str = "CPU") -> None:
        super().__init__(device_type=device_type)
        if device_type != "CPU" and device_type not in (devices := core().available_devices):
            raise InvalidArgument(f"OpenVINO has no device {device_type!r} here, only {', '.join(devices)}")
        self._device_type = device_type

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return None if find_spec("openvino") else "OpenVINO is missing: pip install --no-deps openvino"

    @hookimpl
    def get_capability(self, graph: GraphViewer) -> list[ComputeCapability]:
        return create_supported_partitions(graph, graph.select(partial(objection, graph)))

    @hookimpl
    def compile(self, fused_nodes: Sequence[FusedNodeAndGraph], context: SessionContext) -> list[NodeComputeInfo]:
        return [NodeComputeInfo(Partition(fused.graph, context, self._device_type)) for fused in fused_nodes]
