"""float16 and bfloat16 are loads and stores around the float32 kernels."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from graphs import make_model, node
from jit import HOST, OTHER_WIDTHS, check_nodes, jit_session, lowered_steps

rng = np.random.default_rng(0)
WITHOUT_F16C = replace(HOST, cpu="x86-64-v2", features="", lanes=4) if HOST.is_x86 else HOST
halves = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16], ids=["float16", "bfloat16"])


def cast(x, dtype, target):
    nodes = [node("Cast", ["x"], ["y"], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))]
    return jit_session(make_model(nodes, {"x": x}), target).run(None, {"x": x})[0]


def assert_same_bits(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@halves
@pytest.mark.parametrize("target", [HOST, WITHOUT_F16C, OTHER_WIDTHS[1]])
def test_every_number_widens_exactly_and_narrows_to_the_nearest(dtype, target):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = np.float32((np.float64(wide[:-1]) + wide[1:]) / 2)
        near = [wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([65520, 1e30, 1e-45])]
        x = np.concatenate(near)
        assert_same_bits(cast(every, np.float32, target), wide)
        assert_same_bits(cast(x, dtype, target), x.astype(dtype))


@halves
@pytest.mark.parametrize(
    ("layer", "x", "w"),
    [
        (node("MatMul", ["x", "w"], ["c"]), (2, 7, 90), (90, 75)),
        (node("MatMul", ["x", "w"], ["c"]), (3, 333, 91), (91, 275)),
        (node("MatMul", ["x", "w"], ["c"]), (401, 9001), (9001, 70)),
        (node("Conv", ["x", "w"], ["c"], strides=[2, 2]), (1, 5, 70, 70), (99, 5, 3, 3)),
        (node("Gemm", ["x", "w"], ["c"], transB=1), (1, 200), (99, 200)),
        (node("Conv", ["x", "w"], ["c"], strides=[2, 2]), (1, 24, 9, 9), (33, 24, 3, 3)),
        (node("Conv", ["x", "w"], ["c"], pads=[1] * 4), (1, 32, 20, 20), (32, 32, 3, 3)),
        (node("Conv", ["x", "w"], ["c"], group=500), (1, 500, 5, 5), (500, 1, 3, 3)),
        (node("ConvTranspose", ["x", "w"], ["c"], strides=[2, 2]), (1, 40, 5, 5), (40, 30, 2, 2)),
        (node("Add", ["x", "w"], ["c"]), (70, 99), (70, 99)),
    ],
    ids=lambda found: getattr(found, "op_type", ""),
)
def test_weights_stay_in_16_bits(dtype, layer, x, w):
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in (x, w))
    with lowered_steps() as programs:
        check_nodes([layer, node("Cast", ["c"], ["y"], to=1)], {"x": x}, constants={"w": w}, opset=22, tolerance=3e-5)
    constants = [view.buffer for step in programs[0] for view in step.reads if view.buffer.is_constant]
    assert any(buffer.dtype == dtype and buffer.size >= w.size for buffer in constants)


@pytest.mark.parametrize(
    ("layer", "feeds", "weights"),
    [
        (
            node("LSTM", ["x", "w", "r"], ["c"], hidden_size=40),
            {"x": (5, 2, 30)},
            {"w": (1, 160, 30), "r": (1, 160, 40)},
        ),
        (
            node("GRU", ["x", "w", "r"], ["c"], hidden_size=45),
            {"x": (5, 1, 40)},
            {"w": (1, 135, 40), "r": (1, 135, 45)},
        ),
        (
            node("MoE", ["x", "routes", "w", "", "r"], ["c"], k=2, domain="com.microsoft"),
            {"x": (9, 32), "routes": (9, 3)},
            {"w": (3, 48, 32), "r": (3, 32, 48)},
        ),
        (
            node(
                "MatMulNBits", ["x", "codes", "w"], ["c"], K=256, N=256, bits=4, block_size=16, domain="com.microsoft"
            ),
            {"x": (3, 256)},
            {"w": (256, 16)},
        ),
    ],
    ids=lambda found: getattr(found, "op_type", ""),
)
def test_operators_that_need_constant_weights_take_them_in_16_bits(layer, feeds, weights):
    feeds, weights = (
        {name: np.float16(rng.standard_normal(shape) / 4) for name, shape in shapes.items()}
        for shapes in (feeds, weights)
    )
    weights["codes"] = rng.integers(0, 256, (256, 16, 8), np.uint8)
    check_nodes([layer, node("Cast", ["c"], ["y"], to=1)], feeds, constants=weights, tolerance=3e-5)


@halves
@pytest.mark.parametrize("is_designed", [False, True])
def test_short_mantissas_do_not_make_trained_filters_look_designed(dtype, is_designed):
    w = rng.integers(1, 30, (64, 32, 3, 3)) if is_designed else rng.uniform(-1, 1, (64, 32, 3, 3))
    nodes = [node("Conv", ["x", "w"], ["c"]), node("Cast", ["c"], ["y"], to=1)]
    feeds = {"x": rng.standard_normal((1, 32, 34, 34)).astype(dtype)}
    with lowered_steps() as programs:
        check_nodes(nodes, feeds, constants={"w": w.astype(dtype)}, opset=22, tolerance=3e-5)
    assert ("Winograd" in [type(step).__name__ for step in programs[0]]) != is_designed
