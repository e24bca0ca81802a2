"""For each operator that random graphs can hold, how to draw a valid call of it."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
from onnx import TensorProto

from ort_host.sdk import Array

SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 17, 33)


class Feed(NamedTuple):
    array: Array


Operand: TypeAlias = str | Array | Feed
"""The name of a value that the graph already has, a new constant, or a new input."""

Call: TypeAlias = tuple[Sequence[Operand], Mapping[str, Any]]


class Unfit(Exception):
    """The operator does not apply to this value."""


def random_array(random: Random, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
    normal = np.random.default_rng(random.getrandbits(32)).standard_normal(shape)
    kind = np.dtype(dtype).kind
    return np.asarray(normal > 0 if kind == "b" else normal * 4 if kind == "i" else normal, dtype)


class Draw:
    """The choices for one node, whose main operand is the value `x`."""

    def __init__(self, random: Random, values: Mapping[str, Array], x: str) -> None:
        self.random, self._values, self.x = random, values, x
        self.shape, self.dtype, self.rank = values[x].shape, values[x].dtype, values[x].ndim

    def need_rank(self, least: int, most: int = 8) -> None:
        if not least <= self.rank <= most:
            raise Unfit

    def axis(self) -> int:
        self.need_rank(1)
        return self.random.randrange(-self.rank, self.rank)

    def flag(self) -> int:
        return self.random.randrange(2)

    def weights(self, *shape: int) -> Array:
        return random_array(self.random, shape, self.dtype)

    def positive(self, *shape: int) -> Array:
        return np.asarray(abs(self.weights(*shape)) + 1)

    def operand(self, shape: Sequence[int], dtype: npt.DTypeLike | None = None) -> Operand:
        fresh = random_array(self.random, shape, dtype or self.dtype)
        alike = [name for name, value in self._values.items() if (value.shape, value.dtype) == (shape, fresh.dtype)]
        others: list[Operand] = [name for name in alike if name != self.x]
        return self.random.choice([*others, *others, fresh, Feed(fresh)])

    def broadcast_shape(self) -> tuple[int, ...]:
        if self.flag():
            return self.shape
        return tuple(self.random.choice([size, size, 1]) for size in self.shape[self.random.randint(0, self.rank) :])


def _unary(draw: Draw) -> Call:
    return [draw.x], {}


def _with_alpha(draw: Draw) -> Call:
    return [draw.x], {"alpha": draw.random.choice([0.125, 0.5, 1.5])}


def _binary(draw: Draw) -> Call:
    return draw.random.sample([draw.x, draw.operand(draw.broadcast_shape())], 2), {}


def _divide(draw: Draw) -> Call:
    return [draw.x, draw.positive(*draw.broadcast_shape())], {}


def _logical(draw: Draw) -> Call:
    return [Feed(random_array(draw.random, draw.shape, bool)), draw.operand(draw.shape, bool)], {}


def _along_axis(draw: Draw) -> Call:
    return [draw.x], {"axis": draw.axis()}


def _reduce(draw: Draw) -> Call:
    axes = {draw.axis() % draw.rank for _ in range(1 + draw.flag())}
    return [draw.x, np.array(sorted(axes))], {"keepdims": draw.flag()}


def _reshape(draw: Draw) -> Call:
    return [draw.x, np.array([*draw.random.sample(draw.shape, draw.rank)[1:], -1])], {}


def _slice(draw: Draw) -> Call:
    axis = draw.axis()
    size = draw.shape[axis]
    start, step = draw.random.randrange(size), draw.random.choice([1, 1, 2, -1])
    return [draw.x, *np.array([[start], [size if step > 0 else -size - 1], [axis], [step]])], {}


def _gather(draw: Draw) -> Call:
    axis = draw.axis()
    indices = draw.random.choices(range(-draw.shape[axis], draw.shape[axis]), k=draw.random.randint(1, 5))
    return [draw.x, np.array(indices)], {"axis": axis}


def _pad(draw: Draw) -> Call:
    draw.need_rank(1)
    return [draw.x, np.array(draw.random.choices([0, 0, 1, 2], k=2 * draw.rank))], {}


def _matmul(draw: Draw) -> Call:
    draw.need_rank(1)
    batch = draw.shape[:-2] if draw.flag() else ()
    return [draw.x, draw.operand((*batch, draw.shape[-1], draw.random.choice(SIZES)))], {}


def _gemm(draw: Draw) -> Call:
    draw.need_rank(2, 2)
    width, transposed = draw.random.choice(SIZES), draw.flag()
    shape = (width, draw.shape[1]) if transposed else (draw.shape[1], width)
    return [draw.x, draw.operand(shape), draw.weights(width)], {"transB": transposed}


def _window(draw: Draw) -> dict[str, list[int]]:
    draw.need_rank(3, 4)
    kernel = [draw.random.randint(1, min(size, 3)) for size in draw.shape[2:]]
    pads = [draw.random.randrange(size) for size in kernel * 2]
    return {"kernel_shape": kernel, "pads": pads, "strides": [1 + draw.flag() for _ in kernel]}


def _conv(draw: Draw) -> Call:
    window = _window(draw)
    group = draw.random.choice([1, 1, draw.shape[1]])
    filters = draw.random.choice(SIZES) if group == 1 else group
    weights = draw.weights(filters, draw.shape[1] // group, *window["kernel_shape"])
    return [draw.x, weights, draw.weights(filters)], {**window, "group": group}


def _global_pool(draw: Draw) -> Call:
    draw.need_rank(3)
    return [draw.x], {}


def _layer_norm(draw: Draw) -> Call:
    draw.need_rank(1)
    return [draw.x, draw.weights(draw.shape[-1]), draw.weights(draw.shape[-1])], {}


def _batch_norm(draw: Draw) -> Call:
    draw.need_rank(2)
    return [draw.x, *draw.weights(3, draw.shape[1]), draw.positive(draw.shape[1])], {}


Recipe: TypeAlias = Callable[[Draw], Call]


def _each(op_types: str, recipe: Recipe) -> dict[str, Recipe]:
    return dict.fromkeys(op_types.split(), recipe)


FOR_INTEGERS_TOO: Mapping[str, Recipe] = {
    **_each("Add Sub Mul Min Max Equal Greater GreaterOrEqual Less LessOrEqual", _binary),
    **_each("Abs Neg Relu Sign", _unary),
    **_each("And Or Xor", _logical),
    **_each("ReduceSum ReduceMax ReduceMin", _reduce),
    **_each("ArgMax ArgMin Flatten", _along_axis),
    "Div": _divide,
    "Clip": lambda draw: ([draw.x, np.asarray(-draw.positive()), draw.positive()], {}),
    "Where": lambda draw: ([draw.operand(draw.shape, bool), draw.x, draw.operand(draw.broadcast_shape())], {}),
    "Cast": lambda draw: ([draw.x], {"to": draw.random.choice([TensorProto.FLOAT, TensorProto.INT32])}),
    "Transpose": lambda draw: ([draw.x], {"perm": draw.random.sample(range(draw.rank), draw.rank) or None}),
    "Unsqueeze": lambda draw: ([draw.x, np.array([draw.axis()])], {}),
    "Expand": lambda draw: ([draw.x, np.array([3 if size == 1 else 1 for size in (1, *draw.shape)])], {}),
    "Concat": lambda draw: ([draw.x, draw.operand(draw.shape)], {"axis": draw.axis()}),
    "CumSum": lambda draw: ([draw.x, np.array(draw.axis())], {"reverse": draw.flag()}),
    "Reshape": _reshape,
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    "MatMul": _matmul,
}

RECIPES: Mapping[str, Recipe] = {
    **FOR_INTEGERS_TOO,
    **_each("Atan Ceil Cos Erf Exp Floor Log Reciprocal Round Sin Sqrt Tanh", _unary),
    **_each("Gelu HardSwish Mish Selu Sigmoid Softplus Softsign", _unary),
    **_each("Elu HardSigmoid LeakyRelu", _with_alpha),
    **_each("Sum Mean", _binary),
    **_each("Softmax LogSoftmax", _along_axis),
    **_each("ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp", _reduce),
    **_each("MaxPool AveragePool", lambda draw: ([draw.x], _window(draw))),
    **_each("GlobalAveragePool GlobalMaxPool", _global_pool),
    "Pow": lambda draw: ([draw.x, np.array(draw.random.choice([2, 3]), draw.dtype)], {}),
    "PRelu": lambda draw: ([draw.x, draw.weights(*draw.broadcast_shape())], {}),
    "Gemm": _gemm,
    "Conv": _conv,
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
}
