"""What kernels are written with, and what compiles and runs them."""

from ort_host_numba_jit.native.builder import Builder
from ort_host_numba_jit.native.compiler import Kernel, assembly, link, load, object_code
from ort_host_numba_jit.native.memory import Pointer, Variable
from ort_host_numba_jit.native.pool import address_of, run
from ort_host_numba_jit.native.target import Target
from ort_host_numba_jit.native.values import Operand, Value

__all__ = [
    "Builder",
    "Kernel",
    "Operand",
    "Pointer",
    "Target",
    "Value",
    "Variable",
    "address_of",
    "assembly",
    "link",
    "load",
    "object_code",
    "run",
]
