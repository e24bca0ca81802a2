"""Typed scalars and vectors whose operators emit instructions."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ort_host_numba_jit.llvm.function import Function

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = "bool | int | float | np.number[Any] | np.bool_"
Operand: TypeAlias = "Value | Number"

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)

_MOST_FACTOR = 256

# Each operator's instruction by the kind of its dtype: float, signed, unsigned or bool.
_INSTRUCTIONS = {
    "+": {"f": "fadd", "i": "add", "u": "add"},
    "-": {"f": "fsub", "i": "sub", "u": "sub"},
    "*": {"f": "fmul", "i": "mul", "u": "mul"},
    "/": {"f": "fdiv", "i": "sdiv", "u": "udiv"},
    "//": {"i": "sdiv", "u": "udiv"},
    "%": {"f": "frem", "i": "srem", "u": "urem"},
    "&": dict.fromkeys("iub", "and"),
    "|": dict.fromkeys("iub", "or"),
    "^": dict.fromkeys("iub", "xor"),
    "<<": {"i": "shl", "u": "shl"},
    ">>": {"i": "ashr", "u": "lshr"},
    "==": {"f": "fcmp oeq", "i": "icmp eq", "u": "icmp eq", "b": "icmp eq"},
    "!=": {"f": "fcmp une", "i": "icmp ne", "u": "icmp ne", "b": "icmp ne"},
    "<": {"f": "fcmp olt", "i": "icmp slt", "u": "icmp ult", "b": "icmp ult"},
    "<=": {"f": "fcmp ole", "i": "icmp sle", "u": "icmp ule", "b": "icmp ule"},
    ">": {"f": "fcmp ogt", "i": "icmp sgt", "u": "icmp ugt", "b": "icmp ugt"},
    ">=": {"f": "fcmp oge", "i": "icmp sge", "u": "icmp uge", "b": "icmp uge"},
}


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind in "iub":
        element = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    elif dtype in (np.float32, np.float64):
        element = "float" if dtype == FLOAT32 else "double"
    else:
        raise TypeError(f"kernels cannot compute in {dtype}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def overload_suffix(dtype: DType, lanes: int) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else llvm_type(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def _apply(symbol: str, a: Value, b: Value) -> Value:
    instruction = _INSTRUCTIONS[symbol].get(a.dtype.kind)
    if instruction is None:
        raise TypeError(f"{symbol} is not defined for {a.dtype}")
    result = a.derive(f"{instruction} {a}, {b.name}", BOOL if "cmp" in instruction else a.dtype)
    if symbol in ("+", "-", "*"):
        result.factor = math.gcd(a.factor * b.factor, _MOST_FACTOR) if symbol == "*" else math.gcd(a.factor, b.factor)
    return result


def _divide(symbol: str, a: Value, b: Value) -> Value:
    """Integer division, kept from the two divisors that trap."""
    if a.dtype.kind == "f" or (b.number is not None and b.number > 0):
        return _apply(symbol, a, b)
    traps = (b == 0) | (b == -1) if a.dtype.kind == "i" else b == 0
    result = _apply(symbol, a, where(traps, 1, b))
    return result if symbol == "%" else where(traps, a * b, result)


def _shift(symbol: str, a: Value, b: Value) -> Value:
    """A shift that, unlike LLVM's, is defined for any distance."""
    bits = 8 * a.dtype.itemsize
    if b.number is not None and 0 <= b.number < bits:
        return _apply(symbol, a, b)
    shifted_out = a >> (bits - 1) if symbol == ">>" and a.dtype.kind == "i" else 0
    return where((b >= 0) & (b < bits), _apply(symbol, a, b), shifted_out)


_Binary: TypeAlias = Callable[["Value", Operand], "Value"]


