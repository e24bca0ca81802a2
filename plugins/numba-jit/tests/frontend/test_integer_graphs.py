"""Statically quantized graphs. Scales are powers of two, so that float32 is exact and results must be equal."""

import itertools
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto

from graphs import make_model, node
from jit import HOST, OTHER_WIDTHS, check, check_nodes, guard_bytes, jit_session, lowered_steps, needs_plain_avx2
from ort_host_numba_jit.frontend.integer_panels import exact_dot
from ort_host_numba_jit.frontend.operators import integer_convolution
from ort_host_numba_jit.ir.tiles import Dot, IntegerTile

MICROSOFT = "com.microsoft"
NARROW, WIDE = OTHER_WIDTHS
rng = np.random.default_rng(0)


def codes(dtype, *shape):
    """A third of them are at the ends of the range."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, endpoint=True)
    return np.where(rng.random(shape) < 1 / 3, rng.choice([limits.min, limits.max], shape), values).astype(dtype)


def scale(exponent, *shape):
    return np.float32(2.0 ** (exponent + rng.integers(0, 2, shape) * bool(shape)))


def kinds(steps):
    return [type(step).__name__ for step in steps]


def convolve(x, w, group=1, strides=None, pads=None, dilations=None):
    """In int64, tap by tap."""
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    axes = list(zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True))
    sizes = [(size - (taps - 1) * dilation - 1) // stride + 1 for size, taps, stride, dilation in axes]
    y = 0
    for tap in np.ndindex(w.shape[2:]):
        cuts = [slice(at * d, at * d + n * s, s) for at, n, (_, _, s, d) in zip(tap, sizes, axes, strict=True)]
        seen = x[(..., *cuts)].reshape(len(x), group, w.shape[1], -1)
        y = y + np.einsum("ngcp,gmc->ngmp", seen, w[(..., *tap)].reshape(group, -1, w.shape[1]))
    return y.reshape(len(x), len(w), *sizes)


CONVOLUTIONS = {
    "pointwise": ((24, 40, 1, 1), {}),
    "strided pointwise": ((17, 7, 1, 1), {"strides": [2, 2]}),
    "stem": ((16, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "3x3": ((33, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    "3x3 of many channels": ((64, 72, 3, 3), {"pads": [1, 0, 1, 2]}),
    "dilated": ((5, 6, 3, 2), {"dilations": [2, 3], "pads": [0, 2, 1, 0]}),
    "grouped": ((12, 5, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}),
    "depthwise": ((37, 1, 3, 3), {"group": 37, "pads": [1, 1, 1, 1]}),
    "strided depthwise": ((48, 1, 5, 5), {"group": 48, "strides": [2, 2], "pads": [2, 2, 2, 2]}),
    "depthwise with a multiplier": ((10, 1, 3, 3), {"group": 5}),
    "long depthwise": ((9, 1, 300), {"group": 9, "pads": [150, 149]}),
    "1-d": ((8, 9, 5), {"strides": [3], "pads": [2, 1]}),
    "3-d": ((4, 3, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    "3x3 in each frame": ((20, 18, 1, 3, 3), {"pads": [0, 1, 1, 0, 1, 0]}),
    "3x3 in padded frames": ((20, 18, 1, 3, 3), {"pads": [1, 1, 1, 0, 1, 0]}),
}
TYPES = list(itertools.product([np.uint8, np.int8], repeat=2))


@pytest.mark.parametrize(("number", "name"), [*enumerate(CONVOLUTIONS)])
def test_integer_convolutions_are_exact(number, name):
    (maps, depth, *kernel), attributes = CONVOLUTIONS[name]
    x_type, w_type = TYPES[number % 4]
    w, w_zero = codes(w_type, maps, depth, *kernel), codes(w_type, *[maps] * (number % 3 == 0))
    sizes = [(1, 14, 19, 5), (2, 9, 8, 4)]
    feeds = [
        {"x": codes(x_type, batch, depth * attributes.get("group", 1), *rest[: len(kernel)]), "z": codes(x_type)}
        for batch, *rest in sizes
    ]
    convolution = node("ConvInteger", ["x", "w", "z", "wz"], ["y"], **attributes)
    model = make_model([convolution], feeds[0], constants={"w": w, "wz": w_zero}, dynamic=True)
    centred = w.astype(np.int64) - w_zero.reshape(-1, *[1] * (w.ndim - 1))
    with guard_bytes():
        session = jit_session(model, [HOST, HOST, HOST, NARROW, WIDE][number % 5])
        for feed in feeds:
            [y] = session.run(None, feed)
            assert y.dtype == np.int32
            np.testing.assert_array_equal(y, convolve(feed["x"].astype(np.int64) - feed["z"], centred, **attributes))


@pytest.mark.parametrize(
    ("channels", "kernel", "attributes"),
    [
        (16, (3, 3), {"pads": [1, 1, 1, 1]}),
        (37, (3, 3), {"pads": [0, 0, 1, 1], "strides": [2, 2]}),
        (48, (5, 5), {"pads": [2, 2, 2, 2]}),
        (20, (7, 2), {"pads": [8, 3, 1, 0], "dilations": [2, 3]}),
        (33, (4, 1), {"pads": [3, 0, 3, 0], "strides": [3, 1]}),
    ],
)
@pytest.mark.parametrize(("x_type", "emulated"), [(np.uint8, None), (np.int8, np.uint8), (np.uint8, np.int8)])
def test_depthwise_convolutions_by_dot_products_are_exact(channels, kernel, attributes, x_type, emulated):
    w = codes(np.int8, channels, 1, *kernel)
    sizes = [(1, 14, 19), (2, 9, 8), (1, 5, 140)]
    feeds = [{"x": codes(x_type, batch, channels, *rest), "z": codes(x_type)} for batch, *rest in sizes]
    convolution = node("ConvInteger", ["x", "w", "z"], ["y"], group=channels, **attributes)
    dot = exact_dot(HOST) if not emulated and exact_dot(HOST).group == 4 else Dot(np.dtype(emulated or np.uint8))
    with guard_bytes(), lowered_steps() as programs, mock.patch.object(integer_convolution, "exact_dot", lambda _: dot):
        model = make_model([convolution], feeds[0], constants={"w": w}, dynamic=bool(emulated))
        session = jit_session(model, NARROW if emulated else HOST)
        for feed in feeds if emulated else feeds[:1]:
            expected = convolve(feed["x"].astype(np.int64) - feed["z"], w.astype(np.int64), channels, **attributes)
            np.testing.assert_array_equal(session.run(None, feed)[0], expected)
    assert "CodeStencil" in kinds(programs[0])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [24, 48, 64, 75])
def test_a_shallow_product_of_codes_rounds_ties_to_even_and_saturates(dtype, columns):
    a, b = codes(dtype, 67, 8), codes(np.int8, 8, columns)
    constants = {"s": scale(-3), "z": codes(dtype) // 2, "b": b, "bs": scale(-4), "bz": np.int8(0)}
    constants |= {"ys": scale(0), "yz": codes(dtype) // 2}
    model = make_model([node("QLinearMatMul", ["a", *constants], ["y"])], {"a": a}, constants=constants)
    with guard_bytes():
        [y] = jit_session(model).run(None, {"a": a})
    steps = (a.astype(np.int64) - constants["z"]) @ b / 2**7
    np.testing.assert_array_equal(y, (np.rint(steps) + constants["yz"]).clip(np.iinfo(dtype).min, np.iinfo(dtype).max))


@needs_plain_avx2
@pytest.mark.parametrize(
    ("channels", "size", "dilation", "is_transformed"),
    [(17, 128, 1, True), (16, 227, 2, True), (16, 228, 1, False), (114, 128, 1, True), (115, 128, 1, False)],
)
def test_winograd_in_integers_is_exact_up_to_its_limits(channels, size, dilation, is_transformed):
    """The weights reach the most that 16 bits hold after the transform, or the sums the most that survive it."""
    w = rng.choice([0, 255 - size, size], (19, channels, 3, 3)).clip(0, size).astype(np.uint8)
    w[0], w[1, :, ::2, ::2] = size, size
    stripes = np.array([1, 0, 0, 0, 1, 0] * 3, np.uint8)
    images = [np.full((18, 18), 255), 255 * np.outer(stripes, stripes), 255 * (np.indices((18, 18)).sum(0) % 2)]
    x = np.concatenate([np.repeat(np.uint8(images)[:, None], channels, 1), codes(np.uint8, 1, channels, 18, 18)])
    attributes = {"pads": [1, 0, 1, 2], "dilations": [dilation] * 2}
    feeds = {"x": x, "z": np.array(0, np.uint8)}
    model = make_model([node("ConvInteger", ["x", "w", "z"], ["y"], **attributes)], feeds, constants={"w": w})
    with guard_bytes(), lowered_steps() as programs:
        session = jit_session(model)
        for zero in (0, 255):
            [y] = session.run(None, {"x": x, "z": np.array(zero, np.uint8)})
            np.testing.assert_array_equal(y, convolve(x.astype(np.int64) - zero, w.astype(np.int64), **attributes))
    assert ("IntegerWinograd" in kinds(programs[0])) == is_transformed


@pytest.mark.parametrize("name", ["3x3", "3x3 of many channels", "depthwise", "grouped"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_convolutions_round_ties_to_even_and_saturate(name, dtype):
    shape, attributes = CONVOLUTIONS[name]
    x, w = codes(dtype, 1, shape[1] * attributes.get("group", 1), 12, 10), codes(np.int8, *shape) // 4
    constants = {"xs": scale(-3), "xz": codes(dtype) // 2, "w": w, "ws": scale(-4, len(w)), "wz": np.int8(0)}
    constants |= {"ys": scale(0), "yz": codes(dtype) // 2, "b": rng.integers(-999, 999, len(w), np.int32)}
    model = make_model([node("QLinearConv", ["x", *constants], ["y"], **attributes)], {"x": x}, constants=constants)
    sums = convolve(x.astype(np.int64) - constants["xz"], w.astype(np.int64), **attributes)
    steps = (sums + constants["b"][:, None, None]) * (constants["xs"] * constants["ws"])[:, None, None]
    with guard_bytes():
        [y] = jit_session(model).run(None, {"x": x})
    np.testing.assert_array_equal(y, (np.rint(steps) + constants["yz"]).clip(np.iinfo(dtype).min, np.iinfo(dtype).max))


class QdqGraph:
    """Every tensor between nodes is codes, as the static quantizers write it."""

    def __init__(self, dtype):
        self.dtype, self.nodes, self.constants = dtype, [], {}

    def parameters(self, name, exponent):
        self.constants |= {f"{name}.s": scale(exponent), f"{name}.z": codes(self.dtype) // 2}

    def real(self, name):
        self.nodes.append(node("DequantizeLinear", [name, f"{name}.s", f"{name}.z"], [f"{name}.{len(self.nodes)}"]))
        return self.nodes[-1].output[0]

    def weights(self, name, axis, *shape):
        self.constants |= {name: codes(np.int8, *shape) // 8, f"{name}.s": scale(-6, shape[axis])}
        self.nodes.append(node("DequantizeLinear", [name, f"{name}.s"], [f"{name}.real"], axis=axis))
        return f"{name}.real"

    def add(self, operator, inputs, name, exponent=None, like=None, **attributes):
        self.nodes.append(node(operator, inputs, [f"{name}.real"], **attributes))
        if like:
            self.constants |= {f"{name}.{part}": self.constants[f"{like}.{part}"] for part in "sz"}
        else:
            self.parameters(name, exponent)
        self.nodes.append(node("QuantizeLinear", [f"{name}.real", f"{name}.s", f"{name}.z"], [name]))
        return name

    def steps(self, *shapes, **settings):
        """Checks the graph on inputs of these shapes, and gives the steps of the first."""
        with lowered_steps() as programs:
            feeds = [{"x": codes(self.dtype, *shape)} for shape in shapes]
            check_nodes(self.nodes, *feeds, constants=self.constants, tolerance=0, **settings)
        return programs[0]


@pytest.mark.parametrize(("dtype", "target"), [(np.uint8, HOST), (np.int8, HOST), (np.uint8, WIDE)])
def test_a_qdq_network_stays_in_integers(dtype, target):
    g = QdqGraph(dtype)
    g.parameters("x", -4)
    g.constants |= {"b": np.float32(rng.integers(-99, 99, 24) / 8), "twice": np.float32([1, 1, 2, 2])}
    g.add("Conv", [g.real("x"), g.weights("w1", 0, 24, 8, 3, 3), "b"], "a", -1, pads=[1] * 4)
    g.add("MaxPool", [g.real("a")], "p", like="a", kernel_shape=[2, 2], strides=[2, 2])
    g.add("Conv", [g.real("p"), g.weights("w2", 0, 24, 1, 3, 3)], "d", -1, pads=[1] * 4, group=24)
    g.add("Add", [g.real("d"), g.real("p")], "sum", 0)
    g.add("Resize", [g.real("sum"), "", "twice"], "up", like="sum")
    g.add("Concat", [g.real("up"), g.real("a")], "both", 0, axis=1)
    g.add("Transpose", [g.real("both")], "rows", like="both", perm=[0, 2, 3, 1])
    g.add("MatMul", [g.real("rows"), g.weights("w3", 1, 48, 10)], "y", 1)
    steps = g.steps((1, 8, 8, 12), (2, 8, 6, 4), target=target)
    assert [isinstance(step.tile, IntegerTile) for step in steps if hasattr(step, "tile")] == [True, True]
    assert {view.dtype.kind for step in steps for view in step.writes} <= set("iu")


def test_a_qdq_gemm_and_a_transposed_convolution_multiply_codes():
    g = QdqGraph(np.uint8)
    g.parameters("x", -4)
    g.add("ConvTranspose", [g.real("x"), g.weights("w1", 1, 8, 6, 3, 2)], "a", -1, strides=[2, 2], pads=[1, 0, 0, 0])
    g.add("Flatten", [g.real("a")], "rows", like="a")
    g.add("Gemm", [g.real("rows"), g.weights("w2", 0, 7, 6 * 6 * 8)], "y", 2, transB=1)
    steps = g.steps((2, 8, 3, 4), dynamic=False)
    assert {isinstance(step.tile, IntegerTile) for step in steps if hasattr(step, "tile")} == {True}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_products_of_a_qdq_attention_multiply_codes(dtype):
    g = QdqGraph(dtype)
    g.parameters("x", -4)
    g.add("Transpose", [g.real("x")], "keys", like="x", perm=[0, 2, 1])
    g.add("MatMul", [g.real("x"), g.real("keys")], "scores", 3)
    g.add("MatMul", [g.real("scores"), g.real("x")], "y", 7)
    steps = g.steps((3, 21, 32), (2, 70, 10))
    assert [isinstance(step.tile, IntegerTile) for step in steps if hasattr(step, "tile")] == [True, True]


def test_a_qdq_product_of_computed_codes_does_not_overflow():
    nodes = [node("DequantizeLinear", [name, "s"], [f"{name}.real"]) for name in "ab"]
    feeds = [{"a": np.full((2, n), 128, np.uint8), "b": np.full((n, 2), 128, np.uint8)} for n in (8, 2**17)]
    nodes.append(node("MatMul", ["a.real", "b.real"], ["y"]))
    check_nodes(nodes, *feeds, constants={"s": scale(0)}, tolerance=0)


@pytest.mark.parametrize(("weight", "is_integer"), [(64, True), (128, False)])
@pytest.mark.parametrize(
    ("operator", "x_shape", "w_shape"),
    [("MatMul", (1, -1), (-1, 2)), ("Conv", (1, -1, 1), (2, -1, 1)), ("ConvTranspose", (1, -1, 1), (-1, 2, 1))],
)
def test_a_qdq_product_stays_in_floats_if_its_sums_could_overflow(operator, x_shape, w_shape, weight, is_integer):
    depth = 2**17
    feeds = {"x": np.full(depth, 128, np.uint8).reshape(x_shape)}
    constants = {"w": np.full(2 * depth, weight, np.uint8).reshape(w_shape), "s": scale(0)}
    nodes = [node("DequantizeLinear", [name, "s"], [f"{name}.real"]) for name in "xw"]
    model = make_model([*nodes, node(operator, ["x.real", "w.real"], ["y"])], feeds, constants=constants)
    with lowered_steps() as programs:
        [y] = jit_session(model).run(None, feeds)
    assert y.ravel().tolist() == [depth * 128 * weight] * 2
    assert any(isinstance(getattr(step, "tile", None), IntegerTile) for step in programs[0]) == is_integer


def test_a_function_of_codes_does_not_fail_for_a_code_that_is_absent():
    nodes = [
        node("DequantizeLinear", ["x", "s"], ["real"]),
        node("Sqrt", ["real"], ["root"]),
        node("Cast", ["root"], ["whole"], to=TensorProto.UINT8),
        node("Div", ["hundred", "whole"], ["y"]),
    ]
    feeds = {"x": np.uint8([4, 25, 100])}
    model = make_model(nodes, feeds, constants={"s": scale(0), "hundred": np.uint8(100)})
    assert jit_session(model).run(None, feeds)[0].tolist() == [50, 20, 10]


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_an_activation_by_table_equals_the_one_that_is_computed(dtype, target):
    g = QdqGraph(dtype)
    g.parameters("x", -5)
    g.add("Sigmoid", [g.real("x")], "gate", -7)
    g.add("Mul", [g.real("x"), g.real("gate")], "y", -5)
    every = np.arange(256).astype(dtype)
    [x, gate, y] = ([g.constants[f"{name}.{part}"].astype(np.float64) for part in "sz"] for name in ("x", "gate", "y"))

    def rounded(values, step, zero):
        return (np.rint(values / step) + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)

    real = (every - x[1]) * x[0]
    table = rounded(real * (rounded(1 / (1 + np.exp(-real)), *gate) - gate[1]) * gate[0], *y)
    with guard_bytes(), lowered_steps() as programs:
        session = jit_session(make_model(g.nodes, {"x": every}, constants=g.constants, dynamic=True), target)
        for order in (rng.permutation(256), rng.integers(0, 256, 1003), [7] * 3):
            np.testing.assert_array_equal(session.run(None, {"x": every[order]})[0], table[order])
    assert kinds(programs[0])[-1] == "ByTable"


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("QLinearAdd", "xc", {}),
        ("QLinearMul", "xc", {}),
        ("QLinearLeakyRelu", "x", {"alpha": 0.125}),
        ("QLinearSigmoid", "x", {}),
        ("QLinearGlobalAveragePool", "x", {}),
        ("QLinearGlobalAveragePool", "x", {"channels_last": 1}),
        ("QLinearAveragePool", "x", {"kernel_shape": [2, 2], "pads": [1, 1, 0, 0], "count_include_pad": 1}),
        ("QLinearAveragePool", "x", {"kernel_shape": [2, 2], "strides": [2, 2], "channels_last": 1}),
    ],
)
def test_the_qlinear_operators_equal_the_cpu_providers(operator, operands, attributes, dtype):
    constants = {f"{name}s": scale(-4 - n) for n, name in enumerate("xcy")}
    constants |= {f"{name}z": codes(dtype) // 4 for name in "xcy"} | {"c": codes(dtype, 4, 1, 1)}
    inputs = [*(f"{name}{part}" for name in operands for part in ("", "s", "z")), "ys", "yz"]
    nodes = [node(operator, inputs, ["y"], domain=MICROSOFT, **attributes)]
    check_nodes(nodes, {"x": codes(dtype, 2, 4, 8, 16)}, constants=constants)


def test_qlinear_concat_and_qgemm_equal_the_cpu_providers():
    constants = {"s": scale(-4), "t": scale(-3), "z": np.uint8(99), "u": np.uint8(130), "ys": scale(2)}
    constants |= {"w": codes(np.int8, 9, 14), "ws": scale(-5, 9), "wz": np.zeros(9, np.int8), "b": np.int32(range(9))}
    nodes = [
        node("QLinearConcat", ["t", "u", "x", "s", "z", "x", "t", "u"], ["c"], domain=MICROSOFT, axis=1),
        node("QGemm", ["c", "t", "u", "w", "ws", "wz", "b", "ys", "z"], ["y"], domain=MICROSOFT, transB=1),
    ]
    check_nodes(nodes, {"x": codes(np.uint8, 5, 7)}, outputs=["c", "y"], constants=constants)


@pytest.mark.parametrize("depth", [5, 700])
def test_a_product_of_two_activations_is_exact_past_what_float32_holds(depth):
    feeds = {"a": codes(np.uint8, 2, 3, depth), "b": codes(np.uint8, 2, depth, 4)}
    constants = {"s": scale(0), "z": np.uint8(0), "ys": scale(int(np.log2(depth)) + 7)}
    product = node("QLinearMatMul", ["a", "s", "z", "b", "s", "z", "ys", "z"], ["y"])
    check(make_model([product], feeds, constants=constants), feeds)


@pytest.mark.parametrize("shape", [(), (300,)])
def test_a_quantized_embedding_table_is_never_widened(shape):
    constants = {"table": codes(np.int8, 300, 40), "s": scale(-3, *shape), "z": codes(np.int8, *shape)}
    nodes = [node("DequantizeLinear", ["table", "s", "z"], ["real"], axis=0), node("Gather", ["real", "ids"], ["y"])]
    with lowered_steps() as programs:
        check_nodes(nodes, {"ids": rng.integers(-300, 300, (2, 7))}, constants=constants, tolerance=0)
    assert {view.dtype for step in programs[0] for view in step.reads if view.buffer.size == 300 * 40} == {
        np.dtype("i1")
    }
