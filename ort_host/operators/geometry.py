"""Shape arithmetic that every implementation of an operator needs.

A size is an int, or any object with an int's arithmetic and comparisons, such as a compiler's symbolic size.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ort_host._process.records import Record
from ort_host.errors import Fail, InvalidArgument

Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]


def normalize_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the given order."""
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise InvalidArgument(f"the axes {[int(axis) for axis in axes]} name one axis twice")
    return normal


def reshaped(shape: Sequence[Size], requested: Sequence[Size], allowzero: bool = False) -> Shape:
    """The output shape of Reshape, where 0 keeps a size unless `allowzero`, and -1 takes what is left."""
    sizes = [
        shape[axis] if not allowzero and axis < len(shape) and size == 0 else size
        for axis, size in enumerate(requested)
    ]
    free = [axis for axis, size in enumerate(sizes) if size < 0]
    known = math.prod(size for axis, size in enumerate(sizes) if axis not in free)
    if len(free) == 1 and sizes[free[0]] == -1 and known != 0:
        sizes[free[0]] = math.prod(shape) // known
    elif len(free) == 1 and sizes[free[0]] == -1 and allowzero and math.prod(shape) == 0:
        # Any size would do. Exporters mean the one that the axes with elements leave.
        sizes[free[0]] = _product_without_zeros(shape) // -_product_without_zeros(sizes)
    elif free:
        raise Fail(f"cannot work out the free size when reshaping {list(shape)} to {list(requested)}")
    if math.prod(sizes) != math.prod(shape):
        raise Fail(f"cannot reshape {list(shape)} to {list(requested)}")
    return tuple(sizes)


def _product_without_zeros(sizes: Sequence[Size]) -> Size:
    return math.prod(size for size in sizes if size != 0)


def slice_span(size: Size, start: Size, stop: Size, step: Size) -> tuple[Size, Size]:
    """The first index and the number of elements that Slice takes along an axis."""
    if step == 0:
        raise InvalidArgument("a slice's step cannot be 0")
    start, stop = (index + size if index < 0 else index for index in (start, stop))
    if step > 0:
        start, stop = min(max(start, 0), size), min(max(stop, 0), size)
        distance = stop - start
    else:
        start, stop = min(max(start, 0), size - 1), min(max(stop, -1), size - 1)
        distance = start - stop
    return (start, _ceil_div(distance, abs(step))) if distance > 0 else (0, 0)


def split_sizes(size: Size, parts: int, requested: Sequence[Size] | None = None) -> Shape:
    """The size of each output of Split. Without `requested` sizes they are equal, but the last may be smaller."""
    if requested is None:
        chunk = _ceil_div(size, parts)
        requested = [chunk] * (parts - 1) + [size - chunk * (parts - 1)]
    if len(requested) != parts or sum(requested) != size or any(part < 0 for part in requested):
        raise InvalidArgument(f"cannot split an axis of size {size} into {parts} parts of sizes {list(requested)}")
    return tuple(requested)


class Window(Record):
    """How a kernel slides along one spatial axis.

    Tap `t` of output `o` reads input `o * stride + t * dilation - before`. For a transposed convolution input and
    output change places. `before` and `after` are the padding; with `ceil_mode` the last window may reach past it.
    """

    kernel: int
    stride: int
    dilation: int
    before: Size
    after: Size
    output: Size


def windows(sizes: Sequence[Size], kernel: Sequence[int], attributes: Mapping[str, Any]) -> tuple[Window, ...]:
    """The geometry of Conv and the pools along each spatial axis, from the node's attributes."""
    auto_pad, found = attributes.get("auto_pad", "NOTSET"), []
    is_pool = "kernel_shape" in attributes and "group" not in attributes
    for size, (taps, stride, dilation, before, after) in zip(sizes, _axes(sizes, kernel, attributes), strict=True):
        extent = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            output = _ceil_div(size, stride)
            before, after = _share(max((output - 1) * stride + extent - size, 0), auto_pad == "SAME_UPPER")
        elif attributes.get("ceil_mode") and auto_pad != "VALID":
            output = _ceil_div(size + before + after - extent, stride) + 1
            if (output - 1) * stride >= size + before:
                output -= 1
        else:
            room = size + before + after - extent
            if is_pool and room < 0 < size and room > -stride:
                # ONNX Runtime rounds toward zero here, so models rely on one window that is cut short.
                after, room = after - room, 0
            output = room // stride + 1
        if output < 0:
            raise InvalidArgument(f"a window of {extent} does not fit an axis of {size} padded by {before} and {after}")
        found.append(Window(taps, stride, dilation, before, after, output))
    return tuple(found)


def transposed_windows(
    sizes: Sequence[Size], kernel: Sequence[int], attributes: Mapping[str, Any]
) -> tuple[Window, ...]:
    """The geometry of ConvTranspose along each spatial axis. Its padding crops the output, and may be negative."""
    auto_pad, rank, found = attributes.get("auto_pad", "NOTSET"), len(sizes), []
    axes = _axes(sizes, kernel, attributes)
    extra = _per_axis(attributes, "output_padding", rank, 0)
    requested = attributes.get("output_shape")
    if requested and len(requested) not in (rank, rank + 2):
        raise InvalidArgument(f"output_shape {list(requested)} does not fit {rank} spatial axes")
    for axis, (taps, stride, dilation, before, after) in enumerate(axes):
        full = (sizes[axis] - 1) * stride + (taps - 1) * dilation + 1 + extra[axis]
        if requested or auto_pad.startswith("SAME"):
            output = requested[axis - rank] if requested else sizes[axis] * stride
            before, after = _share(full - output, auto_pad == "SAME_UPPER") if full >= output else (0, full - output)
        else:
            output = full - before - after
        if output < 0:
            raise InvalidArgument(f"the padding {before} and {after} is more than the output of {full}")
        found.append(Window(taps, stride, dilation, before, after, output))
    return tuple(found)


def _axes(sizes: Sequence[Size], kernel: Sequence[int], attributes: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """Kernel size, stride, dilation and the two explicit pads of each axis."""
    rank, auto_pad = len(sizes), attributes.get("auto_pad", "NOTSET")
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InvalidArgument(f"auto_pad cannot be '{auto_pad}'")
    if not rank:
        raise InvalidArgument("the input needs a batch axis, a channel axis and at least one spatial axis")
    if len(kernel) != rank or min(kernel) < 1:
        raise InvalidArgument(f"a kernel of shape {list(kernel)} does not fit {rank} spatial axes")
    strides, dilations = _per_axis(attributes, "strides", rank, 1), _per_axis(attributes, "dilations", rank, 1)
    pads = [0] * 2 * rank if auto_pad == "VALID" else _per_axis(attributes, "pads", 2 * rank, 0)
    return list(zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True))


def _per_axis(attributes: Mapping[str, Any], name: str, count: int, least: int) -> Sequence[int]:
    values: Sequence[int] = attributes.get(name) or [least] * count
    if len(values) != count or min(values) < least:
        raise InvalidArgument(f"{name} must be {count} numbers of at least {least}, not {list(values)}")
    return values


def _share(total: Size, more_after: bool) -> tuple[Size, Size]:
    half = total // 2
    return (half, total - half) if more_after else (total - half, half)


def _ceil_div(size: Size, step: Size) -> Size:
    return (size + step - 1) // step
