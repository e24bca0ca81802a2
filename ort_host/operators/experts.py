"""What the attributes of the mixtures of experts mean, and how their weights are laid out."""

import math
from collections.abc import Sequence
from typing import TypeVar

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.operators.geometry import Size

_Input = TypeVar("_Input")

_ACTIVATIONS = ("identity", "relu", "gelu", "silu", "swiglu")
_ROUTER_WEIGHTS = 14


class ExpertLayer(Record):
    """One linear layer of all experts: where its weights, scales, bias and zero points are among a node's inputs.

    An expert's weights have a row of `depth` elements for each of the product's `columns`. Old files declare those two
    sizes the other way round for the same bytes, so weights are reshaped and never transposed.

    `bits` is 0 for floats. Otherwise a row is a stream of codes, the low bits first, that stand for
    `(code - zero_point) * scale`, and each `block_size` of them share a scale, or all for 0. Zero points are such
    streams too: one for each row if scales have rank 3, and else one for each expert.
    """

    positions: tuple[int | None, ...]
    bits: int = 0
    block_size: int = 0

    @property
    def default_zero_point(self) -> int:
        return 1 << (self.bits - 1)

    def operands(self, inputs: Sequence[_Input]) -> list[_Input | None]:
        """The weights, scales, bias and zero points."""
        return [
            None if position is None or position >= len(inputs) else inputs[position] for position in self.positions
        ]

    def weight_shape(self, given: Sequence[Size], experts: int, depth: int) -> tuple[int, int, int]:
        """The (experts, columns, floats or bytes of a row) to which weights of the given shape are reshaped."""
        row = self.bytes_for(depth) if self.bits else depth
        if len(given) != 3 or given[0] != experts or not row or int(given[1] * given[2]) % row:
            raise InvalidArgument(f"weights of shape {list(given)} are not those of {experts} experts of depth {depth}")
        return experts, int(given[1] * given[2]) // row, row

    def blocks(self, scales: Sequence[Size], experts: int, columns: int, depth: int) -> int:
        """How many scales each row has. Their shape tells where `block_size` does not."""
        blocks = int(scales[2]) if len(scales) == 3 else 1
        fits = blocks == depth // self.block_size if self.block_size and blocks > 1 else blocks > 0
        if len(scales) > 3 or tuple(scales[:2]) != (experts, columns) or not fits or depth % blocks:
            raise InvalidArgument(f"scales of shape {list(scales)} do not fit {[experts, columns, depth]} weights")
        return blocks

    def bytes_for(self, codes: int) -> int:
        return -(-codes * self.bits // 8)


class ExpertsForm(Record):
    """Each token is the weighted sum of `down(activation(up(token)))` over the `chosen` experts that score highest.

    An expert's weight is its share of the softmax over all scores, or the input at `router_weights` if there is one.
    With `normalizes`, the chosen weights are divided by their sum.

    "gelu" is the tanh approximation. "swiglu" is `g * sigmoid(alpha * g) * (l + beta)`, for a gate `g` of at most
    `limit` and a linear half `l` within it on both sides; see `halves`. Where there is a `linear` layer, it gives `l`,
    by which any other activation is simply multiplied.
    """

    chosen: int
    normalizes: bool
    activation: str
    alpha: float
    beta: float
    limit: float
    interleaved: bool
    up: ExpertLayer
    down: ExpertLayer
    linear: ExpertLayer | None
    router_weights: int | None

    @classmethod
    def of(cls, node: Node) -> "ExpertsForm":
        """Reads MoE or QMoE. `use_sparse_mixer` has no effect, as on onnxruntime's CPU."""
        attributes, is_quantized = node.attributes, node.op_type == "QMoE"
        activation, fusion = attributes["activation_type"], attributes["swiglu_fusion"]
        up, down, linear = (_quantized_layer(node, n) if is_quantized else _float_layer(n) for n in range(3))
        has_linear = bool(linear.operands(node.inputs)[0])
        has_router_weights = any(node.inputs[_ROUTER_WEIGHTS : _ROUTER_WEIGHTS + 1])
        if activation not in _ACTIVATIONS:
            raise NotImplementedError(f"the activation '{activation}' is not supported")
        if attributes["swiglu_limit_after_activation"]:
            raise NotImplementedError("'swiglu_limit_after_activation' is not supported")
        if activation == "swiglu" and fusion not in ((0,) if has_linear else (1, 2)):
            raise InvalidArgument(f"swiglu_fusion must be 0 with fc3 weights and 1 or 2 without, not {fusion}")
        if not all(
            all(layer.operands(node.inputs)[: 1 + is_quantized]) for layer in [up, down, linear][: 2 + has_linear]
        ):
            raise InvalidArgument("the weights or the scales of a layer are missing")
        # onnxruntime's QMoE takes the softmax of the chosen scores alone, unless some weights have 3 bits.
        is_normalized = is_quantized and not has_router_weights and 3 not in (up.bits, down.bits)
        return cls(
            attributes["k"],
            bool(attributes["normalize_routing_weights"]) or is_normalized,
            activation,
            attributes["activation_alpha"],
            attributes["activation_beta"],
            attributes.get("swiglu_limit", math.inf),
            fusion == 1,
            up,
            down,
            linear if has_linear else None,
            _ROUTER_WEIGHTS if has_router_weights else None,
        )

    @property
    def is_fused(self) -> bool:
        """Whether `up` gives both the gate and the linear half."""
        return self.activation == "swiglu" and self.linear is None

    def halves(self, columns: int) -> tuple[slice, slice]:
        """Which columns of a fused `up` are the gate, and which the linear half."""
        if columns % 2:
            raise InvalidArgument(f"{columns} columns do not split into a gate and a linear half")
        if self.interleaved:
            return slice(0, columns, 2), slice(1, columns, 2)
        return slice(0, columns // 2, 1), slice(columns // 2, columns, 1)

    def expert_count(self, x: Sequence[Size], scores: Sequence[Size]) -> int:
        """For an input and scores of these shapes."""
        if len(x) not in (2, 3) or len(scores) != 2 or scores[0] != math.prod(x[:-1]):
            raise InvalidArgument(f"router_probs of shape {list(scores)} need a row for each token of {list(x)}")
        if not 0 < self.chosen <= int(scores[1]):
            raise InvalidArgument(f"cannot choose {self.chosen} of {scores[1]} experts")
        return int(scores[1])


def _float_layer(index: int) -> ExpertLayer:
    return ExpertLayer((2 + 2 * index, None, 3 + 2 * index, None))


def _quantized_layer(node: Node, index: int) -> ExpertLayer:
    attributes, first = node.attributes, 2 + 3 * index
    bits = attributes.get(f"fc{index + 1}_expert_weight_bits", attributes["expert_weight_bits"])
    if attributes["quant_type"] != "int":
        raise NotImplementedError(f"the quant_type '{attributes['quant_type']}' is not supported")
    if bits not in (2, 3, 4, 8):
        raise InvalidArgument(f"experts' weights must have 2, 3, 4 or 8 bits, not {bits}")
    return ExpertLayer((first, first + 1, first + 2, 11 + index), bits, max(attributes["block_size"], 0))
