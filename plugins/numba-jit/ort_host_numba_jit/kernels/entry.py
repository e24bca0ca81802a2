"""The function through which Python enters native code. It is a built-in function, as ctypes would take far longer."""

from ort_host.sdk import Record
from ort_host_numba_jit.kernels.python_objects import Python
from ort_host_numba_jit.llvm.builder import Builder
from ort_host_numba_jit.llvm.memory import Pointer
from ort_host_numba_jit.llvm.values import INT64, Value
from ort_host_numba_jit.runtime.abi import Known

_DRIVER_WORDS = 5


class Entry(Record):
    """`enter(table, board, local_bytes, threads, local, first_call, bases)` calls the driver without the GIL.

    `bases` is a list of addresses and contiguous arrays. It returns no bytes when all is done, and otherwise two words:
    the driver's status and result.
    """

    def emit(self, k: Builder) -> None:
        py = Python(k)
        *settings, local, first_call = (py.integer(py.arguments[position]) for position in range(_DRIVER_WORDS + 1))
        words = k.words(0, *settings)
        bases = _addresses(k, py, py.arguments[_DRIVER_WORDS + 1])
        state = py.call("PyEval_SaveThread")
        rest = k.pointer_at(first_call, INT64), k.pointer_at(local, INT64)
        stopped = k.call(py.known[Known.DRIVER], words, bases, *rest)
        py.do("PyEval_RestoreThread", state)
        py.free(bases)
        words[1] = stopped
        k.fail(py.call("PyBytes_FromStringAndSize", words.address(), k.where(stopped == 0, 0, 2 * INT64.itemsize)))


def _addresses(k: Builder, py: Python, items: Value) -> Pointer:
    count = py.call("PyList_Size", items)
    addresses = py.allocate(count)
    with k.loop(count) as position:
        item = py.call("PyList_GetItem", items, position)
        with k.when(py.is_array(item)):
            addresses[position] = py.data(item)
        with k.otherwise():
            addresses[position] = py.integer(item)
    return addresses
