"""Buffers, and strided views of them. Reshape, Transpose, Slice and Expand only make another view."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ort_host.sdk import Array, DType, Fail, Record
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.sizes import Dim, hint, identity, same

Shape: TypeAlias = tuple[Dim, ...]


class Buffer(Record, eq=False, frozen=False):
    """`size` elements that are stored as `dtype`: scratch memory, unless it is an input, an output or weights."""

    name: str
    dtype: DType
    size: Dim
    argument: int | None = None
    """Its position among the inputs and then the outputs."""
    constant: str | None = None
    """The name of the graph's constant that it holds."""
    array: Array | None = None
    """Data that was prepared while lowering."""
    is_deferred: bool = False
    """Whether it holds weights that are computed from others only if they are needed."""

    @property
    def is_constant(self) -> bool:
        return self.constant is not None or self.array is not None or self.is_deferred

    @property
    def is_scratch(self) -> bool:
        return self.argument is None and not self.is_constant


class View(Record, eq=False):
    """Elements of a buffer as a tensor of `dtype`, which may be wider than they are stored. Strides count elements."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @staticmethod
    def dense(
        dtype: DType,
        shape: Sequence[Dim],
        order: Sequence[int] | None = None,
        *,
        name: str = "",
        argument: int | None = None,
        constant: str | None = None,
        array: Array | None = None,
    ) -> View:
        """All of a new buffer. `order` lists the axes from the outermost in memory to the innermost."""
        strides: list[Dim] = [0] * len(shape)
        size: Dim = 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], size = size, size * shape[axis]
        return View(Buffer(name, dtype, size, argument, constant, array), dtype, tuple(shape), tuple(strides))

    def __repr__(self) -> str:
        stored = "" if self.dtype == self.buffer.dtype else f"{self.buffer.dtype} as "
        rows = View.dense(self.dtype, self.shape)
        strides = "" if rows.key[3:] == self.key[3:] else f" by {list(self.strides)}"
        offset = "" if is_fixed(self.offset, 0) else f" from {self.offset}"
        return f"{self.buffer.name}: {stored}{self.dtype}{list(self.shape)}{strides}{offset}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return product(self.shape)

    @cached_property
    def key(self) -> tuple[Hashable, ...]:
        """Equal for views that show the same elements in the same places."""
        axes = [(identity(size), identity(stride)) for size, stride in self._axes()]
        return self.buffer, self.dtype, identity(self.offset), *axes

    @cached_property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Those that do not move come first."""
        steps = [abs(hint(stride)) or math.inf for _, stride in self._axes()]
        return sorted(range(self.rank), key=lambda axis: -steps[axis])

    def covers_buffer(self) -> bool:
        """Whether it shows each element of its buffer exactly once."""
        return same(self.offset, 0) and same(self.size, self.buffer.size) and self._is_dense

    def is_contiguous(self) -> bool:
        return self._fills(range(self.rank))

    @cached_property
    def _is_dense(self) -> bool:
        return self._fills(self.order)

    def _fills(self, order: Sequence[int]) -> bool:
        """Whether its elements follow one another in memory when the axes are taken in this order."""
        if is_fixed(self.size, 0):
            return True
        expected: Dim = 1
        for axis in reversed(order):
            if not (is_fixed(self.shape[axis], 1) or same(self.strides[axis], expected)):
                return False
            expected = expected * self.shape[axis]
        return True

    def transpose(self, axes: Sequence[int]) -> View:
        """Axes that are left out are held at 0."""
        shape, strides = tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes])
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    def move_to_end(self, axes: Sequence[int]) -> View:
        return self.transpose([*(axis for axis in range(self.rank) if axis not in axes), *axes])

    def slice(self, axis: int, start: Dim, count: Dim, step: Dim = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def select(self, axis: int, index: Dim) -> View:
        return self.slice(axis, index, 1).transpose([other for other in range(self.rank) if other != axis])

    def insert(self, axis: int, size: Dim = 1, stride: Dim = 0) -> View:
        """With a new axis, along which the elements repeat unless it has a stride."""
        shape, strides = self.shape, self.strides
        return replace(
            self, shape=(*shape[:axis], size, *shape[axis:]), strides=(*strides[:axis], stride, *strides[axis:])
        )

    def broadcast(self, shape: Sequence[Dim]) -> View:
        added = len(shape) - self.rank
        if added < 0 or not all(
            is_fixed(own, 1) or own == size or own == 1 for own, size in zip(self.shape, shape[added:], strict=True)
        ):
            raise Fail(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        axes = zip(self._axes(), shape[added:], strict=True)
        strides = [stride if same(own, size) else 0 for (own, stride), size in axes]
        return replace(self, shape=tuple(shape), strides=(*[0] * added, *strides))

    def reshape(self, shape: Sequence[Dim]) -> View | None:
        """The same elements in the same order under a shape of the same size, if strides can express that."""
        if any(is_fixed(size, 0) for size in shape):
            return replace(self, shape=tuple(shape), strides=(0,) * len(shape))
        if len(shape) == self.rank and all(map(same, shape, self.shape)):
            return self
        runs = merge_axes([self])[0]._axes()
        strides: list[Dim] = []
        taken: Dim = 1
        for size in reversed(shape):
            if is_fixed(size, 1) or (not runs and size == 1):
                strides.append(0)
                continue
            if not runs:
                return None
            length, stride = runs[-1]
            strides.append(stride * taken)
            taken = taken * size
            if same(taken, length):
                runs, taken = runs[:-1], 1
        if not all(same(length, 1) for length, _ in runs) or not same(taken, 1):
            return None
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def _axes(self) -> list[tuple[Dim, Dim]]:
        """Each axis's size and stride. One of size 1 has no stride."""
        return [(size, 0 if is_fixed(size, 1) else step) for size, step in zip(self.shape, self.strides, strict=True)]


def constant_view(array: Array, name: str = "") -> View:
    """All of an array. A name must tell what it holds, and is by default made from that."""
    array = np.asarray(array, order="C")
    name = name or f"#{hashlib.blake2b(array.tobytes(), digest_size=12).hexdigest()}"
    return View.dense(array.dtype, array.shape, name=name, array=array)


def broadcast_shape(shapes: Sequence[Sequence[Dim]]) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_fixed(size, 1) or same(result[axis], size):
                continue
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                raise Fail(f"cannot broadcast the shapes {' and '.join(str(list(shape)) for shape in shapes)}")
    return tuple(result)


def merge_axes(views: Sequence[View], start: int = 0, stop: int | None = None) -> list[View]:
    """Views whose axes from `start` to `stop`, which have the same sizes in all, are merged into as few as possible."""
    stop = views[0].rank if stop is None else stop
    runs: list[tuple[Dim, list[Dim]]] = []
    for axis in range(start, stop):
        size, strides = views[0].shape[axis], [view.strides[axis] for view in views]
        if is_fixed(size, 1):
            continue
        if runs and all(same(outer, inner * size) for outer, inner in zip(runs[-1][1], strides, strict=True)):
            size = size * runs.pop()[0]
        runs.append((size, strides))
    return [
        replace(
            view,
            shape=(*view.shape[:start], *(size for size, _ in runs), *view.shape[stop:]),
            strides=(*view.strides[:start], *(strides[number] for _, strides in runs), *view.strides[stop:]),
        )
        for number, view in enumerate(views)
    ]


def translate(view: View, source: View, target: View) -> View | None:
    """Takes a view from the index space of `source` to that of `target`. Those two cover the same buffer."""
    order = target.order
    moved = view.transpose(source.order).reshape([target.shape[axis] for axis in order])
    return moved and moved.transpose([order.index(axis) for axis in range(target.rank)])
