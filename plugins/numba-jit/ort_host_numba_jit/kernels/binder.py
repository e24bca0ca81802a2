"""The built-in function that makes the table for a call, so that neither many inputs nor new shapes cost any Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.kernels.operations import OPERATIONS
from ort_host_numba_jit.kernels.python_objects import Python
from ort_host_numba_jit.llvm import Builder, Pointer, Value
from ort_host_numba_jit.llvm.values import FLOAT32, INT64
from ort_host_numba_jit.runtime.sizes import FLOAT_FUNCTIONS, OPERATION_CODES

_SURELY_IN_RANGE = 2.0**62
_NEGATIVE_ZERO = -(2**31)
_ON_FLOATS = OPERATIONS | {"rint": Builder.rint, "reciprocal": lambda k, x: 1 / x}


class _Verdict(IntEnum):
    MISFIT = 0
    SAME = 1
    NEW = 2
    UNSURE = 3


class Bind(Record):
    """`bind(plan, last, inputs, threads, deciding)`. `runtime.binding` describes the plan, and what this returns."""

    def emit(self, k: Builder) -> None:
        _Binding(k).emit()


class _Rows:
    """A part of the plan: a count, and then so many rows."""

    def __init__(self, k: Builder, start: Pointer, width: int) -> None:
        self._k, self._width = k, width
        self.count, self.first = start.load(), start + 1
        self.end = self.first + self.count * width

    @contextmanager
    def each(self) -> Iterator[list[Value]]:
        """The number of each row, and its words."""
        with self._k.loop(self.count) as row:
            yield [row, *(self.first[row * self._width + column] for column in range(self._width))]


class _Binding:
    def __init__(self, k: Builder) -> None:
        self.k, self.py = k, Python(k)
        plan, self.last, self.inputs, self.threads, self.deciding = (self.py.arguments[n] for n in range(5))
        words = self.py.words(plan)
        self.deciding_count, self.kinds = words.load(), _Rows(k, words + 1, 2)
        self.initial = _Rows(k, self.kinds.end, 1)
        self.instructions = _Rows(k, self.initial.end, 4)
        self.sized_words = _Rows(k, self.instructions.end, 2)
        self.table = _Rows(k, self.sized_words.end, 1)
        self.verdict, self.count = k.variable(_Verdict.NEW.value), k.variable(0)

    def emit(self) -> None:
        k, py = self.k, self.py
        self._check_kinds()
        registers = py.allocate(self.initial.count)
        self._read_numbers(registers)
        self._compare_with_last(registers)
        with k.when(self.verdict.value == _Verdict.NEW):
            with k.loop(self.count.value, self.initial.count) as register:
                registers[register] = self.initial.first[register]
            self._evaluate(registers)
        result = k.variable(0)
        with k.when(py.call("PyErr_Occurred") == 0):
            with k.when(self.verdict.value <= _Verdict.SAME):
                result.value = py.truth(self.verdict.value)
            with k.otherwise():
                result.value = self._new_table(registers)
        py.free(registers)
        k.fail(result.value)

    def _check_kinds(self) -> None:
        py = self.py
        py.require(py.call("PyTuple_Size", self.inputs) == self.kinds.count)
        py.require(py.call("PyList_Size", self.deciding) == self.deciding_count)
        with self.kinds.each() as (position, rank, dtype):
            py.require_kind(py.call("PyTuple_GetItem", self.inputs, position), rank, dtype)

    def _read_numbers(self, registers: Pointer) -> None:
        """In the order of `describe`."""
        k, py = self.k, self.py

        def append(number: Value) -> None:
            registers[self.count.value] = number
            self.count.value += 1

        append(py.integer(self.threads))
        with self.kinds.each() as (position, rank, _):
            shape = py.shape(py.call("PyTuple_GetItem", self.inputs, position))
            with k.loop(rank) as axis:
                append(shape[axis])
        with k.loop(self.deciding_count) as position:
            append(py.integer(py.call("PyList_GetItem", self.deciding, position)))

    def _compare_with_last(self, registers: Pointer) -> None:
        k, differences = self.k, self.k.variable(0)
        with k.when(self.py.call("PyBytes_Size", self.last) != 0):
            numbers = self.py.words(self.last) + (self.table.count - self.count.value)
            with k.loop(self.count.value) as position:
                differences.value |= numbers[position] ^ registers[position]
            self._decide(differences.value == 0, _Verdict.SAME)

    def _decide(self, condition: Value, verdict: _Verdict) -> None:
        self.verdict.value = self.k.where(condition, verdict, self.verdict.value)

    def _evaluate(self, registers: Pointer) -> None:
        k, row = self.k, self.k.variable(0)
        with k.loop_while(lambda: (row.value < self.instructions.count) & (self.verdict.value == _Verdict.NEW)):
            code, left, right, result = (self.instructions.first[4 * row.value + column] for column in range(4))
            a, b = registers[left], registers[right]
            with k.when(code < 0):
                self._decide(-code & k.where(a < b, 1, k.where(a == b, 2, 4)) == 0, _Verdict.MISFIT)
            with k.otherwise():
                registers[result] = self._apply(code, a, b)
            row.value += 1

    def _apply(self, code: Value, a: Value, b: Value) -> Value:
        """It is unsure wherever Python's integers or NumPy's floats might give something else."""
        k, result = self.k, self.k.variable(0)

        result.value = k.where(code == OPERATION_CODES["max"], k.maximum(a, b), k.minimum(a, b))
        with k.when(code == OPERATION_CODES["+"]):
            result.value = a + b
            self._decide((a ^ result.value) & (b ^ result.value) < 0, _Verdict.UNSURE)
        with k.when(code == OPERATION_CODES["*"]):
            result.value = a * b
            self._decide(abs(a.astype(np.float64) * b.astype(np.float64)) > _SURELY_IN_RANGE, _Verdict.UNSURE)
        with k.when(code == OPERATION_CODES["//"]):
            remainder = a % b
            result.value = a // b - ((remainder != 0) & (remainder ^ b < 0)).astype(INT64)
            self._decide((b == 0) | (b == -1), _Verdict.UNSURE)
        with k.when(code >= OPERATION_CODES["float"]):
            result.value = self._apply_to_floats(code, a, b)
        return result.value

    def _apply_to_floats(self, code: Value, a: Value, b: Value) -> Value:
        k, operands = self.k, [bits.astype(np.int32).bitcast(FLOAT32) for bits in (a, b)]
        number = a.astype(np.float64).astype(FLOAT32)
        for name, function in FLOAT_FUNCTIONS.items():
            own = _ON_FLOATS[function.__name__](k, *operands[: function.nin])
            number = k.where(code == OPERATION_CODES[name], own, number)
        is_int = code == OPERATION_CODES["int"]
        is_odd = (number != number) | (a == _NEGATIVE_ZERO) | (b == _NEGATIVE_ZERO)
        self._decide(k.where(is_int, ~(abs(operands[0]) < _SURELY_IN_RANGE), is_odd), _Verdict.UNSURE)
        return k.where(is_int, operands[0].astype(INT64), number.bitcast(np.int32).astype(INT64))

    def _new_table(self, registers: Pointer) -> Value:
        k, py = self.k, self.py
        length = k.where(self.verdict.value == _Verdict.NEW, self.table.count * INT64.itemsize, 0)
        table = py.call("PyBytes_FromStringAndSize", self.table.first.address(), length)
        with k.when((table != 0) & (length != 0)):
            words = py.words(table)
            with self.sized_words.each() as (_, word, register):
                words[word] += registers[register]
            words[self.table.count - self.count.value - 1] = words.address()
        return table
