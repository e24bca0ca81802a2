"""The attention of encoders and of encoder-decoder models, with masks that mark padding."""

from dataclasses import dataclass

import numpy as np

from ort_host.sdk import Array, Compute, DType, InvalidArgument, Node, OpKernelInfo, ValueType
from ort_host_cpu.kernels.attention import attend, merge_heads, split_heads, visible_keys
from ort_host_cpu.kernels.matrices import matmul
from ort_host_cpu.kernels.microsoft.schemas import Types, dtype_of, operator, refuse, with_last_size
from ort_host_cpu.kernels.quantization.exact import QuantizedMatrix, per_column, rescale
from ort_host_cpu.kernels.quantization.linear import per_tensor
from ort_host_cpu.precision import widen
from ort_host_cpu.weights import prepared

_MASK_FILTER = -10000.0


@dataclass(frozen=True)
class _Heads:
    """The attributes that these operators share. Padding is not hidden: `mask_filter` is added to its scores."""

    count: int
    scale: float
    mask_filter: float
    is_causal: bool

    def attend(self, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None) -> Array:
        batch, _, queries, _ = q.shape
        keys = k.shape[2]
        if mask is not None and not (kept := _kept_keys(mask, batch, queries, keys)).all():
            padding = np.where(kept, np.float32(0), np.float32(self.mask_filter))
            bias = padding if bias is None else padding + widen(bias)
        visible = visible_keys(queries, keys, keys - queries, right=0) if self.is_causal else None
        return merge_heads(attend(q, k, v, bias=bias, visible=visible, scale=self.scale or None))

    def attend_to_self(
        self, qkv: Array, sizes: tuple[int, ...], mask: Array | None, past: Array | None, bias: Array | None
    ) -> tuple[Array, Array, Array]:
        """The output, and all the keys and values, for queries, keys and values that lie side by side."""
        sizes = sizes or (qkv.shape[-1] // 3,) * 3
        if qkv.ndim != 3 or len(sizes) != 3 or sum(sizes) != qkv.shape[2]:
            raise InvalidArgument(f"a projection of shape {list(qkv.shape)} does not split into Q, K and V {sizes}")
        q, k, v = (split_heads(part, self.count) for part in np.split(qkv, np.cumsum(sizes[:2]), axis=2))
        if past is not None:
            k, v = _appended(past[0], k), _appended(past[1], v)
        return self.attend(q, k, v, mask, bias), k, v


def _kept_keys(mask: Array, batch: int, queries: int, keys: int) -> Array:
    """Which keys are not padding, in a shape that broadcasts against the scores."""
    if mask.ndim == 1 and mask.size in (batch, 2 * batch, 3 * batch + 2):
        ends = mask[:batch].reshape(batch, 1, 1, 1)
        starts = mask[batch:].reshape(ends.shape) if mask.size == 2 * batch else 0
        return np.asarray((np.arange(keys) >= starts) & (np.arange(keys) < ends))
    if mask.shape in ((batch, 1), (1, 1), (batch, keys)):
        return mask[:, None, None] > 0
    if mask.shape == (batch, queries, keys):
        return mask[:, None] > 0
    if mask.ndim == 4:
        raise NotImplementedError("a mask of rank 4 is not supported")
    raise InvalidArgument(f"a mask of shape {list(mask.shape)} does not fit a batch of {batch} with {keys} keys")


def _appended(past: Array | None, new: Array) -> Array:
    return new if past is None else np.concatenate([widen(past), new], axis=2)


def attention_types(node: Node, inputs: Types) -> Types:
    """The output keeps the batch and length of the queries, and the caches have their dtype."""
    query = inputs[0]
    output = with_last_size(query, None) if query.shape and len(query.shape) == 3 else ValueType(query.dtype)
    return [output, *[ValueType(query.dtype)] * 3]


@operator("Attention", attention_types, factory=True)
def attention(
    info: OpKernelInfo,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
    unidirectional: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Compute:
    refuse(do_rotary=bool(do_rotary), past_present_share_buffer=bool(past_present_share_buffer))
    heads = _Heads(num_heads, scale, mask_filter_value, bool(unidirectional))

    def compute(
        x: Array,
        weights: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        past: Array | None = None,
        attention_bias: Array | None = None,
        past_sequence_length: Array | None = None,
    ) -> tuple[Array, ...]:
        qkv = matmul(widen(x), widen(weights))
        if bias is not None:
            qkv += widen(bias)
        return _outputs(info, x.dtype, *heads.attend_to_self(qkv, qkv_hidden_sizes, mask, past, attention_bias))

    return compute


def _outputs(info: OpKernelInfo, dtype: DType, y: Array, k: Array, v: Array) -> tuple[Array, ...]:
    outputs = (y, np.stack([k, v])) if any(info.node.outputs[1:]) else (y,)
    return tuple(output.astype(dtype, copy=False) for output in outputs)


@operator("QAttention", dtype_of(2), factory=True)
def quantized_attention(
    info: OpKernelInfo,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
    unidirectional: int = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Compute:
    refuse(do_rotary=bool(do_rotary), past_present_share_buffer=bool(past_present_share_buffer))
    heads = _Heads(num_heads, scale, mask_filter_value, bool(unidirectional))
    matrix = prepared(info, (1, 7), QuantizedMatrix)

    def compute(
        x: Array,
        weights: Array,
        bias: Array,
        x_scale: Array,
        weight_scale: Array,
        mask: Array | None = None,
        x_zero_point: Array | None = None,
        weight_zero_point: Array | None = None,
        past: Array | None = None,
    ) -> tuple[Array, ...]:
        right = matrix(weights, weight_zero_point)
        factor = per_tensor(widen(x_scale)) * per_column(widen(weight_scale), right.shape)
        qkv = rescale(right.multiply(x, x_zero_point), factor) + widen(bias)
        return _outputs(info, bias.dtype, *heads.attend_to_self(qkv, (), mask, past, None))

    return compute


@operator("MultiHeadAttention", attention_types, factory=True)
def multi_head_attention(
    info: OpKernelInfo,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
    unidirectional: int = 0,
) -> Compute:
    refuse(qk=any(info.node.outputs[3:]), past_sequence_length=any(info.node.inputs[8:9]))
    refuse(cache_indirection=any(info.node.inputs[9:]))
    heads = _Heads(num_heads, scale, mask_filter_value, bool(unidirectional))

    def compute(
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
        attention_bias: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        *_: None,
    ) -> tuple[Array, ...]:
        q, k, v = (split_heads(part, num_heads) for part in _biased(_unpacked(query, key, value), bias))
        if unidirectional and q.shape[2] not in (1, k.shape[2]):
            raise NotImplementedError("unidirectional attention needs as many new keys as queries")
        k, v = _appended(past_key, k), _appended(past_value, v)
        y = heads.attend(q, k, v, mask, attention_bias)
        return tuple(output.astype(query.dtype, copy=False) for output in (y, k, v))

    return compute


def _unpacked(query: Array, key: Array | None, value: Array | None) -> list[Array]:
    """A tensor of rank 5 holds queries, keys and values, or keys and values, on its fourth axis."""
    parts = []
    for given in (query, key, value):
        if given is not None and given.ndim == 5:
            parts += [merge_heads(part) for part in widen(given).transpose(3, 0, 2, 1, 4)]
        elif given is not None:
            parts.append(widen(given))
    if len(parts) != 3 or parts[0].ndim != 3:
        raise InvalidArgument("the first three inputs must hold queries, keys and values, once each")
    return parts


def _biased(parts: list[Array], bias: Array | None) -> list[Array]:
    """Keys and values of rank 4 come from a cache, and have their bias already."""
    if bias is None:
        return parts
    hidden = parts[0].shape[2]
    biases = np.split(widen(bias), [hidden, 2 * hidden])
    return [part + own if part.ndim == 3 else part for part, own in zip(parts, biases, strict=True)]
