"""Small tensors that derive from shapes. They are worked out while lowering, as object arrays of sizes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_host.sdk import (
    Array,
    DType,
    InvalidArgument,
    Node,
    Record,
    normalize_axes,
    numpy_dtype,
    reshaped,
    slice_span,
    split_sizes,
)
from ort_host_numba_jit.frontend import reals
from ort_host_numba_jit.ir.sizes import Dim, maximum, minimum
from ort_host_numba_jit.runtime.sizes import FLOAT_FUNCTIONS, MOST_KNOWN_ELEMENTS
from ort_host_numba_jit.runtime.variant import Unsupported


class Known(Record, eq=False):
    values: Array
    dtype: DType

    @staticmethod
    def of(values: Any, dtype: DType) -> "Known":
        return Known(np.array(values, object), dtype)


def can_evaluate(node: Node) -> bool:
    if node.domain:
        return False
    if node.op_type == "Cast" and _result_dtype(node, []) in (np.float32, np.float64):
        return True
    if node.op_type in ("Cast", "ConstantOfShape"):
        return _result_dtype(node, []).kind in "iub"
    return (node.op_type in _FUNCTIONS or node.op_type in _ON_FLOATS) and node.opset >= 7


def takes(node: Node, dtype: DType) -> bool:
    """Whether a node that can be evaluated may have such an operand."""
    if dtype != np.float32:
        return dtype.kind in "iub" and node.op_type in _FUNCTIONS
    if node.op_type == "Cast":
        return _result_dtype(node, []).kind in "iu" or _result_dtype(node, []) == dtype
    return node.op_type in _MOVING or (node.op_type in _ON_FLOATS and (node.op_type != "Clip" or node.version >= 11))


def is_free(node: Node, inputs: list[Known | None]) -> bool:
    """Whether evaluating a node is free. Comparisons and floats are left to kernels unless a shape depends on them."""
    has_floats = any(known.dtype.kind == "f" for known in inputs if known)
    return node.op_type in _FREE and not has_floats and _result_dtype(node, inputs).kind != "f"


def evaluate(node: Node, inputs: list[Known | None]) -> list[Known]:
    operands, dtype = [None if known is None else known.values for known in inputs], _result_dtype(node, inputs)
    if dtype == np.float32 and node.op_type in _ON_FLOATS:
        return [Known.of(_ON_FLOATS[node.op_type](node, *operands), dtype)]
    results = _FUNCTIONS[node.op_type](node, *operands)
    if node.op_type in ("Cast", "Add", "Sub", "Mul", "Neg", "Abs", "Div", "ReduceProd", "ReduceSum"):
        results = _each(functools.partial(_convert, dtype=dtype))(node, results)
    return [Known.of(result, dtype) for result in (results if isinstance(results, list) else [results])]


def _result_dtype(node: Node, inputs: list[Known | None]) -> DType:
    if node.op_type == "Cast":
        return numpy_dtype(node.attributes["to"]) if node.version >= 6 else np.dtype(object)
    if node.op_type == "ConstantOfShape":
        return np.dtype(node.attributes["value"].dtype if "value" in node.attributes else np.float32)
    if node.op_type in _COMPARISONS:
        return np.dtype(bool)
    return [known.dtype for known in inputs if known][node.op_type == "Where"]


def _convert(number: reals.Float, dtype: DType) -> reals.Float:
    if dtype.kind == "b":
        return bool(number)
    if dtype == np.float32 and (isinstance(number, reals.Real | float) or not -(2**24) <= number <= 2**24):
        return reals.computed("Mul", number, 1.0)
    size, exact = reals.truncated(number), 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else None
    least, most = (-exact, exact) if exact else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not least <= size <= most:
        raise Unsupported(f"a size does not fit {dtype}")
    return size + 0


def _clip_floats(node: Node, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    for operation, bound in ("Max", low), ("Min", high):
        x = x if bound is None else _ON_FLOATS[operation](node, x, bound.reshape(()))
    return x


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *operands: np.frompyfunc(function, len(operands), 1)(*(np.array(o, object) for o in operands))


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return _each(lambda *sizes: functools.reduce(function, sizes))


def _divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise InvalidArgument("integer division by zero")
    return abs(a) // abs(b) * (1 if (a >= 0) == (b > 0) else -1)


def _modulo(node: Node, a: Array, b: Array) -> Any:
    def remainder(size: Dim, divisor: Dim) -> Dim:
        truncated = _divide(size, divisor)
        return size - truncated * divisor if node.attributes["fmod"] else size % divisor

    return _each(remainder)(node, a, b)


def _integers(values: Array | None, otherwise: Any = None) -> Any:
    return otherwise if values is None else tuple(int(value) for value in values.flat)


def _small(shape: Array) -> tuple[int, ...]:
    if math.prod(_integers(shape)) > MOST_KNOWN_ELEMENTS:
        raise Unsupported("a shape is computed from a large tensor")
    return tuple(_integers(shape))


def _slice(node: Node, x: Array, *operands: Array | None) -> Array:
    for axis, start, stop, step in slice_arguments(node, x.ndim, *operands):
        first, count = slice_span(x.shape[axis], int(start), int(stop), int(step))
        x = x.take(first + int(step) * np.arange(count), axis)
    return x


def slice_arguments(
    node: Node,
    rank: int,
    starts: Array | None = None,
    ends: Array | None = None,
    axes: Array | None = None,
    steps: Array | None = None,
) -> list[tuple[int, Dim, Dim, Dim]]:
    """The axis, start, stop and step of each cut, from a Slice node's inputs or its attributes."""
    first = node.attributes["starts"] if starts is None else starts
    last = node.attributes["ends"] if ends is None else ends
    chosen = normalize_axes(_integers(axes, node.attributes.get("axes", range(len(first)))), rank)
    return list(zip(chosen, first, last, [1] * len(first) if steps is None else steps, strict=True))


