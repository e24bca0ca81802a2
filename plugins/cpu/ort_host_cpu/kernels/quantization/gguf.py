"""DequantizePacked: the block formats of GGUF files.

A decoder gets each field of a format as an array with one row for each block: float32, or integers wide enough to
do arithmetic in.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ort_host.sdk import Array, InvalidArgument, Record, numpy_dtype
from ort_host_cpu.pacing import uncut
from ort_host_cpu.registry import kernels

_NEED_CODEBOOKS = {f"gguf:{name}" for name in ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")}
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int16)
_DOUBLED_FLOAT4 = (2 * np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)).astype(np.int16)


class _Format(Record):
    elements: int
    layout: np.dtype[Any]
    decode: Callable[..., Array]


_FORMATS: dict[str, _Format] = {}


def _format(name: str, elements: int, **fields: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register(decode: Callable[..., Array]) -> Callable[..., Array]:
        _FORMATS[f"gguf:{name}"] = _Format(elements, np.dtype(list(fields.items())).newbyteorder("<"), decode)
        return decode

    return register


@kernels.op("DequantizePacked", since=29)
@uncut
def dequantize_packed(x: Array, *, format: str, shape: tuple[int, ...], output_dtype: int) -> Array:
    if format in _NEED_CODEBOOKS:
        raise NotImplementedError(f"the format '{format}' is not supported")
    if format not in _FORMATS:
        raise InvalidArgument(f"there is no format '{format}'")
    found = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % found.elements:
        raise InvalidArgument(f"the shape {list(shape)} does not end in whole blocks of {found.elements}")
    size = math.prod(shape) // found.elements * found.layout.itemsize
    if x.shape != (size,):
        raise InvalidArgument(f"the shape {list(shape)} takes {size} bytes in '{format}', not {list(x.shape)}")
    if not size:
        return np.empty(shape, numpy_dtype(output_dtype))
    blocks = np.ascontiguousarray(x).view(found.layout)
    fields = {name: _widened(blocks[name]) for name in found.layout.names or ()}
    return found.decode(**fields).reshape(shape).astype(numpy_dtype(output_dtype), copy=False)


def _widened(field: Array) -> Array:
    return field.reshape(len(field), -1).astype(np.float32 if field.dtype.kind == "f" else np.int16)


def _fields(packed: Array, bits: int, run: int = 1) -> Array:
    """Each run of bytes gives the lowest bit field of all its bytes, then the next one, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.int16)[:, None]
    fields: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(len(packed), -1)


def _scaled(scales: Array, codes: Array, offsets: Array | None = None) -> Array:
    """Each scale, and its offset, serves an equal share of its block's codes."""
    values: Array = scales[..., None] * codes.reshape(*scales.shape, -1)
    return values if offsets is None else values + offsets[..., None]


@_format("q1_0", 128, scale="f2", codes="16u1")
def _q1_0(scale: Array, codes: Array) -> Array:
    return _scaled(scale, 2 * _fields(codes, 1) - 1)


@_format("q2_0", 64, scale="f2", codes="16u1")
def _q2_0(scale: Array, codes: Array) -> Array:
    return _scaled(scale, _fields(codes, 2) - 1)


@_format("q4_0", 32, scale="f2", codes="16u1")
def _q4_0(scale: Array, codes: Array) -> Array:
    return _scaled(scale, _fields(codes, 4, 16) - 8)


@_format("q4_1", 32, scale="f2", offset="f2", codes="16u1")
def _q4_1(scale: Array, offset: Array, codes: Array) -> Array:
    return _scaled(scale, _fields(codes, 4, 16), offset)


@_format("q5_0", 32, scale="f2", high="4u1", low="16u1")
def _q5_0(scale: Array, high: Array, low: Array) -> Array:
    return _scaled(scale, 16 * _fields(high, 1) + _fields(low, 4, 16) - 16)


@_format("q5_1", 32, scale="f2", offset="f2", high="4u1", low="16u1")
def _q5_1(scale: Array, offset: Array, high: Array, low: Array) -> Array:
    return _scaled(scale, 16 * _fields(high, 1) + _fields(low, 4, 16), offset)


