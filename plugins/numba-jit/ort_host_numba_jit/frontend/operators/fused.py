"""The products and norms of com.microsoft that come fused with the work around them."""

import numpy as np

from ort_host.sdk import Fail, GraphViewer, Node
from ort_host_numba_jit.frontend.operators import activations, reductions
from ort_host_numba_jit.frontend.operators.gathers import gather
from ort_host_numba_jit.frontend.operators.generators import positions
from ort_host_numba_jit.frontend.operators.normalization import are_used, layer_norm
from ort_host_numba_jit.frontend.operators.products import gemm, matmul, scaled
from ort_host_numba_jit.frontend.rules import FLOAT32, FLOATS, INTEGERS, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.views import View


@lowers("FusedGemm", domain=MICROSOFT, dtypes=FLOATS, check=activations.check_named)
def fused_gemm(
    t: Tracer, a: View, b: View, c: View | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> View:
    return activations.apply_named(t, gemm(t, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))


@lowers("FusedMatMul", domain=MICROSOFT, dtypes=FLOATS)
def fused_matmul(
    t: Tracer, a: View, b: View, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> View:
    return scaled(t, matmul(t, _transposed(a, transA, transBatchA), _transposed(b, transB, transBatchB)), alpha)


def _transposed(x: View, matrices: int, batch: int) -> View:
    if batch and x.rank < 3:
        raise Fail(f"a tensor of shape {list(x.shape)} has no batch axes to transpose")
    x = x.move_to_end([0, x.rank - 1]) if batch else x
    return x.move_to_end([x.rank - 2]) if matrices and x.rank > 1 else x


def _without_statistics(node: Node, graph: GraphViewer) -> str | None:
    return "it does not compute the mean and the inverse deviation" if are_used(graph, node.outputs[1:3]) else None


@lowers("SkipLayerNormalization", domain=MICROSOFT, dtypes=FLOAT32, check=_without_statistics)
def skip_layer_norm(
    t: Tracer,
    x: View,
    skip: View,
    gamma: View,
    beta: View | None = None,
    bias: View | None = None,
    *,
    epsilon: float,
    centred: bool = True,
) -> list[View | None]:
    total = t.apply("add", x, skip.broadcast(x.shape))
    total = t.apply("add", total, bias.broadcast(x.shape)) if bias else total
    return [layer_norm(t, total, gamma, beta, axis=-1, epsilon=epsilon, centred=centred), None, None, total]


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT, dtypes=FLOAT32, check=_without_statistics)
def skip_rms_norm(
    t: Tracer, x: View, skip: View, gamma: View, bias: View | None = None, *, epsilon: float
) -> list[View | None]:
    return skip_layer_norm(t, x, skip, gamma, None, bias, epsilon=epsilon, centred=False)


def _float32_tables(node: Node, graph: GraphViewer) -> str | None:
    return None if graph.type_of(node.inputs[2]).dtype == np.float32 else "it only has code for float32 embeddings"


@lowers("EmbedLayerNormalization", domain=MICROSOFT, dtypes=INTEGERS, check=_float32_tables)
def embed_layer_norm(
    t: Tracer,
    word_ids: View,
    segment_ids: View | None,
    words: View,
    places: View,
    segments: View | None,
    gamma: View,
    beta: View,
    mask: View | None = None,
    position_ids: View | None = None,
    *,
    epsilon: float,
) -> list[View]:
    if word_ids.rank != 2:
        raise Fail(f"input_ids must have two axes, not the shape {list(word_ids.shape)}")
    total = gather(t, words, word_ids, axis=0, wraps=False)
    for table, ids in ((places, position_ids or positions(t, word_ids.shape[1])), (segments, segment_ids)):
        if table and ids:
            total = t.apply("add", total, gather(t, table, ids, axis=0, wraps=False).broadcast(total.shape))
    y = layer_norm(t, total, gamma, beta, axis=-1, epsilon=epsilon)
    if mask is None:
        return [y, t.full(0, np.int32, word_ids.shape[:1]), total]
    return [y, reductions.total(t, t.apply("equal", mask, 1, dtype=np.int32), [1]).select(1, 0), total]
