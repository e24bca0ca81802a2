"""Operators on weights of a few bits, with a scale for each block."""

import math
from collections.abc import Callable

import numpy as np

from ort_host.sdk import Array, InvalidArgument, Node, OpKernelInfo, ValueType, normalize_axis
from ort_host_cpu.kernels.microsoft.schemas import Types, operator, refuse, with_last_size
from ort_host_cpu.kernels.quantization.linear import dequantize
from ort_host_cpu.kernels.quantization.prepared import prepared
from ort_host_cpu.precision import widen


def unpack_bits(packed: Array, bits: int) -> Array:
    """Splits each byte along the last axis into codes, the low bits first."""
    if bits not in (2, 4, 8):
        raise NotImplementedError(f"codes of {bits} bits are not supported, only those of 2, 4 or 8")
    codes = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def unpack_blocks(
    packed: Array, scales: Array, zero_points: Array | None, shape: tuple[int, int, int], bits: int
) -> tuple[Array, Array, Array]:
    """The codes of MatMulNBits in the shape (N, blocks, block size), and a scale and a zero point for each block."""
    columns, blocks, block_size = shape
    codes = unpack_bits(_shaped("B", packed, columns, blocks, block_size * bits // 8), bits)
    if zero_points is None:
        zero_points = np.broadcast_to(_default_zero_point(bits), (columns, blocks))
    elif zero_points.dtype == np.uint8:
        row_bytes = -(-blocks * bits // 8)
        zero_points = unpack_bits(_shaped("zero_points", zero_points, columns, row_bytes), bits)[:, :blocks]
    return codes, _shaped("scales", scales, columns, blocks), _shaped("zero_points", zero_points, columns, blocks)


def _default_zero_point(bits: int) -> Array:
    return np.array(2 ** (bits - 1), np.uint8)


def _shaped(name: str, array: Array, *shape: int) -> Array:
    if array.size != math.prod(shape):
        raise InvalidArgument(f"{name} must have the shape {list(shape)}, not {list(array.shape)}")
    return array.reshape(shape)


def _product_type(node: Node, inputs: Types) -> Types:
    return [with_last_size(inputs[0], node.attributes.get("N"))]


@operator("MatMulNBits", _product_type, factory=True)
def matmul_nbits(
    info: OpKernelInfo,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Callable[..., Array]:
    """`accuracy_level` is the least accuracy that will do, and float32 meets every level."""
    refuse(weight_prepacked=bool(weight_prepacked))
    if block_size < 16 or block_size.bit_count() != 1:
        raise InvalidArgument(f"block_size must be a power of 2 and at least 16, not {block_size}")
    blocks = -(-K // block_size)

    def expand(packed: Array, scales: Array, zero_points: Array | None, groups: Array | None) -> Array:
        if not packed.size:  # This stands for a projection that the model leaves out.
            return np.zeros((K, N), np.float32)
        codes, scales, zero_points = unpack_blocks(packed, scales, zero_points, (N, blocks, block_size), bits)
        if groups is None:
            return dequantize(codes, scales[..., None], zero_points[..., None]).reshape(N, -1)[:, :K].T
        groups = groups[:K]
        if not 0 <= groups.min() <= groups.max() < blocks:
            raise InvalidArgument(f"g_idx runs from {groups.min()} to {groups.max()}, but there are {blocks} blocks")
        return dequantize(codes.reshape(N, -1)[:, :K], scales[:, groups], zero_points[:, groups]).T

    weights = prepared(info, (1, 2, 3, 4), expand)

    def compute(
        a: Array,
        b: Array | None,
        scales: Array | None,
        zero_points: Array | None = None,
        g_idx: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        if a.shape[-1:] != (K,):
            raise InvalidArgument(f"A has the shape {list(a.shape)}, but K is {K}")
        y: Array = widen(a).reshape(math.prod(a.shape[:-1]), K) @ weights(b, scales, zero_points, g_idx)
        if bias is not None:
            y += widen(bias)
        return y.reshape(*a.shape[:-1], N).astype(a.dtype, copy=False)

    return compute


def _gathered_type(node: Node, inputs: Types) -> Types:
    data, indices, scales = inputs[:3]
    if data.shape is None or indices.shape is None:
        return [ValueType(scales.dtype)]
    return [ValueType(scales.dtype, (None,) * (len(data.shape) + len(indices.shape) - 1))]


@operator("GatherBlockQuantized", _gathered_type)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """An index that is out of range gives zeros."""
    gather_axis, quantize_axis = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    is_packed = data.dtype == np.uint8
    if is_packed and (gather_axis != 0 or (bits < 8 and not 0 < quantize_axis == data.ndim - 1)):
        raise NotImplementedError("uint8 data must be gathered along its first axis and packed along its last")
    sizes = [*data.shape[:-1], data.shape[-1] * 8 // bits if is_packed else data.shape[-1]]
    block_size = block_size or sizes[quantize_axis]
    parameter_shape = [-(-size // block_size) if axis == quantize_axis else size for axis, size in enumerate(sizes)]
    if scales.ndim != data.ndim or scales.shape[quantize_axis] != parameter_shape[quantize_axis]:
        raise InvalidArgument(f"scales must have the shape {parameter_shape}, not {list(scales.shape)}")
    count = sizes[gather_axis]
    valid = ((indices >= -count) & (indices < count)).ravel()
    rows = np.where(valid, indices.ravel(), 0) % count

    def gather(array: Array, rows: Array, packed: bool) -> Array:
        chosen = np.moveaxis(np.moveaxis(array, gather_axis, 0)[rows], 0, gather_axis)
        return unpack_bits(chosen, bits) if packed else chosen

    def gather_blocks(parameter: Array, packed: bool) -> Array:
        if gather_axis == quantize_axis:
            return gather(parameter, rows // block_size, packed)
        return gather(parameter, rows, packed).take(np.arange(sizes[quantize_axis]) // block_size, quantize_axis)

    if zero_points is not None:
        zero_points = gather_blocks(zero_points, is_packed)
    elif is_packed:
        zero_points = _default_zero_point(bits)
    steps = gather_blocks(np.broadcast_to(scales, parameter_shape), packed=False)
    values = dequantize(gather(data, rows, is_packed), steps, zero_points)
    np.moveaxis(values, gather_axis, 0)[~valid] = 0
    shape = (*sizes[:gather_axis], *indices.shape, *sizes[gather_axis + 1 :])
    return values.reshape(shape).astype(scales.dtype, copy=False)
