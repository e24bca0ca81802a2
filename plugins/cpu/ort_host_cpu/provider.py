from typing import Any

from ort_host.sdk import CPU_PROVIDER, Arena, CpuAllocator, ExecutionProvider, KernelRegistry, MemoryInfo, hookimpl
from ort_host_cpu.kernels import kernels


class CPUExecutionProvider(ExecutionProvider):
    """Accepts and ignores any option, as onnxruntime's does."""

    type = CPU_PROVIDER
    default_priority = 0

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.insert_allocator(Arena(CpuAllocator(MemoryInfo("Cpu"))))

    @hookimpl
    def kernel_registry(self) -> KernelRegistry:
        return kernels
