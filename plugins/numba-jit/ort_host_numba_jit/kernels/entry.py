"""The functions through which Python enters native code. They are built-in ones, as ctypes would take far longer."""

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.kernels.python_objects import Python
from ort_host_numba_jit.llvm.atomics import Atomic
from ort_host_numba_jit.llvm.builder import Builder
from ort_host_numba_jit.llvm.memory import Pointer
from ort_host_numba_jit.llvm.values import INT64, Value
from ort_host_numba_jit.runtime.abi import THREADS, Base, Known

_DRIVER_WORDS = 5
_HEAD_WORDS = 7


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
        stopped = _drive(py, words, bases, first_call, local)
        py.free(bases)
        words[1] = stopped
        k.fail(py.call("PyBytes_FromStringAndSize", words.address(), k.where(stopped == 0, 0, 2 * INT64.itemsize)))


class Again(Record):
    """`again(kept, words, forms, inputs, board)` checks inputs, makes outputs and runs. See `runtime.repeating`."""

    def emit(self, k: Builder) -> None:
        py = Python(k)
        words, forms, inputs = py.words(py.arguments[1]), py.arguments[2], py.arguments[3]
        table, local_bytes, threads, scratch, local, flag, input_count = (words[n] for n in range(_HEAD_WORDS))
        board, workers = py.integer(py.arguments[4]), k.variable(1)
        with k.when(board != 0):
            workers.value = Atomic(k.pointer_at(board, INT64) + THREADS).load()
        py.require((workers.value >= threads) & (py.call("PyTuple_Size", inputs) == input_count))
        _require_alike(py, inputs, input_count, words + _HEAD_WORDS)

        output_count, is_taken = py.call("PyList_Size", forms), Atomic(k.pointer_at(flag, INT64))
        bases = py.allocate(input_count + output_count + Base.ARGUMENTS.value)
        with k.when(~is_taken.replace(0, 1)):
            py.free(bases)
            k.fail(py.truth(0))
        bases[Base.ZERO], bases[Base.STOP_FLAG], bases[Base.SCRATCH] = 0, k.words(0).address(), scratch
        arguments, outputs = bases + Base.ARGUMENTS.value, py.call("PyList_New", output_count)

        def release() -> None:
            is_taken.store(0)
            py.free(bases)

        def give_up(when: Value, *, is_raising: bool = True) -> None:
            with k.when(when):
                release()
                py.do("Py_DecRef", outputs)
                k.fail(0 if is_raising else py.truth(0))

        give_up(outputs == 0)
        with k.loop(input_count) as position:
            arguments[position] = py.data(py.call("PyTuple_GetItem", inputs, position))
        with k.loop(output_count) as position:
            array = py.call("PyObject_CallObject", py.known[Known.EMPTY], py.call("PyList_GetItem", forms, position))
            give_up(array == 0)
            py.test("PyList_SetItem", outputs, position, array)
            arguments[input_count + position] = py.data(array)
        settings = k.words(0, table, board, local_bytes, threads)
        give_up(_drive(py, settings, bases, k.constant(0, INT64), local) != 0, is_raising=False)
        release()
        k.fail(outputs)


def _require_alike(py: Python, inputs: Value, count: Value, first_row: Pointer) -> None:
    k, row = py.k, py.k.variable(first_row)
    with k.loop(count) as position:
        array = py.call("PyTuple_GetItem", inputs, position)
        rank, dtype, length = (row.value[n] for n in range(3))
        py.require_kind(array, rank, dtype)
        shape = row.value + 3
        with k.loop(rank) as axis:
            py.require(py.shape(array)[axis] == shape[axis])
        with k.loop(length) as place:
            py.require(k.pointer_at(py.data(array), np.uint8)[place].astype(INT64) == shape[rank + place])
        row.value = shape + (rank + length)


def _drive(py: Python, words: Pointer, bases: Pointer, first_call: Value, local: Value) -> Value:
    k, state = py.k, py.call("PyEval_SaveThread")
    stopped = k.call(py.known[Known.DRIVER], words, bases, k.pointer_at(first_call, INT64), k.pointer_at(local, INT64))
    py.do("PyEval_RestoreThread", state)
    return stopped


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
