"""Lays out weights that have a few bits, and a scale for each block of their depth."""

from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from ort_host.sdk import Array, DType, InvalidArgument, Record
from ort_host_numba_jit.frontend.panels import Panels
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.steps import Blocks
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.ir.views import View


class _WordPanels(Record):
    """Takes the bytes of each column, [batch..., columns, bytes], four at a time."""

    tile: Tile

    def pack(self, array: Array) -> Array:
        return Panels(self.tile).pack(np.ascontiguousarray(array).view("<i4").mT)

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        words = Panels(self.tile).unpack(packed, (*shape[:-2], shape[-1] // 4, shape[-2]))
        return np.ascontiguousarray(words.mT).view(np.uint8)


class _ScalePanels(Record):
    """From [batch..., columns, blocks], in a type that holds each of them."""

    tile: Tile
    dtype: DType

    def pack(self, array: Array) -> Array:
        return Panels(self.tile).pack(array.mT.astype(self.dtype, copy=False))

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        return Panels(self.tile).unpack(packed, (*shape[:-2], shape[-1], shape[-2])).mT


def pack_blocks(t: Tracer, tile: Tile, bits: int, codes: View, scales: View, zero_points: View | None) -> Blocks:
    """Each is [batch..., columns, length]. The panels of a batch follow one another."""
    narrow = _ScalePanels(tile, t.weights.fact(scales, _narrowest))
    words, scales = t.weights.packed(codes, _WordPanels(tile)), t.weights.packed(scales, narrow)
    zero_points = zero_points and t.weights.packed(zero_points.move_to_end([zero_points.rank - 2]), Panels(tile))
    scales = replace(scales, dtype=np.dtype(np.float32))
    return Blocks(end_to_end(words), end_to_end(scales), zero_points and end_to_end(zero_points), bits)


def end_to_end(panels: View) -> View:
    """Without their batch axes."""
    *_, rows, width = panels.shape
    return replace(panels, shape=(panels.size // (rows * width), rows, width), strides=panels.strides[-3:])


def shaped(constant: View, *shape: int) -> View:
    reshaped = constant.reshape(shape) if constant.size == np.prod(shape) else None
    if reshaped is None:
        raise InvalidArgument(f"weights of shape {list(constant.shape)} do not have {shape[-1]} values for each column")
    return reshaped


def _narrowest(scales: Array) -> DType:
    """Those of a model that was trained in 16 bits often need no more, and are a good part of what a token reads."""
    with np.errstate(over="ignore"):
        halves = map(np.dtype, (ml_dtypes.bfloat16, np.float16))
        return next((half for half in halves if np.array_equal(scales.astype(half), scales)), scales.dtype)
