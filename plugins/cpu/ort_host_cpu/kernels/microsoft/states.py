"""The layers of language models that carry a state of fixed size from token to token."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ort_host.sdk import Array, InvalidArgument
from ort_host_cpu.blas import calls_blas
from ort_host_cpu.kernels.activations import logistic
from ort_host_cpu.kernels.microsoft.packed_batches import captured_counts, sequence_spans
from ort_host_cpu.pacing import allocate, filled, stoppable
from ort_host_cpu.precision import widen
from ort_host_cpu.registry import MICROSOFT, kernels


def _operands(rule: str, decay: Array | None, rate: Array | None) -> tuple[Array | None, Array | None]:
    """Those of the two that an update rule uses."""
    if rule not in ("linear", "gated", "delta", "gated_delta"):
        raise InvalidArgument(f"there is no update_rule '{rule}'")
    if ("gated" in rule and decay is None) or ("delta" in rule and rate is None):
        raise InvalidArgument(f"the update_rule '{rule}' lacks its decay or its beta")
    return decay if "gated" in rule else None, rate if "delta" in rule else None


def _updates(state: Array, keys: Array, values: Array, kept: Array | None, rates: Array | None) -> Iterator[Array]:
    """Advances a state (..., key size, value size) by each token, and yields what was written at its key."""
    for token, (key, change) in stoppable(enumerate(zip(keys, values, strict=True))):
        if kept is not None:
            state *= kept[token][..., None]
        if rates is not None:
            change = (change - _read(state, key)) * rates[token][..., None]
        state += key[..., None] * change[..., None, :]
        yield change


def _read(state: Array, keys: Array) -> Array:
    return np.asarray(keys[..., None, :] @ state)[..., 0, :]


def _repeated(heads: Array, count: int, axis: int) -> Array:
    if not heads.shape[axis] or count % heads.shape[axis]:
        raise InvalidArgument(f"{count} heads cannot share {heads.shape[axis]}")
    return heads if heads.shape[axis] == count else heads.repeat(count // heads.shape[axis], axis)


@kernels.op("LinearAttention", since=1, domain=MICROSOFT)
@calls_blas
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str,
    scale: float,
    state_window: int,
) -> tuple[Array, Array]:
    if state_window:
        raise NotImplementedError("'state_window' is not supported")
    (batch, length, _), size = query.shape, query.shape[2] // q_num_heads
    decay, beta = _operands(update_rule, decay, beta)

    def by_token(x: Array, heads: int) -> Array:
        return widen(x).reshape(batch, length, heads, x.shape[2] // heads).swapaxes(0, 1)

    heads, values = max(q_num_heads, kv_num_heads), by_token(value, kv_num_heads)
    queries = _repeated(by_token(query, q_num_heads), heads, 2) * (scale or 1 / math.sqrt(size))
    keys = _repeated(by_token(key, key.shape[2] // size), kv_num_heads, 2)
    kept = None if decay is None else np.exp(by_token(decay, kv_num_heads))
    state = filled((batch, kv_num_heads, size, values.shape[3]), 0 if past is None else past, values.dtype)
    y = allocate((batch, length, kv_num_heads, heads // kv_num_heads, values.shape[3]), query.dtype)
    for token, _ in enumerate(
        _updates(state, keys, values, kept, None if beta is None else widen(beta).swapaxes(0, 1))
    ):
        y[:, token] = queries[token].reshape(batch, kv_num_heads, heads // kv_num_heads, size) @ state
    present = state.astype(query.dtype if past is None else past.dtype, copy=False)
    return y.reshape(batch, length, heads * values.shape[3]), present


@kernels.op("GatedDeltaNet", since=1, domain=MICROSOFT)
@calls_blas
def gated_delta_net(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bounds: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    past: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    captures: Array | None = None,
    is_capturing: Array | None = None,
    *,
    update_rule: str,
    scale: float,
    qk_l2_norm: int,
    beta_activation: str,
    gate_activation: str,
    gate_lower_bound: float,
    state_update_capacity: int,
) -> tuple[Array, Array, Array]:
    """Its states are (batch, heads, value size, key size)."""
    if key is None or value is None:
        query, key, value = _unpacked(query, past)
    leading, (heads, width), size = query.shape[:-2], value.shape[-2:], query.shape[-1]
    queries, keys, values = (widen(x).reshape(math.prod(leading), *x.shape[-2:]) for x in (query, key, value))
    if qk_l2_norm:
        queries, keys = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-12) for x in (queries, keys))
    kept, rates = _operands(update_rule, decay, beta)
    if kept is not None:
        gates = widen(kept).reshape(len(values), heads, -1)
        kept = np.exp(_gate(gates, a_log, dt_bias, gate_activation, gate_lower_bound))
    if rates is not None:
        rates = (logistic if beta_activation == "sigmoid" else np.asarray)(widen(rates)).reshape(len(values), heads)
    if bounds is None:
        if past is None and len(leading) < 2:
            raise InvalidArgument("without cu_seqlens it needs initial_state, which tells the size of the batch")
        batch = leading[0] if past is None else len(past)
        bounds = np.arange(batch + 1) * (len(values) // batch)
    spans, capacity = sequence_spans(bounds, len(values)), state_update_capacity
    counts = captured_counts(captures, spans, capacity)
    states = filled((len(spans), heads, size, width), 0 if past is None else past.mT, np.float32)
    shapes = [(heads, 1) if kept is None else kept.shape[1:], keys.shape[1:], (heads, width)]
    factors = [np.zeros((len(spans), capacity, *shape), np.float32) for shape in shapes]
    queries, y = _repeated(queries, heads, 1) * (scale or 1 / math.sqrt(size)), allocate(values.shape, query.dtype)
    for n, (span, state) in enumerate(zip(spans, states, strict=True)):
        own: list[Any] = [None if x is None else x[span] for x in (_repeated(keys, heads, 1), values, kept, rates)]
        for token, change in enumerate(_updates(state, *own), span.start):
            y[token] = _read(state, queries[token])
            if token - span.start < counts[n] and (is_capturing is None or is_capturing.any()):
                for store, factor in zip(
                    factors, (1 if kept is None else kept[token], keys[token], change), strict=True
                ):
                    store[n, token - span.start] = factor
    updates = np.hstack([store.reshape(len(spans), math.prod(store.shape[1:])) for store in factors])
    return y.reshape(*leading, heads, width), np.ascontiguousarray(states.mT), updates


def _unpacked(qkv: Array, past: Array | None) -> tuple[Array, Array, Array]:
    if past is None or past.ndim != 4:
        raise InvalidArgument("packed queries, keys and values need initial_state, which tells their sizes")
    _, heads, width, size = past.shape
    split = (qkv.shape[-1] - heads * width) // 2
    query, key, value = np.split(qkv, [split, 2 * split], axis=-1)
    rows = qkv.shape[:-1]
    return query.reshape(*rows, -1, size), key.reshape(*rows, -1, size), value.reshape(*rows, heads, width)


def _gate(x: Array, a_log: Array | None, bias: Array | None, activation: str, lower_bound: float) -> Array:
    """The logarithm of the share of the state that is kept."""
    if activation == "none":
        return x
    if activation not in ("softplus", "qwen", "sigmoid", "kda") or a_log is None or bias is None:
        raise InvalidArgument(f"the gate_activation '{activation}' is unknown, or lacks a_log or dt_bias")
    rate, x = np.exp(a_log)[:, None], x + bias.reshape(len(a_log), -1)
    return np.asarray(
        lower_bound * logistic(rate * x) if activation in ("sigmoid", "kda") else -rate * np.logaddexp(x, 0)
    )


@kernels.op("VarlenCausalConvWithState", since=1, domain=MICROSOFT)
def packed_causal_conv(
    x: Array,
    weights: Array,
    bounds: Array,
    bias: Array | None,
    past: Array,
    captures: Array | None = None,
    kernel_delta: Array | None = None,
    previous_mask: Array | None = None,
    *,
    activation: str,
    dilation: int,
    state_update_capacity: int,
) -> tuple[Array, Array, Array]:
    if kernel_delta is not None or previous_mask is not None:
        raise NotImplementedError("'kernel_delta' and 'previous_mask' are not supported")
    if activation not in ("none", "silu", "swish") or dilation < 1:
        raise InvalidArgument(f"the activation '{activation}' or the dilation {dilation} is not valid")
    spans, taps = sequence_spans(bounds, len(x)), widen(weights)[:, 0].T
    if past.shape != (len(spans), x.shape[1], (len(taps) - 1) * dilation):
        raise InvalidArgument(f"a state of shape {list(past.shape)} does not fit weights of {list(weights.shape)}")
    y, present = filled(x.shape, 0 if bias is None else bias, taps.dtype), np.empty_like(past)
    updates = np.zeros((len(spans), state_update_capacity, x.shape[1]), x.dtype)
    for n, count in stoppable(enumerate(captured_counts(captures, spans, state_update_capacity))):
        new = x[spans[n]]
        history = widen(np.concatenate([past[n].T, new]))
        for number, tap in enumerate(taps):
            y[spans[n]] += history[number * dilation :][: len(new)] * tap
        present[n], updates[n, :count] = history[len(new) :].T, new[:count]
    return (y if activation == "none" else y * logistic(y)).astype(x.dtype, copy=False), present, updates
