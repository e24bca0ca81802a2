"""The attention of com.microsoft's encoders and encoder-decoder models, spelled out for fusion to join."""

from collections.abc import Sequence

import numpy as np

from ort_host.sdk import Array, AttentionForm, Fail, Node, RotaryForm, padding_layout
from ort_host_numba_jit.frontend.operators.attention import (
    attend,
    merge_heads,
    per_sequence,
    rotate,
    split_heads,
    window,
)
from ort_host_numba_jit.frontend.operators.declines import checking, refuse
from ort_host_numba_jit.frontend.operators.gathers import gather
from ort_host_numba_jit.frontend.operators.generators import positions
from ort_host_numba_jit.frontend.operators.movement import concat
from ort_host_numba_jit.frontend.operators.products import matmul
from ort_host_numba_jit.frontend.operators.quantization import per_tensor
from ort_host_numba_jit.frontend.operators.quantized_products import matmul_integer_to_float
from ort_host_numba_jit.frontend.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.formulas import Number
from ort_host_numba_jit.ir.sizes import Dim, same
from ort_host_numba_jit.ir.steps import Append
from ort_host_numba_jit.ir.types import BYTES
from ort_host_numba_jit.ir.views import View


def _attend_past_padding(
    t: Tracer, form: AttentionForm, heads: Sequence[View], new: Dim, mask: View | None, bias: View | None
) -> list[View]:
    """The output, and the scores if they are one too. The last `new` keys came with the queries."""
    q, k, v = heads
    queries, keys = q.shape[2], k.shape[2]
    if mask:
        penalty = Number(form.mask_filter, q.dtype)
        padding = t.apply("where", _kept_keys(t, mask, q.shape[0], queries, keys), 0, penalty)
        bias = t.apply("add", padding, bias) if bias else padding
    conditions = window(t, form, queries, keys, keys - new)
    if conditions and form.last_sees_all and not same(new, queries):
        conditions = [t.apply("or", *conditions, t.apply("equal", positions(t, queries).insert(1), queries - 1))]
    y, *scores = attend(t, form, q, k, v, bias=bias, conditions=conditions)
    return [merge_heads(t, y), *scores]


def _kept_keys(t: Tracer, mask: View, batch: Dim, queries: Dim, keys: Dim) -> View:
    """Which keys are not padding, in a shape that broadcasts against the scores."""
    layout = padding_layout(mask.shape, batch, queries, keys)
    if layout == "keys":
        return t.apply("greater", mask.insert(1).insert(1), 0)
    if layout == "scores":
        return t.apply("greater", mask.insert(1), 0)
    kept = t.apply("less", positions(t, keys), per_sequence(t, mask.slice(0, 0, batch)))
    if layout == "ends":
        return kept
    starts = per_sequence(t, mask.slice(0, batch, batch))
    return t.apply("and", kept, t.apply("greater_equal", positions(t, keys), starts))


@lowers("Attention", domain=MICROSOFT, dtypes=FLOAT32, check=checking(AttentionForm.of))
def attention(
    t: Tracer,
    x: View,
    weights: View,
    bias: View | None = None,
    mask: View | None = None,
    past: View | None = None,
    attention_bias: View | None = None,
    past_sequence_length: View | None = None,
) -> list[View]:
    return _attend_to_self(t, matmul(t, x, weights), bias, mask, past, attention_bias)


@lowers("QAttention", domain=MICROSOFT, dtypes=BYTES, constant=[1, 7], check=checking(AttentionForm.of))
def quantized_attention(
    t: Tracer,
    x: View,
    weights: View,
    bias: View,
    x_scale: View,
    weight_scale: View,
    mask: View | None = None,
    x_zero: View | None = None,
    weight_zero: View | None = None,
    past: View | None = None,
) -> list[View]:
    qkv = matmul_integer_to_float(t, x, weights, per_tensor(t, x_scale), weight_scale, x_zero, weight_zero)
    return _attend_to_self(t, qkv, bias, mask, past, None)


def _attend_to_self(
    t: Tracer, qkv: View, bias: View | None, mask: View | None, past: View | None, attention_bias: View | None
) -> list[View]:
    form = AttentionForm.of(t.node)
    qkv = t.apply("add", qkv, bias.broadcast(qkv.shape)) if bias else qkv
    sizes = form.split_qkv(qkv.shape)
    q, k, v = (split_heads(t, qkv.slice(2, sum(sizes[:n]), size), form.query_heads) for n, size in enumerate(sizes))
    if not (past or any(t.node.outputs[1:])):
        return _attend_past_padding(t, form, (q, k, v), q.shape[2], mask, attention_bias)
    if sizes[1] != sizes[2]:
        raise Fail("a cache needs keys and values of one size")
    present = k.insert(0, 2, sizes[1] * qkv.strides[2])
    present = concat(t, past, present, axis=3) if past else present
    heads = q, present.select(0, 0), present.select(0, 1)
    return [*_attend_past_padding(t, form, heads, q.shape[2], mask, attention_bias), present]


