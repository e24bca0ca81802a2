"""The object that a kernel's `emit` method writes its code through, by convention `k`."""

from collections.abc import Sequence
from itertools import count
from typing import overload

import numpy as np
from numpy.typing import DTypeLike

from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.llvm import values
from ort_host_numba_jit.llvm.flow import ControlFlow
from ort_host_numba_jit.llvm.function import Function
from ort_host_numba_jit.llvm.memory import FirstLanes, Pointer, Variable
from ort_host_numba_jit.llvm.values import (
    BOOL,
    INT64,
    DType,
    Index,
    Number,
    Operand,
    Value,
    elementwise,
    llvm_type,
    unify,
)

CACHE_LINE = 64


class Builder(ControlFlow):
    """Emits a kernel as `runtime.abi` describes.

    `size` and `pointer` read `args` in the order in which they are called. What they give is valid in the whole kernel.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(Function(target))
        self.target = target
        self.task = Value(self.function, "%task", INT64)
        self.args = Pointer(self.function, "%args", INT64)
        self.bases = Pointer(self.function, "%bases", INT64)
        self._positions = count()

    def size(self) -> Value:
        """The next argument, one int64 word."""
        return self.number(INT64)

    def number(self, dtype: DType) -> Value:
        """The next argument, a word whose low bytes hold a number."""
        value = Value(self.function, self._invariant(llvm_type(dtype), self.args, str(next(self._positions))), dtype)
        value.is_argument = True
        return value

    def pointer(self, dtype: DTypeLike) -> Pointer:
        """The next argument, two words: an index into `bases` and an offset from that address in bytes."""
        base = self._invariant("ptr", self.bases, self.size().name)
        name = self.function.compute(f"getelementptr i8, ptr {base}, {self.size()}", in_prologue=True)
        return Pointer(self.function, name, np.dtype(dtype))

    def table(self, dtype: DTypeLike) -> Pointer:
        """The next argument, which tells at which word of `args` a table starts."""
        address = f"getelementptr i64, ptr %args, {self.size()}"
        return Pointer(self.function, self.function.compute(address, in_prologue=True), np.dtype(dtype))

    def call(self, address: Value, *pointers: Pointer) -> Value:
        """Calls the function at an address, such as a kernel that reads only its `args` and `bases`."""
        arguments = ", ".join(f"ptr {pointer.name}" for pointer in pointers)
        return address.derive(f"call i64 {self.pointer_at(address, np.uint8).name}({arguments})")

    def _invariant(self, kind: str, words: Pointer, index: str) -> str:
        address = self.function.compute(f"getelementptr i64, ptr {words.name}, i64 {index}", in_prologue=True)
        return self.function.compute(f"load {kind}, ptr {address}, !invariant.load !{{}}", in_prologue=True)

    def local(self, dtype: DTypeLike, offset: Index = 0) -> Pointer:
        """Some bytes into this thread's private scratch memory, which is aligned to a cache line."""
        address = f"getelementptr i8, ptr %local, {values.as_index(self.function, offset)}"
        return Pointer(self.function, self.function.compute(address, in_prologue=True), np.dtype(dtype))

    def stack(self, dtype: DTypeLike, count: int) -> Pointer:
        """A small uninitialized array, aligned to a cache line."""
        element = np.dtype(dtype)
        allocation = f"alloca [{count * element.itemsize} x i8], align {CACHE_LINE}"
        return Pointer(self.function, self.function.compute(allocation, in_prologue=True), element)

    def words(self, *words: Index) -> Pointer:
        """These int64 words on the stack, as the `args` of a call."""
        memory = self.stack(INT64, len(words))
        for position, word in enumerate(words):
            memory[position] = word
        return memory

    def pointer_at(self, address: Value, dtype: DTypeLike) -> Pointer:
        """The pointer that an int64 address stands for."""
        return Pointer(self.function, self.function.compute(f"inttoptr {address} to ptr"), np.dtype(dtype))

    @overload
    def variable(self, initial: Pointer) -> Variable[Pointer]: ...
    @overload
    def variable(self, initial: Operand) -> Variable[Value]: ...
    def variable(self, initial: "Pointer | Operand") -> Variable[Pointer] | Variable[Value]:
        """A mutable `.value` with the type of `initial`. A Python int is int64, and a float is float32."""
        if isinstance(initial, Pointer):
            return Variable(initial)
        return Variable(unify(self.function, initial)[0])

    def constant(self, value: "Number | Sequence[Number]", dtype: DTypeLike, lanes: int = 1) -> Value:
        """One number in every lane, or a sequence with a number for each lane."""
        return values.constant(self.function, value, np.dtype(dtype), lanes)

    def iota(self, lanes: int, dtype: DTypeLike = np.int32) -> Value:
        """0, 1, 2 and so on."""
        return self.constant(range(lanes), dtype)

    def first_lanes(self, count: int | Value, lanes: int) -> Value:
        """The mask of the lanes below `count`, which may be negative or exceed `lanes`."""
        if not isinstance(count, Value):
            return self.constant([lane < count for lane in range(lanes)], BOOL)
        count = self.clip(count, 0, lanes)
        return FirstLanes(self.iota(lanes) < count.astype(np.int32), count)

    def where(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        return values.where(condition, chosen, otherwise)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, in one instruction where the target has one."""
        x, y, z = unify(self.function, a, b, c)
        return elementwise("fmuladd", x, y, z) if x.dtype.kind == "f" else x * y + z

    def maximum(self, a: Operand, b: Operand) -> Value:
        """The larger operand, or NaN if either is. `k.where(a > b, a, b)` is cheaper, but loses a NaN in `a`."""
        return values.maximum(*unify(self.function, a, b))

    def minimum(self, a: Operand, b: Operand) -> Value:
        """The smaller operand, or NaN if either is."""
        return values.minimum(*unify(self.function, a, b))

    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def sqrt(self, x: Value) -> Value:
        return elementwise("sqrt", x)

    def floor(self, x: Value) -> Value:
        return elementwise("floor", x)

    def ceil(self, x: Value) -> Value:
        return elementwise("ceil", x)

    def rint(self, x: Value) -> Value:
        """Round to the nearest whole number, and halves to the even one."""
        return elementwise("roundeven", x)

    def nearest_int32(self, x: Value) -> Value:
        """Ties go to even. What NaN and numbers out of range give depends on the processor."""
        types = (values.overload_suffix(dtype, x.lanes) for dtype in (np.dtype(np.int32), x.dtype))
        return self.intrinsic(".".join(["llvm.lrint", *types]), np.int32, x.lanes, x)

    def math(self, name: str, *operands: Operand) -> Value:
        """An element-wise LLVM intrinsic such as "copysign" or "pow". Most call the C library for each lane."""
        return elementwise(name, *unify(self.function, *operands))

    def intrinsic(self, name: str, dtype: DTypeLike, lanes: int, *arguments: Value) -> Value:
        """Call an intrinsic, such as "llvm.x86.avx2.pmadd.wd", or a C function. `dtype` and `lanes` are its result's.

        LLVM ends the process over an instruction that the target lacks, so ask `k.target.has` first.
        """
        return values.intrinsic(self.function, name, np.dtype(dtype), lanes, *arguments)

    def prefetch(self, pointer: Pointer, *, locality: int = 3) -> None:
        """Start to fetch a cache line, into the nearest cache for `locality` 3. Any address is safe."""
        options = [("i32", str(option)) for option in (0, locality, 1)]
        self.function.call("llvm.prefetch.p0", "void", ("ptr", pointer.name), *options)

    def settle(self, vectors: Sequence[Value]) -> None:
        """Has these computed before anything more is loaded. It takes no instruction.

        Except for AVX2, LLVM would interleave the steps of an unrolled loop until it ran out of registers.
        """
        lanes = 16 if self.target.has("avx512f") else None if self.target.has("avx") else 4
        registers = 32 if self.target.is_arm or lanes == 16 else 16
        if len(vectors) < registers and all(each.lanes * each.dtype.itemsize // 4 == lanes for each in vectors):
            constraints = ("w," if self.target.is_arm else "v,") * len(vectors) + "~{memory}"
            self.function.do(f'call void asm sideeffect "", "{constraints}"({", ".join(map(str, vectors))})')

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square block whose side is a power of two."""
        side = len(rows)
        if side & (side - 1) or any(row.lanes != side for row in rows):
            raise ValueError("only a square block whose side is a power of two can be transposed")
        # x86 shuffles are cheap within 128 bits or on whole 128-bit groups, so do the one and then the other.
        group = min(side, 16 // rows[0].dtype.itemsize)
        block = [row for start in range(0, side, group) for row in _interleave(rows[start : start + group], 1)]
        columns = [_interleave(block[start::group], group) for start in range(group)]
        return [columns[index % group][index // group] for index in range(side)]


def _interleave(rows: Sequence[Value], unit: int) -> Sequence[Value]:
    """Transpose every square of `len(rows)` units of `unit` lanes, by zipping the two halves of the rows repeatedly."""
    side, lanes, half = len(rows), rows[0].lanes, len(rows) // 2
    low = []
    for lane in range(lanes):
        square, position = divmod(lane // unit, side)
        low.append(position % 2 * lanes + (square * side + position // 2) * unit + lane % unit)
    high = [index + half * unit for index in low]
    for _ in range(side.bit_length() - 1):
        rows = [rows[row].shuffle(order, rows[row + half]) for row in range(half) for order in (low, high)]
    return rows
