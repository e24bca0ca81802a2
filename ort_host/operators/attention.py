"""What the attributes of the attention operators mean. Heads have the shape (batch, heads, length, size)."""

import math
from collections.abc import Sequence
from typing import Literal

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.operators.geometry import Shape, Size

_MASKED, _PROBABILITIES = 2, 3
_LOWEST_FLOAT32 = -3.4028234663852886e38


class AttentionForm(Record):
    """`softmax(cap(scale * query @ key) + bias) @ value`, in the same terms for every operator that computes it.

    A query sees the keys from `left` before to `right` after its own position, where None is no bound.
    A padding mask does not hide keys: it adds `mask_filter` to their scores.
    `scores_output` says which scores are an output: as they are, capped, masked or as probabilities, from 0 to 3.
    Masked ones hold `hidden_score` for the keys that a query does not see.

    With `last_sees_all`, as in MultiHeadAttention, the first query is at the position of the first new key, and the
    last one has no bound. That matters only where there are more new keys than queries.
    """

    query_heads: int
    kv_heads: int
    scale: float | None = None
    softcap: float = 0.0
    left: int | None = None
    right: int | None = None
    mask_filter: float = -math.inf
    qkv_sizes: Sequence[int] = ()
    scores_output: int | None = None
    hidden_score: float = -math.inf
    last_sees_all: bool = False

    @classmethod
    def of(cls, node: Node) -> "AttentionForm":
        """Reads ONNX's Attention, or one of com.microsoft's. A window of size 0 has a `left` of -1, and is empty."""
        if not node.domain:
            return _standard(node)
        return _group_query(node) if node.op_type == "GroupQueryAttention" else _encoder(node)

    def scale_for(self, head_size: Size) -> float:
        return 1 / math.sqrt(max(int(head_size), 1)) if self.scale is None else self.scale

    def split_qkv(self, shape: Sequence[Size]) -> Sequence[int]:
        """The widths of the queries, keys and values that lie side by side in a projection."""
        sizes = self.qkv_sizes or (int(shape[-1]) // 3,) * 3
        if len(shape) != 3 or len(sizes) != 3 or min(sizes) < 0 or sum(sizes) != shape[2]:
            raise InvalidArgument(f"a projection of shape {list(shape)} does not split into Q, K and V {list(sizes)}")
        return sizes


def head_shape(shape: Sequence[Size], heads: int) -> Shape:
    """The shape (batch, length, heads, size) into which (batch, length, heads * size) splits."""
    if len(shape) != 3 or heads < 1 or int(shape[2]) % heads:
        raise InvalidArgument(f"cannot split a tensor of shape {list(shape)} into {heads} heads")
    return shape[0], shape[1], heads, int(shape[2]) // heads


def padding_layout(
    mask: Sequence[Size], batch: Size, queries: Size, keys: Size
) -> Literal["ends", "ends_and_starts", "keys", "scores"]:
    """What a com.microsoft padding mask of this shape holds.

    A vector starts with where each sequence's keys end, and may go on with where they start.
    Any other mask is positive for what is kept, by key or by query and key.
    """
    shape = tuple(mask)
    if len(shape) == 1 and shape[0] in (batch, 2 * batch, 3 * batch + 2):
        return "ends_and_starts" if shape[0] == 2 * batch else "ends"
    if len(shape) == 2 and shape in ((batch, keys), (batch, 1), (1, 1)):
        return "keys"
    if len(shape) == 3 and shape == (batch, queries, keys):
        return "scores"
    if len(shape) == 4:
        raise NotImplementedError("a mask of rank 4 is not supported")
    raise InvalidArgument(f"a mask of shape {list(shape)} does not fit a batch of {batch} with {keys} keys")


def _standard(node: Node) -> AttentionForm:
    attributes = node.attributes
    mode = attributes["qk_matmul_output_mode"]
    left, right = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if mode not in range(4):
        raise InvalidArgument(f"qk_matmul_output_mode must be from 0 to 3, not {mode}")
    if min(left, right) < -1:
        raise InvalidArgument(f"window sizes must be at least -1, not {left} and {right}")
    if any(node.inputs[4:5]) != any(node.inputs[5:6]):
        raise InvalidArgument("past_key and past_value must be given together")
    return AttentionForm(
        attributes.get("q_num_heads", 0),
        attributes.get("kv_num_heads", 0),
        attributes.get("scale"),
        attributes["softcap"],
        left=_bound(left),
        right=0 if attributes["is_causal"] else _bound(right),
        scores_output=mode if any(node.outputs[3:]) else None,
    )


def _encoder(node: Node) -> AttentionForm:
    attributes, heads = node.attributes, _required(node, "num_heads")
    is_multi_head = node.op_type.endswith("MultiHeadAttention")
    if not is_multi_head:
        _refuse(do_rotary=attributes["do_rotary"], past_present_share_buffer=attributes["past_present_share_buffer"])
    return AttentionForm(
        heads,
        heads,
        attributes["scale"] or None,
        right=0 if attributes.get("unidirectional") else None,
        mask_filter=attributes["mask_filter_value"],
        qkv_sizes=attributes.get("qkv_hidden_sizes", ()),
        scores_output=_MASKED if any(node.outputs[3:]) else None,
        hidden_score=_LOWEST_FLOAT32,
        last_sees_all=is_multi_head,
    )


def _group_query(node: Node) -> AttentionForm:
    attributes = node.attributes
    size, is_causal = attributes["local_window_size"], attributes["causal"]
    scores = attributes["qk_output"]
    if size != -1 and (size < 0 or not is_causal):
        raise InvalidArgument(f"local_window_size must be -1, or at least 0 if causal, not {size}")
    if scores not in (1, 2) if any(node.outputs[3:]) else scores:
        raise InvalidArgument(f"qk_output must be 1 or 2 with the output output_qk and 0 without, not {scores}")
    return AttentionForm(
        _required(node, "num_heads"),
        _required(node, "kv_num_heads"),
        attributes["scale"] or None,
        attributes["softcap"],
        left=None if size == -1 else size - 1,
        right=0 if is_causal else None,
        scores_output=(None, _MASKED, _PROBABILITIES)[scores],
        hidden_score=0.0,
    )


def _bound(reach: int) -> int | None:
    return reach if reach >= 0 else None


def _required(node: Node, name: str) -> int:
    count = node.attributes.get(name)
    if not isinstance(count, int):
        raise InvalidArgument(f"the attribute '{name}' is missing, or is no integer")
    return count


def _refuse(**features: object) -> None:
    """Raises for the first of these inputs, outputs or attributes that is in use."""
    for name, is_used in features.items():
        if is_used:
            raise NotImplementedError(f"'{name}' is not supported")
