"""The machine code that every variant needs. A process loads the first that it is given, and never frees it."""

import ctypes
from collections.abc import Callable
from typing import Literal

import numpy as np

from ort_host.sdk import Array
from ort_host_numba_jit.runtime.abi import Known
from ort_host_numba_jit.runtime.executable import Code
from ort_host_numba_jit.runtime.loader import LoadedCode

_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)
_FAST_CALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class _Method(ctypes.Structure):
    """PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Resident:
    is_loaded = False
    enter: Callable[..., bytes]
    bind: Callable[..., bytes | bool]
    again: Callable[..., list[Array] | Literal[False]]

    def load(self, code: Code) -> None:
        if not self.is_loaded:
            loaded, known, empty = LoadedCode(code), (ctypes.c_uint64 * len(Known))(), np.empty
            known[Known.DRIVER], worker, *entries = loaded.entries
            known[Known.ARRAY_TYPE], known[Known.EMPTY] = id(np.ndarray), id(empty)
            known[Known.HEADER_BYTES] = object.__basicsize__
            names = b"enter", b"bind", b"again"
            methods = [_Method(name, entry, _FAST_CALL, None) for name, entry in zip(names, entries, strict=True)]
            _keep_for_ever((loaded, known, empty, methods))
            self.enter, self.bind, self.again = (
                _new_builtin(ctypes.addressof(method), ctypes.addressof(known), None) for method in methods
            )
            self.serve = _Kernel(worker)
            self.is_loaded = True


resident = _Resident()
