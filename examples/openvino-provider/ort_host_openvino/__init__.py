"""An ort-host provider that hands partitions to OpenVINO."""

from ort_host_openvino.provider import OpenVINOExecutionProvider

__all__ = ["OpenVINOExecutionProvider"]
