"""A model that the default providers share between them, with its right answers."""

import numpy as np

# NumPy imports these on first use, and a child that was forked during such an import would hang.
from numpy.random import default_rng
from numpy.testing import assert_allclose

import ort_host
from graphs import CPU, JIT, make_model, node, operators_on

WIDTH = 96


def weights(seed=0):
    return default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32) / 8


def rows(count):
    return default_rng(count).standard_normal((count, WIDTH), np.float32)


def mixed_model(seed=0):
    """A product in float32 for numba-jit, and a determinant, which calls BLAS, for the cpu provider."""
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Tanh", ["p"], ["y"]), node("Det", ["m"], ["d"])]
    return make_model(nodes, feeds(1), ["y", "d"], {"w": weights(seed)}, dynamic=True)


def feeds(count):
    return {"x": rows(count), "m": np.diag(np.float32([count, 2]))}


def open_mixed(source=None, threads=2):
    session = ort_host.InferenceSession(source or mixed_model(), ort_host.SessionOptions(intra_op_num_threads=threads))
    assert (operators_on(session, JIT), operators_on(session, CPU)) == (["MatMul", "Tanh"], ["Det"])
    return session


def check(session, count=5, seed=0):
    y, determinant = session.run(None, feeds(count))
    assert_allclose(y, np.tanh(np.einsum("ik,kj->ij", rows(count), weights(seed))), atol=1e-5)
    assert_allclose(determinant, 2 * count, rtol=1e-6)
