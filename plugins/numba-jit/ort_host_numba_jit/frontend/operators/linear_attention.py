"""The layers of language models that carry a state of fixed size from token to token."""

import math
from dataclasses import replace

import numpy as np

from ort_host.sdk import GraphViewer, InvalidArgument, Node, windows
from ort_host_numba_jit.frontend.operators.activations import swish
from ort_host_numba_jit.frontend.operators.attention import split_heads
from ort_host_numba_jit.frontend.operators.convolution import convolve
from ort_host_numba_jit.frontend.operators.declines import refuse
from ort_host_numba_jit.frontend.operators.images import per_channel, split
from ort_host_numba_jit.frontend.operators.movement import concat
from ort_host_numba_jit.frontend.operators.resizing import repeat
from ort_host_numba_jit.frontend.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.steps import LinearAttention
from ort_host_numba_jit.ir.views import View, constant_view
from ort_host_numba_jit.runtime.variant import Unsupported


def _has_code(node: Node, graph: GraphViewer) -> str | None:
    rule, given = node.attributes["update_rule"], (*node.inputs[4:], "", "")
    has_operands = ("gated" not in rule or given[0]) and ("delta" not in rule or given[1])
    if rule not in ("linear", "gated", "delta", "gated_delta") or not has_operands:
        return f"the update_rule '{rule}' is unknown, or lacks an input"
    return refuse(state_window=node.attributes.get("state_window"), states=any(node.outputs[2:]))


@lowers("LinearAttention", since=27, dtypes=FLOAT32, check=_has_code)
@lowers("LinearAttention", domain=MICROSOFT, dtypes=FLOAT32, check=_has_code)
def linear_attention(
    t: Tracer,
    query: View,
    key: View,
    value: View,
    past: View | None = None,
    decay: View | None = None,
    beta: View | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str,
    scale: float,
    v_num_heads: int = 0,
) -> list[View]:
    heads = v_num_heads or kv_num_heads
    queries, values = split_heads(t, query, q_num_heads), split_heads(t, value, heads)
    batch, _, tokens, size = *queries.shape[:3], int(queries.shape[3])
    if size == 0 or not value.shape[:2] == key.shape[:2] == (batch, tokens):
        raise Unsupported("its queries, keys and values do not fit each other")
    keys, shape = _repeated(t, split_heads(t, key, int(key.shape[2]) // size), heads), (batch, heads, size)
    queries = _repeated(t, t.apply("multiply", queries, scale or 1 / math.sqrt(size)), max(heads, q_num_heads))
    queries = split(queries, [batch, heads, queries.shape[1] // heads, tokens, size]).transpose([0, 1, 3, 2, 4])
    present = t.empty(np.float32, [*shape, values.shape[3]])
    if keys.shape[3] != size or (past and past.shape != present.shape):
        raise Unsupported("its keys or its state do not fit its queries")
    kept = t.apply("exp", split_heads(t, decay, heads)) if decay and "gated" in update_rule else None
    rates = beta.transpose([0, 2, 1]) if beta and "delta" in update_rule else None
    out = t.empty(np.float32, [*queries.shape[:4], values.shape[3]], [0, 2, 1, 3, 4])
    start = past or constant_view(np.zeros((), np.float32)).broadcast(present.shape)
    factors = kept and kept.broadcast(keys.shape), rates and rates.broadcast(keys.shape[:3])
    t.add(LinearAttention(out, present, start, queries, keys, values, *factors))
    return [t.reshape(out.transpose([0, 2, 1, 3, 4]), [batch, tokens, product(out.shape[3:]) * heads]), present]


def _repeated(t: Tracer, x: View, heads: int) -> View:
    if heads % x.shape[1]:
        raise Unsupported(f"{x.shape[1]} heads do not divide {heads}")
    return repeat(t, x, [1, heads // x.shape[1], 1, 1])


@lowers("CausalConvWithState", since=27, dtypes=FLOAT32)
def causal_conv(
    t: Tracer,
    x: View,
    w: View,
    bias: View | None = None,
    past: View | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> list[View]:
    if not x.rank == w.rank == 3 or w.shape[:2] != (x.shape[1], 1) or activation not in ("none", "silu", "swish"):
        raise Unsupported(f"weights of shape {list(w.shape)} or the activation '{activation}' do not fit")
    channels, _, taps = map(int, w.shape)
    x, shape = x.slice(1, 0, channels), (x.shape[0], channels, (taps - 1) * dilation)
    if past and past.shape != shape:
        raise InvalidArgument(f"past_state must have shape {list(shape)}, not {list(past.shape)}")
    history = concat(t, past or t.full(0, x.dtype, shape), x, axis=2).slice(1, 0, channels)
    geometry = windows(history.shape[2:], [taps], {"dilations": [dilation]})
    y = convolve(t, history, replace(w, shape=(channels, 1, taps)), geometry, channels)
    y = t.apply("add", y, per_channel(bias, y)) if bias else y
    return [y if activation == "none" else swish(t, y, alpha=1), history.slice(2, x.shape[2], shape[2])]
