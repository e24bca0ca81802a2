"""Python's objects, as a built-in function sees them that is called by the convention METH_FASTCALL.

It calls Python's stable ABI, and reads the fields of an array that NumPy's macros compile into every extension.
"""

from enum import IntEnum

import numpy as np

from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.values import INT64, as_index
from ort_host_numba_jit.runtime.abi import Known

_C_CONTIGUOUS = 1
_EQUAL = 2


class _Field(IntEnum):
    """The words of PyArrayObject, after the header of every object. RANK and FLAGS have 32 bits."""

    TYPE = -1
    DATA = 0
    RANK = 1
    SHAPE = 2
    DTYPE = 5
    FLAGS = 6


class Python:
    """An object is its address. Returning 0 raises the exception that one of Python's functions has set."""

    def __init__(self, k: Builder) -> None:
        self.k, self.arguments = k, k.bases
        self.known = k.pointer_at(self.integer(k.args.address()), INT64)

    def call(self, function: str, *arguments: Index) -> Value:
        """One that takes and gives whole words."""
        return self.k.intrinsic(function, INT64, 1, *(as_index(self.k.function, each) for each in arguments))

    def test(self, function: str, *arguments: Value) -> Value:
        """Whether one that gives an `int` gives other than 0."""
        return self.k.intrinsic(function, np.int32, 1, *arguments).astype(bool)

    def do(self, function: str, argument: Value) -> None:
        self.k.function.call(function, "void", ("i64", argument.name))

    def integer(self, number: Value) -> Value:
        return self.call("PyLong_AsSsize_t", number)

    def truth(self, value: Index) -> Value:
        return self.call("PyBool_FromLong", value)

    def require(self, condition: Value) -> None:
        """Else the function gives False."""
        with self.k.when(~condition):
            self.k.fail(self.truth(0))

    def require_kind(self, item: Value, rank: Value, dtype: Value) -> None:
        """That it is a contiguous array of this rank and dtype."""
        self.require(self.is_array(item))
        self.require((self._rank(item) == rank) & self._is_contiguous(item) & self._has_dtype(item, dtype))

    def words(self, data: Value) -> Pointer:
        """Of a `bytes`."""
        return self.k.pointer_at(self.call("PyBytes_AsString", data), INT64)

    def allocate(self, count: Value) -> Pointer:
        """Words that the caller must `free`."""
        memory = self.call("PyMem_Malloc", count * INT64.itemsize)
        with self.k.when(memory == 0):
            self.k.fail(self.call("PyErr_NoMemory"))
        return self.k.pointer_at(memory, INT64)

    def free(self, words: Pointer) -> None:
        self.do("PyMem_Free", words.address())

    def is_array(self, item: Value) -> Value:
        return self.test("PyType_IsSubtype", self._field(item, _Field.TYPE).load(), self.known[Known.ARRAY_TYPE])

    def data(self, array: Value) -> Value:
        return self._field(array, _Field.DATA).load()

    def shape(self, array: Value) -> Pointer:
        return self.k.pointer_at(self._field(array, _Field.SHAPE).load(), INT64)

    def _rank(self, array: Value) -> Value:
        return self._field(array, _Field.RANK).cast(np.int32).load().astype(INT64)

    def _is_contiguous(self, array: Value) -> Value:
        return (self._field(array, _Field.FLAGS).cast(np.int32).load() & _C_CONTIGUOUS).astype(bool)

    def _has_dtype(self, array: Value, dtype: Value) -> Value:
        operands = self._field(array, _Field.DTYPE).load(), dtype, self.k.constant(_EQUAL, np.int32)
        is_equal: Value = self.k.intrinsic("PyObject_RichCompareBool", np.int32, 1, *operands) == 1
        return is_equal

    def _field(self, item: Value, field: _Field) -> Pointer:
        return self.k.pointer_at(item + self.known[Known.HEADER_BYTES], INT64) + field.value
