"""With 32 registers, columns that fill five vectors get a tile of five."""

import numpy as np
import pytest

from graphs import node
from jit import HOST, check_nodes, lowered_steps

rng = np.random.default_rng(0)
TARGET = HOST.with_vectors(HOST.lanes, 32)
N = 5 * TARGET.lanes


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32) / 4


def codes(*shape, dtype=np.uint8):
    return rng.integers(0, 256, shape).astype(dtype)


CASES = {
    "product": (node("MatMul", ["x", "w"], ["y"]), floats(45, 200), {"w": floats(200, N - 3)}),
    "shallow": (node("MatMul", ["x", "w"], ["y"]), floats(45, 6), {"w": floats(6, N)}),
    "computed": (node("MatMul", ["x", "x"], ["y"]), floats(N, N), {}),
    "winograd": (node("Conv", ["x", "w"], ["y"]), floats(1, 32, 30, 30), {"w": floats(N, 32, 3, 3)}),
    "integers": (node("MatMulInteger", ["x", "w"], ["y"]), codes(45, 600), {"w": codes(600, N, dtype=np.int8)}),
    "shallow integers": (
        node("QLinearMatMul", ["x", "s", "z", "w", "s", "o", "t", "z"], ["y"]),
        codes(45, 16),
        {
            "w": codes(16, N, dtype=np.int8),
            "s": np.float32(1),
            "t": np.float32(512),
            "z": np.uint8(99),
            "o": np.int8(0),
        },
    ),
    "recurrence": (
        node("LSTM", ["x", "w", "r"], ["y"], hidden_size=N),
        floats(4, 7, 9),
        {"w": floats(1, 4 * N, 9), "r": floats(1, 4 * N, N)},
    ),
    "blocks": (
        node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", K=64, N=N, bits=4, block_size=32),
        floats(23, 64),
        {"w": codes(N, 2, 16), "s": floats(N, 2)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_product_can_use_it(case):
    layer, x, constants = CASES[case]
    with lowered_steps() as programs:
        check_nodes([layer], {"x": x}, constants=constants, dynamic=False, target=TARGET, tolerance=3e-5)
    assert 5 in [step.tile.vectors for step in programs[0] if hasattr(step, "tile")]