def _without_beams(node: Node, form: AttentionForm) -> str | None:
    return refuse(cache_indirection=any(node.inputs[9:]))


@lowers(
    "MultiHeadAttention", domain=MICROSOFT, dtypes=FLOAT32, known=[8], check=checking(AttentionForm.of, _without_beams)
)
def multi_head_attention(
    t: Tracer,
    query: View,
    key: View | None = None,
    value: View | None = None,
    bias: View | None = None,
    mask: View | None = None,
    attention_bias: View | None = None,
    past_key: View | None = None,
    past_value: View | None = None,
    past_length: Array | None = None,
    *_: None,
) -> list[View]:
    form = AttentionForm.of(t.node)
    parts = [part for given in (query, key, value) if given for part in _unpacked(t, given)]
    if len(parts) != 3 or parts[0].rank != 3:
        raise Fail("the first three inputs must hold queries, keys and values, once each")
    if bias:
        parts = _biased(t, parts, bias)
    q, k, v = (split_heads(t, part, form.query_heads) for part in parts)
    new = k.shape[2]
    if past_length is not None and past_key and past_value:
        presents = [_written(t, past, rows, past_length.item()) for past, rows in ((past_key, k), (past_value, v))]
        k, v = (present.slice(2, 0, past_length.item() + new) for present in presents)
    else:
        k, v = presents = [
            concat(t, past, rows, axis=2) if past else rows for past, rows in ((past_key, k), (past_value, v))
        ]
    y, *scores = _attend_past_padding(t, form, (q, k, v), new, mask, attention_bias)
    return [y, *presents, *scores]


def _written(t: Tracer, buffer: View, new: View, start: Dim) -> View:
    """A cache of a fixed capacity, with new rows from `start` on."""
    end = start + new.shape[2]
    if buffer.rank != 4 or start < 0 or end > buffer.shape[2] or buffer.slice(2, 0, new.shape[2]).shape != new.shape:
        raise Fail(f"a cache of shape {list(buffer.shape)} has no room for {list(new.shape)} at {start}")
    out = t.empty(new.dtype, buffer.shape)
    starts, ends = (t.full(bound, np.int64, new.shape[:1]) for bound in (start, end))
    t.add(Append(out, buffer, new, starts, ends, end, keeps_rest=True))
    return out


def _unpacked(t: Tracer, x: View) -> list[View]:
    """A tensor of rank 5 holds queries, keys and values, or keys and values, on its fourth axis."""
    if x.rank != 5:
        return [x]
    return [merge_heads(t, x.select(3, part).transpose([0, 2, 1, 3])) for part in range(x.shape[3])]


def _biased(t: Tracer, parts: Sequence[View], bias: View) -> list[View]:
    """Keys and values of rank 4 come from a cache, and have their bias already."""
    hidden = parts[0].shape[2]
    if bias.rank != 1 or bias.size < 2 * hidden:
        raise Fail(f"a bias of shape {list(bias.shape)} does not fit queries of size {hidden}")
    biases = [bias.slice(0, n * hidden, size) for n, size in enumerate((hidden, hidden, bias.size - 2 * hidden))]
    return [t.apply("add", part, own) if part.rank == 3 else part for part, own in zip(parts, biases, strict=True)]


@lowers("RotaryEmbedding", domain=MICROSOFT, dtypes=FLOAT32, check=checking(RotaryForm.of))
def rotary_embedding(t: Tracer, x: View, position_ids: View, cos: View, sin: View) -> View:
    form = RotaryForm.of(t.node)
    heads = split_heads(t, x, form.head_count(x.shape, cos.shape))
    pairs = form.pairs(heads.shape[3], cos.shape, sin.shape)
    if position_ids.size == 1:
        position_ids = counted_from(t, position_ids, heads.shape[2])
    angles = [gather(t, cache.slice(1, 0, pairs), position_ids, axis=0, wraps=False) for cache in (cos, sin)]
    y = rotate(t, heads, angles, form.interleaved)
    return merge_heads(t, y) if x.rank == 3 else y


def counted_from(t: Tracer, first: View, count: Dim) -> View:
    """A row of `count` positions from each element of `first`."""
    return t.apply("add", t.cast(t.reshape(first, [first.size, 1]), np.int64), positions(t, count))
