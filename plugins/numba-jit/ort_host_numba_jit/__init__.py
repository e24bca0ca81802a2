"""An ort-host provider that compiles models to vector code for this processor."""

from ort_host_numba_jit.provider import NumbaJitExecutionProvider

__all__ = ["NumbaJitExecutionProvider"]