def axes_of(node: Node, axes: Array | None) -> tuple[int, ...] | None:
    """A node's axes, from its input or its attribute."""
    found: tuple[int, ...] | None = _integers(axes, node.attributes.get("axes"))
    return found


def _split(node: Node, x: Array, split: Array | None = None) -> list[Array]:
    axis = node.attributes["axis"]
    sizes = split_sizes(x.shape[axis], len(node.outputs), _integers(split, node.attributes.get("split")))
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _reduction(function: Callable[[Dim, Dim], Dim], start: int | None = None) -> Callable[..., Any]:
    def reduce(node: Node, x: Array, axes: Array | None = None) -> Any:
        chosen = axes_of(node, axes) or (() if node.attributes.get("noop_with_empty_axes") else None)
        if start is None and not x.size:
            raise Unsupported("no size is the extreme of none")
        combine = np.frompyfunc(function, 2, 1, identity=start)
        return combine.reduce(x, chosen, keepdims=bool(node.attributes["keepdims"]), initial=start)

    return reduce


def _range(node: Node, *bounds: Array) -> Array:
    values = range(*(int(bound.item()) for bound in bounds))
    return np.array(values, object).reshape(_small(np.array(len(values))))


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
}
_FREE: dict[str, Callable[..., Any]] = {
    "Identity": lambda node, x: x,
    "Cast": lambda node, x: x,
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg),
    "Max": _fold(maximum),
    "Min": _fold(minimum),
    "Concat": lambda node, *parts: np.concatenate(parts, node.attributes["axis"]),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, axes_of(node, axes) or ()),
    "Squeeze": lambda node, x, axes=None: x.squeeze(axes_of(node, axes) or None),
    "Transpose": lambda node, x: x.transpose(node.attributes.get("perm")),
    "Split": _split,
    "ReduceProd": _reduction(operator.mul, 1),
    "ReduceSum": _reduction(operator.add, 0),
    "ReduceMax": _reduction(maximum),
    "ReduceMin": _reduction(minimum),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_FREE,
    **{name: _each(function) for name, function in _COMPARISONS.items()},
    "Div": _each(_divide),
    "Mod": _modulo,
    "Abs": _each(abs),
    "Where": _each(lambda condition, a, b: a if condition else b),
    "Gather": lambda node, x, indices: x.take(
        np.array(_integers(indices), int).reshape(indices.shape), node.attributes["axis"]
    ),
    "Slice": _slice,
    "Reshape": lambda node, x, shape: x.reshape(
        reshaped(x.shape, _integers(shape), node.attributes.get("allowzero", 0))
    ),
    "Expand": lambda node, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, _small(shape))),
    "ConstantOfShape": lambda node, shape: np.full(_small(shape), node.attributes["value"].item(), object),
    "Range": _range,
}
_MOVING = {"Identity", "Concat", "Unsqueeze", "Squeeze", "Transpose", "Split", "Gather", "Slice", "Reshape"}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{
        name: (_each if function.nin == 1 else _fold)(functools.partial(reals.computed, name))
        for name, function in FLOAT_FUNCTIONS.items()
    },
    "Clip": _clip_floats,
}