def _operators(symbol: str, emit: Callable[[str, Value, Value], Value] = _apply) -> tuple[_Binary, _Binary]:
    """An operator's method and its reflection."""

    def forward(self: Value, other: Operand) -> Value:
        if not isinstance(other, Value | int | float | np.generic):
            return NotImplemented
        return emit(symbol, *unify(self.function, self, other))

    def reflected(self: Value, other: Operand) -> Value:
        return emit(symbol, *unify(self.function, other, self))

    return forward, reflected


class Value:
    """A scalar (one lane) or a vector of one NumPy dtype.

    Operands must share a dtype; Python numbers take the other operand's, and scalars broadcast. Integers wrap. Their
    `/`, `//` and `%` truncate as in C, give 0 for a divisor of 0, and never trap. Comparisons give bool values.
    Each operator on floats rounds its result: only `Builder.fma` joins two.
    """

    __slots__ = ("dtype", "factor", "function", "is_argument", "lanes", "may_be_nan", "name", "number")
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __init__(self, function: Function, name: str, dtype: DType, lanes: int = 1, number: float | None = None):
        self.function = function
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.number = number
        """What every lane holds, if this is a constant."""
        self.is_argument = False
        self.may_be_nan = number is None or number != number
        self.factor = number if isinstance(number, int) else 1
        """An integer is known to be a multiple of this."""

    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __truediv__, __rtruediv__ = _operators("/", _divide)
    __floordiv__, __rfloordiv__ = _operators("//", _divide)
    __mod__, __rmod__ = _operators("%", _divide)
    __and__, __rand__ = _operators("&")
    __or__, __ror__ = _operators("|")
    __xor__, __rxor__ = _operators("^")
    __lshift__, __rlshift__ = _operators("<<", _shift)
    __rshift__, __rrshift__ = _operators(">>", _shift)
    __lt__, __gt__ = _operators("<")
    __le__, __ge__ = _operators("<=")

    def __eq__(self, other: Any) -> Any:
        return _apply("==", *unify(self.function, self, other))

    def __ne__(self, other: Any) -> Any:
        return _apply("!=", *unify(self.function, self, other))

    def __neg__(self) -> Value:
        return self.derive(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        ones: Number = ~self.dtype.type(0)
        return self ^ ones

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return elementwise("fabs", self)
        return maximum(self, -self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use k.when, k.where, & or |")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __repr__(self) -> str:
        return f"Value({self.dtype.type.__name__} {self.name}, {self.lanes}, {self.factor}, {self.may_be_nan})"

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def derive(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        """The result of an instruction, which has this value's dtype and lanes unless others are given."""
        name = self.function.compute(instruction)
        return Value(self.function, name, self.dtype if dtype is None else dtype, lanes or self.lanes)

    def astype(self, dtype: DTypeLike) -> Value:
        """Convert as NumPy does. NaN, or a float far out of an integer's range, becomes some valid integer."""
        source, goal = self.dtype, np.dtype(dtype)
        if goal == source:
            return self
        if goal == BOOL:
            nonzero: Value = self != 0
            return nonzero
        if source.kind == "f" and goal.kind != "f":
            return self._to_integer(goal)
        if source.kind == "f":
            return self._convert("fpext" if goal.itemsize > source.itemsize else "fptrunc", goal)
        if goal.kind == "f":
            return self._convert("sitofp" if source.kind == "i" else "uitofp", goal)
        if source == BOOL or goal.itemsize > source.itemsize:
            return self._convert("sext" if source.kind == "i" else "zext", goal)
        return self._convert("trunc" if goal.itemsize < source.itemsize else "bitcast", goal)

    def _convert(self, instruction: str, dtype: DType, lanes: int | None = None) -> Value:
        return self.derive(f"{instruction} {self} to {llvm_type(dtype, lanes or self.lanes)}", dtype, lanes)

    def _to_integer(self, goal: DType) -> Value:
        """Go through a signed integer of at least 32 bits and wrap from there, as C compilers do."""
        result = self._convert("fptosi", np.dtype(np.int32) if np.can_cast(goal, np.int32) else INT64)
        if goal == np.uint64:
            result = where(self < 0, result.astype(goal), self._convert("fptoui", goal))
        return result.derive(f"freeze {result}").astype(goal)

    def bitcast(self, dtype: DTypeLike) -> Value:
        """The same bits as another dtype. The number of lanes changes if the element size does."""
        goal = np.dtype(dtype)
        lanes, rest = divmod(self.lanes * self.dtype.itemsize, goal.itemsize)
        if rest or BOOL in (self.dtype, goal):
            raise TypeError(f"{self.lanes} lanes of {self.dtype} cannot be read as {goal}")
        return self._convert("bitcast", goal, lanes)

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane. A vector that already has those lanes is returned as it is."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes do not broadcast to {lanes}")
        if self.number is not None:
            return constant(self.function, self.number, self.dtype, lanes)
        vector = llvm_type(self.dtype, lanes)
        # Where it guesses that registers are short, LLVM would leave this inside a loop.
        compute = partial(self.function.compute, in_prologue=self.is_argument)
        first = compute(f"insertelement {vector} poison, {self}, i32 0")
        name = compute(f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")
        spread = Value(self.function, name, self.dtype, lanes)
        spread.may_be_nan = self.may_be_nan
        return spread

    def lane(self, index: int | Value) -> Value:
        if self.lanes == 1:
            return self
        return self.derive(f"extractelement {self}, {as_index(self.function, index)}", lanes=1)

    def with_lane(self, index: int | Value, scalar: Operand) -> Value:
        element = as_value(self.function, scalar, self.dtype)
        if self.lanes == 1:
            return element
        return self.derive(f"insertelement {self}, {element}, {as_index(self.function, index)}")

    def shuffle(self, indices: Sequence[int], other: Operand | None = None) -> Value:
        """The lanes at `indices`, of any count. Those of `other` are numbered after this vector's."""
        first, second = unify(self.function, self, self if other is None else other)
        if len(indices) == 1 or first.lanes == 1:
            picked = [(first, second)[index // first.lanes].lane(index % first.lanes) for index in indices]
            result = picked[0].splat(len(picked))
            for position, scalar in enumerate(picked[1:], start=1):
                result = result.with_lane(position, scalar)
            return result
        order = constant(self.function, indices, np.dtype(np.int32))
        return self.derive(f"shufflevector {first}, {second}, {order}", lanes=len(indices))

    def split(self, parts: int) -> list[Value]:
        size = self.lanes // parts
        return [self] if parts == 1 else [self.shuffle(range(n * size, (n + 1) * size)) for n in range(parts)]

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar, by halves."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        total = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).reduce(combine)
        return combine(total, self.lane(self.lanes - 1)) if self.lanes % 2 else total

    def sum(self) -> Value:
        return self.reduce(lambda a, b: a + b)

    def max(self) -> Value:
        return self.reduce(maximum)

    def any(self) -> Value:
        mask = self.astype(BOOL)
        if self.lanes == 1:
            return mask
        return intrinsic(self.function, f"llvm.vector.reduce.or.{overload_suffix(BOOL, self.lanes)}", BOOL, 1, mask)

    def bits(self) -> Value:
        """An int64 with a bit for each lane of a mask."""
        word = self.function.compute(f"bitcast {self} to i{self.lanes}")
        return self.derive(f"zext i{self.lanes} {word} to i64", INT64, 1)

    def all(self) -> Value:
        return ~(~self.astype(BOOL)).any()


Index: TypeAlias = int | Value
"""A size or a position inside a kernel: an int if it is known when compiling, and otherwise an int64 scalar."""


def _exact(number: Number, dtype: DType) -> float:
    """The Python number that a literal stands for in `dtype`."""
    if type(number) is int and dtype is INT64 and abs(number) < 1 << 63:  # Most are, and NumPy is slow to ask.
        return number
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(dtype.type(number))
    if int(number) != number:
        raise TypeError(f"{number} is not a value of {dtype}")
    return int(dtype.type(int(number)))


def _literal(number: float, dtype: DType) -> str:
    return f"0x{struct.pack('>d', number).hex()}" if dtype.kind == "f" else str(number)


def constant(function: Function, content: Number | Sequence[Number], dtype: DType, lanes: int = 1) -> Value:
    """One number in every lane, or a sequence with a number for each lane."""
    element = llvm_type(dtype)
    if isinstance(content, Sequence):
        if len(content) == 1:
            return constant(function, content[0], dtype)
        listed = ", ".join(f"{element} {_literal(_exact(number, dtype), dtype)}" for number in content)
        return Value(function, f"<{listed}>", dtype, len(content))
    number = _exact(content, dtype)
    literal = _literal(number, dtype)
    return Value(function, literal if lanes == 1 else f"splat ({element} {literal})", dtype, lanes, number)


def as_value(function: Function, operand: Operand, dtype: DType, lanes: int = 1) -> Value:
    """An operand with exactly this dtype and these lanes."""
    if not isinstance(operand, Value):
        return constant(function, operand, dtype, lanes)
    if operand.dtype != dtype:
        raise TypeError(f"expected {dtype} but got {operand.dtype}: convert it with astype")
    return operand.splat(lanes)


def as_index(function: Function, index: int | Value) -> Value:
    """A scalar of any integer dtype, as int64."""
    if isinstance(index, Value) and index.dtype.kind in "iu":
        index = index.astype(INT64)
    return as_value(function, index, INT64)


def unify(function: Function, *operands: Operand) -> list[Value]:
    """Operands with one dtype and lane count. Python numbers on their own are bool, int64 or float32."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if values:
        dtype, lanes = values[0].dtype, max(value.lanes for value in values)
    else:
        numbers: Sequence[Any] = operands
        dtype, lanes = np.result_type(*(np.float32(0) if type(n) is float else n for n in numbers)), 1
    return [as_value(function, operand, dtype, lanes) for operand in operands]


def intrinsic(function: Function, name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
    result = function.call(name, llvm_type(dtype, lanes), *((value.type, value.name) for value in arguments))
    return Value(function, result, dtype, lanes)


def elementwise(name: str, *arguments: Value) -> Value:
    """Call an overloaded intrinsic whose operands and result all have one type."""
    first = arguments[0]
    full_name = f"llvm.{name}.{overload_suffix(first.dtype, first.lanes)}"
    return intrinsic(first.function, full_name, first.dtype, first.lanes, *arguments)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    a, b = unify(condition.function, chosen, otherwise)
    lanes = max(a.lanes, condition.lanes)
    condition = as_value(condition.function, condition, BOOL, condition.lanes)
    return a.derive(f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}", lanes=lanes)


def joined(vectors: Sequence[Value]) -> Value:
    """The lanes of several vectors of one size, one after the other."""
    lanes = sum(vector.lanes for vector in vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return vectors[0] if vectors[0].lanes == lanes else vectors[0].shuffle(range(lanes))


def size_quotient(a: Value, b: Value) -> Value:
    """Neither is negative. A divisor of 0 counts as 1."""
    divisor = b if b.number else maximum(b, constant(b.function, 1, b.dtype))
    return a.derive(f"udiv {a}, {divisor.name}")


def maximum(a: Value, b: Value) -> Value:
    return _extreme("max", ">", a, b)


def minimum(a: Value, b: Value) -> Value:
    return _extreme("min", "<", a, b)


def _extreme(name: str, comparison: str, a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        result = elementwise(f"s{name}" if a.dtype.kind == "i" else f"u{name}", a, b)
        result.factor = math.gcd(a.factor, b.factor)
        return result
    if a.function.target.is_arm:
        return elementwise(f"{name}imum", a, b)
    if not b.may_be_nan:
        a, b = b, a
    # This is one x86 instruction. It passes on a NaN in b, so only one in a needs more work.
    result = where(_apply(comparison, a, b), a, b)
    return where(a != a, a, result) if a.may_be_nan else result
