"""A partition's constants, and their packed forms, which all its variants share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ort_host.sdk import Array, GraphViewer
from ort_host_numba_jit.pages import HugePages
from ort_host_numba_jit.tensors.views import Buffer, View

_RELEASED_FROM_BYTES = 1 << 14
_Derived = TypeVar("_Derived")


class Layout(Hashable, Protocol):
    """A way to rearrange weights. Equal layouts pack alike."""

    def pack(self, array: Array, /) -> Array: ...

    def unpack(self, packed: Array, shape: Sequence[int], /) -> Array: ...


class Weights:
    def __init__(self, graph: GraphViewer) -> None:
        self._graph = graph
        self._pages = HugePages()
        self._packed: dict[Hashable, Array] = {}
        self._derived: dict[Hashable, Any] = {}
        self._contiguous: dict[str, Array] = {}

    def contents(self, buffer: Buffer) -> Array:
        """A constant buffer, contiguous, for kernels to read."""
        if buffer.constant is None:
            assert buffer.array is not None
            return buffer.array
        if buffer.constant not in self._contiguous:
            self._contiguous[buffer.constant] = np.asarray(self._graph.constant(buffer.constant), order="C")
        return self._contiguous[buffer.constant]

    def array(self, view: View) -> Array:
        """What a view of a constant shows."""
        name = view.buffer.constant
        return _strided(np.asarray(view.buffer.array if name is None else self._graph.constant(name)), view)

    def derived(self, view: View, function: Callable[..., _Derived], *arguments: Hashable) -> _Derived:
        """`function` of what a view of a constant shows and of `arguments`, computed once for all variants."""
        view = _fixed(view)
        key = (view.buffer.constant or view.buffer, view.shape, view.strides, view.offset, function, arguments)
        if key not in self._derived:
            made = function(self.array(view), *arguments)
            self._derived[key] = self._pages.keep(made) if isinstance(made, np.ndarray) else made
        result: _Derived = self._derived[key]
        return result

    def packed(self, view: View, layout: Layout) -> View:
        """A view of a constant in another layout. If that holds all of it, the original is let go."""
        view = _fixed(view)
        name = view.buffer.constant
        key = (name, view.shape, view.strides, view.offset, layout)
        if name is None:
            return constant_view(layout.pack(self.array(view)))
        if key not in self._packed:
            packed = self._packed[key] = self._pages.keep(layout.pack(self.array(view)))
            if packed.nbytes >= _RELEASED_FROM_BYTES and name not in self._contiguous and view.covers_buffer():
                shape = [int(size or 0) for size in self._graph.type_of(name).shape or ()]
                self._graph.release_constant(name, lambda: _restore(view, layout, packed).reshape(shape))
        return constant_view(self._packed[key])


def constant_view(array: Array) -> View:
    return View.dense(array.dtype, array.shape, array=np.asarray(array, order="C"))


def _fixed(view: View) -> View:
    return View(view.buffer, view.dtype, (*map(int, view.shape),), (*map(int, view.strides),), int(view.offset))


def _strided(original: Array, view: View) -> Array:
    view = _fixed(view)
    if view.shape == original.shape and view.is_contiguous():
        return original
    flat = np.ascontiguousarray(original).reshape(-1)[view.offset :]
    return as_strided(flat, view.shape, [stride * flat.itemsize for stride in view.strides])


def _restore(view: View, layout: Layout, packed: Array) -> Array:
    original = np.empty(view.buffer.size, view.dtype)
    _strided(original, view)[...] = layout.unpack(packed, view.shape)
    return original
