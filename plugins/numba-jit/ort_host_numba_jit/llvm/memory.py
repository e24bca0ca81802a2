"""Typed pointers and mutable variables."""

from __future__ import annotations

from typing import Generic, TypeGuard, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ort_host_numba_jit.ir.types import HALVES, compute_type
from ort_host_numba_jit.llvm import halves
from ort_host_numba_jit.llvm.function import Function
from ort_host_numba_jit.llvm.values import (
    BOOL,
    INT64,
    DType,
    Operand,
    Value,
    as_index,
    as_value,
    constant,
    llvm_type,
    overload_suffix,
    where,
)


class FirstLanes(Value):
    """A mask that is true in its first `count` lanes."""

    __slots__ = ("count",)

    def __init__(self, mask: Value, count: Value) -> None:
        super().__init__(mask.function, mask.name, BOOL, mask.lanes)
        self.count = count


class Pointer:
    """The address of an element. Offsets count elements, no access needs alignment, and a bool is a byte.

    `dtype` is how elements are stored. Loads give, and stores take, the type that they are computed in.

    Lanes that a mask leaves out are never touched, so they may lie outside the buffer.
    """

    __slots__ = ("dtype", "function", "name")

    def __init__(self, function: Function, name: str, dtype: DType) -> None:
        self.function = function
        self.name = name
        self.dtype = dtype

    @property
    def _stored(self) -> DType:
        """The type of an element for LLVM."""
        return np.dtype(f"u{self.dtype.itemsize}") if self.dtype == BOOL or self.dtype in HALVES else self.dtype

    def __repr__(self) -> str:
        return f"{self.dtype.type.__name__}* {self.name}"

    def _decode(self, name: str, lanes: int) -> Value:
        stored = Value(self.function, name, self._stored, lanes)
        return halves.widen(stored, self.dtype) if self.dtype in HALVES else stored.astype(self.dtype)

    def _encode(self, operand: Operand, lanes: int) -> Value:
        value = as_value(self.function, operand, compute_type(self.dtype), lanes)
        return halves.narrow(value, self.dtype) if self.dtype in HALVES else value.astype(self._stored)

    def __add__(self, elements: int | Value) -> Pointer:
        offset = as_index(self.function, elements)
        return self if offset.number == 0 else Pointer(self.function, self._offset_by(offset), self.dtype)

    def __sub__(self, elements: int | Value) -> Pointer:
        return self + -(as_index(self.function, elements) if isinstance(elements, Value) else elements)

    def __getitem__(self, index: int | Value) -> Value:
        return (self + index).load()

    def __setitem__(self, index: int | Value, value: Operand) -> None:
        (self + index).store(value)

    def cast(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.function, self.name, np.dtype(dtype))

    def address(self) -> Value:
        return Value(self.function, self.function.compute(f"ptrtoint ptr {self.name} to i64"), INT64)

    def load(self, lanes: int = 1, mask: Value | None = None, fill: Operand = 0) -> Value:
        """Consecutive elements, with `fill` in the lanes where `mask` is false."""
        if _is_unrolled(mask, lanes):
            return self._read_places(mask, None, fill)
        if mask is not None:
            return self._masked_read("load", "p0", ("ptr", f"align 1 {self.name}"), lanes, mask, fill)
        name = self.function.compute(f"load {llvm_type(self._stored, lanes)}, ptr {self.name}, align 1")
        return self._decode(name, lanes)

    def store(self, value: Operand, mask: Value | None = None) -> None:
        """Write consecutive elements, in the lanes where `mask` is true."""
        lanes = max(operand.lanes if isinstance(operand, Value) else 1 for operand in (value, mask))
        stored = self._encode(value, lanes)
        if mask is None:
            self.function.do(f"store {stored}, ptr {self.name}, align 1")
            return
        if _is_unrolled(mask, lanes):
            for lane, place in reversed([*enumerate(self._places(mask, None))]):  # The last real lane is written last.
                place.store(stored.lane(lane))
            return
        if self.function.target.has("avx512f"):
            mask = _hidden(mask)
        name = f"llvm.masked.store.v{lanes}{overload_suffix(self._stored, 1)}.p0"
        self.function.call(name, "void", _vector(stored), ("ptr", f"align 1 {self.name}"), self._mask(mask, lanes))

    def load_spaced(self, lanes: int, stride: int) -> Value:
        """Elements that lie a few apart. It reads those between them too, and none after the last."""
        span = (lanes - 1) * stride + 1
        width, bits = 1 << (span - 1).bit_length() - 1, self.cast(self._stored)
        order = [place if place < width else place + 2 * width - span for place in range(0, span, stride)]
        return self._decode(bits.load(width).shuffle(order, (bits + (span - width)).load(width)).name, lanes)

    def store_spaced(self, value: Value, stride: int) -> None:
        """Leaves the elements between them untouched."""
        bits, lanes = self._encode(value, value.lanes), value.lanes
        for start in range(0, (lanes - 1) * stride + 1, lanes):
            places = range(start, start + lanes)
            mask = constant(self.function, [place % stride == 0 for place in places], BOOL)
            (self.cast(self._stored) + start).store(bits.shuffle([place // stride for place in places]), mask)

    def gather(self, offsets: Value, mask: Value | None = None, fill: Operand = 0) -> Value:
        """The element at each lane's offset."""
        lanes = offsets.lanes
        if lanes == 1:
            return (self + offsets).load(1, mask, fill)
        signed = offsets if offsets.dtype.kind == "i" else offsets.astype(INT64)
        if _is_unrolled(mask, lanes):
            return self._read_places(mask, signed, fill)
        addresses = (f"<{lanes} x ptr>", f"align 1 {self._offset_by(signed)}")
        return self._masked_read("gather", f"v{lanes}p0", addresses, lanes, True if mask is None else mask, fill)

    def _places(self, mask: FirstLanes, offsets: Value | None) -> list[Pointer]:
        """A safe one for each lane: those that are masked repeat the last that is not, or else use the stack."""
        spare = self.function.compute("alloca i64", in_prologue=True)
        first = self if offsets is None else self + offsets.lane(0)
        name = self.function.compute(f"select {mask.count > 0}, ptr {first.name}, ptr {spare}")
        places = [Pointer(self.function, name, self._stored)]
        for lane in range(1, mask.lanes):
            own = self + (lane if offsets is None else offsets.lane(lane))
            name = self.function.compute(f"select {mask.count > lane}, ptr {own.name}, ptr {name}")
            places.append(Pointer(self.function, name, self._stored))
        return places

    def _read_places(self, mask: FirstLanes, offsets: Value | None, fill: Operand) -> Value:
        vector = filler = self._encode(fill, mask.lanes)
        for lane, place in enumerate(self._places(mask, offsets)):
            vector = vector.with_lane(lane, place.load())
        return self._decode(where(mask, vector, filler).name, mask.lanes)

    def _offset_by(self, offset: Value) -> str:
        return self.function.compute(f"getelementptr {llvm_type(self._stored)}, ptr {self.name}, {offset}")

    def _mask(self, mask: Operand, lanes: int) -> tuple[str, str]:
        return _vector(as_value(self.function, mask, BOOL, lanes))

    def _masked_read(
        self, access: str, suffix: str, source: tuple[str, str], lanes: int, mask: Operand, fill: Operand
    ) -> Value:
        vector, filler = _vector(self._encode(fill, lanes))
        name = f"llvm.masked.{access}.v{lanes}{overload_suffix(self._stored, 1)}.{suffix}"
        result = self.function.call(name, vector, source, self._mask(mask, lanes), (vector, filler))
        if lanes == 1:
            result = self.function.compute(f"extractelement {vector} {result}, i32 0")
        return self._decode(result, lanes)


def _is_unrolled(mask: Value | None, lanes: int) -> TypeGuard[FirstLanes]:
    """Only AVX has masked accesses. Elsewhere LLVM would branch for each lane, which a choice of address avoids."""
    return isinstance(mask, FirstLanes) and mask.lanes == lanes and not mask.function.target.has("avx")


def _hidden(mask: Value) -> Value:
    """The same mask, which LLVM cannot know when compiling.

    With AVX-512, LLVM 22 turns a narrowing store whose constant mask has one lane into a store of the wide element.
    """
    slot = mask.function.compute(f"alloca i{mask.lanes}", in_prologue=True)
    bits = mask.function.compute(f"bitcast {mask} to i{mask.lanes}")
    mask.function.do(f"store volatile i{mask.lanes} {bits}, ptr {slot}")
    bits = mask.function.compute(f"load volatile i{mask.lanes}, ptr {slot}")
    return mask.derive(f"bitcast i{mask.lanes} {bits} to {mask.type}")


def _vector(value: Value) -> tuple[str, str]:
    """A value as an argument of a masked intrinsic, which takes even one lane as a vector."""
    if value.lanes > 1:
        return value.type, value.name
    vector = f"<1 x {value.type}>"
    return vector, value.function.compute(f"bitcast {value} to {vector}")


Content = TypeVar("Content", Value, Pointer)


class Variable(Generic[Content]):
    """A value or pointer that loops and branches can change. It ends up in a register."""

    def __init__(self, initial: Content) -> None:
        self._initial: Content = initial
        self._function: Function = initial.function
        self._type: str = initial.type if isinstance(initial, Value) else "ptr"
        self._slot: str = self._function.compute(f"alloca {self._type}", in_prologue=True)
        self.value = initial

    @property
    def value(self) -> Content:
        name = self._function.compute(f"load {self._type}, ptr {self._slot}")
        if isinstance(self._initial, Pointer):
            return Pointer(self._function, name, self._initial.dtype)
        return Value(self._function, name, self._initial.dtype, self._initial.lanes)

    @value.setter
    def value(self, new: Content | Operand) -> None:
        initial: Value | Pointer = self._initial
        if isinstance(initial, Value) and not isinstance(new, Pointer):
            name = as_value(self._function, new, initial.dtype, initial.lanes).name
        elif isinstance(initial, Pointer) and isinstance(new, Pointer) and new.dtype == initial.dtype:
            name = new.name
        else:
            raise TypeError("a variable keeps the type of its initial value")
        self._function.do(f"store {self._type} {name}, ptr {self._slot}")