@_format("q8_0", 32, scale="f2", codes="32i1")
@_format("q8_1", 32, scale="f2", sums="f2", codes="32i1")
@_format("q8_k", 256, scale="f4", codes="256i1", sums="16i2")
def _q8(scale: Array, codes: Array, sums: Array | None = None) -> Array:
    return _scaled(scale, codes)


@_format("q2_k", 256, groups="16u1", codes="64u1", scale="f2", floor="f2")
def _q2_k(groups: Array, codes: Array, scale: Array, floor: Array) -> Array:
    return _scaled(scale * (groups % 16), _fields(codes, 2, 32), -floor * (groups // 16))


@_format("q3_k", 256, high="32u1", low="64u1", low_groups="8u1", high_groups="4u1", scale="f2")
def _q3_k(high: Array, low: Array, low_groups: Array, high_groups: Array, scale: Array) -> Array:
    groups = 16 * _fields(high_groups, 2, 4) + _fields(low_groups, 4, 8) - 32
    return _scaled(scale * groups, 4 * _fields(high, 1, 32) + _fields(low, 2, 32) - 4)


@_format("q4_k", 256, scale="f2", floor="f2", groups="12u1", low="128u1")
@_format("q5_k", 256, scale="f2", floor="f2", groups="12u1", high="32u1", low="128u1")
def _q4_k(scale: Array, floor: Array, groups: Array, low: Array, high: Array | None = None) -> Array:
    codes = _fields(low, 4, 32) + (0 if high is None else 16 * _fields(high, 1, 32))
    # Eight bytes hold the first four 6-bit scales and floors. Their spare bits top up the nibbles of the last four.
    first = groups[:, :8] % 64
    last = 16 * (groups[:, :8] // 64) + _fields(groups[:, 8:], 4, 4)
    scales, floors = np.hstack([first[:, :4], last[:, :4]]), np.hstack([first[:, 4:], last[:, 4:]])
    return _scaled(scale * scales, codes, -floor * floors)


@_format("q6_k", 256, low="128u1", high="64u1", groups="16i1", scale="f2")
def _q6_k(low: Array, high: Array, groups: Array, scale: Array) -> Array:
    return _scaled(scale * groups, 16 * _fields(high, 2, 32) + _fields(low, 4, 64) - 32)


@_format("iq4_nl", 32, scale="f2", codes="16u1")
def _iq4_nl(scale: Array, codes: Array) -> Array:
    return _scaled(scale, _NONLINEAR[_fields(codes, 4, 16)])


@_format("iq4_xs", 256, scale="f2", high_groups="2u1", low_groups="4u1", codes="128u1")
def _iq4_xs(scale: Array, high_groups: Array, low_groups: Array, codes: Array) -> Array:
    return _iq4_nl(scale * (16 * _fields(high_groups, 2) + _fields(low_groups, 4) - 32), codes)


@_format("tq1_0", 256, first="32u1", second="16u1", third="4u1", scale="f2")
def _tq1_0(first: Array, second: Array, third: Array, scale: Array) -> Array:
    """A byte is a fraction of 256, and its digits in base 3 are the codes."""
    runs = ((first, 5), (second, 5), (third, 4))
    digits = [run * 3**place % 256 * 3 // 256 for run, places in runs for place in range(places)]
    return _scaled(scale, np.hstack(digits) - 1)


@_format("tq2_0", 256, codes="64u1", scale="f2")
def _tq2_0(codes: Array, scale: Array) -> Array:
    return _scaled(scale, _fields(codes, 2, 32) - 1)


@_format("mxfp4", 32, exponent="u1", codes="16u1")
def _mxfp4(exponent: Array, codes: Array) -> Array:
    return _scaled(np.ldexp(np.float32(1), exponent - 128), _DOUBLED_FLOAT4[_fields(codes, 4, 16)])


@_format("nvfp4", 64, groups="4u1", codes="32u1")
def _nvfp4(groups: Array, codes: Array) -> Array:
    exponent, fraction = groups // 8 % 16, groups % 8
    significand = np.where(groups == 127, 0, fraction + 8 * (exponent > 0)).astype(np.float32)
    return _scaled(np.ldexp(significand, np.maximum(exponent, 1) - 11), _DOUBLED_FLOAT4[_fields(codes, 4, 8)])
