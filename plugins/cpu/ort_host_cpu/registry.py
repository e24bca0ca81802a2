"""The one registry that every file of kernels adds to."""

from ort_host.sdk import CPU_PROVIDER, KernelRegistry

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"

kernels = KernelRegistry(CPU_PROVIDER, opsets={"": 29, ML: 5, MICROSOFT: 1})
