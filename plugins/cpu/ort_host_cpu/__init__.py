"""NumPy kernels for every ONNX operator: the provider that every other one falls back on."""

from ort_host_cpu.provider import CPUExecutionProvider

__all__ = ["CPUExecutionProvider"]
