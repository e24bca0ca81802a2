from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from graphs import make_model, node
from jit import HOST, OTHER_WIDTHS, check_nodes, guard_bytes, jit_session, launches, lowered_steps, needs_plain_avx2
from ort_host_numba_jit.frontend import integer_panels
from ort_host_numba_jit.ir.target import AVX2, AVX512, NEON, SSE
from ort_host_numba_jit.ir.tiles import BytePairDot, Dot, RunTile, WordPairDot
from ort_host_numba_jit.llvm import codegen

MICROSOFT = "com.microsoft"
NARROW, WIDE = OTHER_WIDTHS
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def scales(*shape):
    return rng.uniform(0.01, 0.1, shape).astype(np.float32)


def codes(dtype, *shape):
    """A third of them are at the ends of the range."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, endpoint=True)
    return np.where(rng.random(shape) < 1 / 3, rng.choice([limits.min, limits.max], shape), values).astype(dtype)


def kinds(steps):
    return [type(step).__name__ for step in steps]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_quantizing_rounds_ties_to_even_and_saturates(dtype, shape):
    x = (rng.integers(-600, 600, (2, 3, 37)) / 4).astype(np.float32)
    x[0, :, :5] = [np.nan, np.inf, -np.inf, 1e30, -1e30]
    nodes = [node("QuantizeLinear", ["x", "s", "z"], ["q"]), node("DequantizeLinear", ["q", "s", "z"], ["y"])]
    constants = {"s": np.full(shape, 0.5, np.float32), "z": codes(dtype, *shape) // 2}
    check_nodes(nodes, {"x": x}, {"x": floats(4, 3, 9)}, outputs=["q", "y"], constants=constants, tolerance=0)


@pytest.mark.parametrize("scale", [2 - 2.0**-23, 1 / 3, 1 / 255, 0.0078431, 1e-17, 7e17, 1e-30, 3e30, *scales(8)])
def test_quantizing_rounds_the_true_quotient_beside_every_tie(scale):
    ties = ((np.arange(-32770, 32770) + 0.5) * np.float32(scale)).astype(np.float32)
    x = (ties.view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]).view(np.float32)
    x[0, :8] = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0, -0.0]
    constants = {"s": np.float32(scale), "z": np.int16(0)}
    check_nodes([node("QuantizeLinear", ["x", "s", "z"], ["q"])], {"x": x}, constants=constants)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("is_stored", [False, True])
def test_codes_are_the_same_whether_they_are_stored_or_turn_into_floats_at_once(dtype, is_stored):
    x = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e7, -1e7, -0.0, -0.1, *np.arange(-600, 600) / 4])
    nodes = [node("QuantizeLinear", ["x", "s", "z"], ["q"]), node("DequantizeLinear", ["q", "s", "z"], ["real"])]
    nodes.append(node("Reciprocal", ["real"], ["y"]))  # It shows the sign of a zero.
    for zero in (0, 7):
        constants = {"s": np.float32(0.5), "z": dtype(zero)}
        check_nodes(nodes, {"x": x}, outputs=["y", "q"][: 1 + is_stored], constants=constants, tolerance=0)


def test_int32_codes_do_not_wrap_around_their_zero_point():
    feeds = {"x": codes(np.int32, 19, 5), "s": scales(19), "z": codes(np.int32, 19)}
    check_nodes([node("DequantizeLinear", ["x", "s", "z"], ["y"], axis=0)], feeds, tolerance=0)


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
def test_dynamic_quantization_is_bit_exact(target):
    inputs = [floats(3, size) for size in (2, 5, 11, 33, 4099, 0)]
    inputs += [abs(floats(2, 9)), -abs(floats(2, 9)), floats(2, 9) * 0, floats(2, 9) * 1e-44, floats(2, 9) * 1e38]
    for special in (np.nan, -np.nan, np.inf, -np.inf):
        inputs.append(floats(3, 3000))
        inputs[-1][2, 77] = special
    nodes = [node("Transpose", ["x"], ["t"]), node("DynamicQuantizeLinear", ["t"], ["y", "s", "z"])]
    check_nodes(nodes, *({"x": x} for x in inputs), target=target, tolerance=0)


def check_integer_product(a_type, b, b_zero, row_counts=(7, 2, 61), **settings):
    feeds = [{"a": codes(a_type, rows, len(b)), "az": codes(a_type)} for rows in row_counts]
    feeds[0]["a"][0] = np.iinfo(a_type).max
    product = node("MatMulInteger", ["a", "b", "az", "bz"], ["y"])
    with lowered_steps() as programs:
        check_nodes([product], *feeds, constants={"b": b, "bz": b_zero}, **settings)
    return next(step.tile for step in programs[0] if hasattr(step, "tile"))


@pytest.mark.parametrize(
    ("a_type", "b_type", "depth", "columns", "zero_shape", "target"),
    [
        (np.uint8, np.int8, 1, 1, (), HOST),
        (np.uint8, np.uint8, 37, 25, (25,), HOST),
        (np.int8, np.int8, 130, 401, (), HOST),
        (np.int8, np.uint8, 16, 7, (), NARROW),
        (np.uint8, np.int8, 9, 33, (33,), WIDE),
    ],
)
def test_an_integer_product_is_exact_for_any_weights(a_type, b_type, depth, columns, zero_shape, target):
    b, b_zero = codes(b_type, depth, columns), codes(b_type, *zero_shape)
    check_integer_product(a_type, b, b_zero, (7, 2, 61, 1, 0), target=target)


@needs_plain_avx2
@pytest.mark.parametrize("a_type", [np.uint8, np.int8])
@pytest.mark.parametrize(("size", "largest"), [(64, 64), (64, 65), (127, 127)])
def test_the_saturating_instruction_serves_only_weights_that_cannot_saturate_it(a_type, size, largest):
    b = rng.choice([-size, size], (70, 19)).astype(np.int8)
    b[:2, 3] = [size, largest]
    assert type(check_integer_product(a_type, b, np.int8(0)).dot) is (BytePairDot if largest == 64 else WordPairDot)


@needs_plain_avx2
@pytest.mark.parametrize(("target", "zero"), [(HOST, 0), (HOST, 128), (NARROW, 0), (NARROW, 100)])
def test_sums_in_16_bits_are_exact_on_both_sides_of_their_bound_and_with_outliers(target, zero):
    b = rng.choice([-20, 20], (268, 70)).astype(np.int8)
    b[16:32, 20], b[-16:, -1], b[40:42, 50] = -128, 127, 65
    # Rows that follow a column's signs reach Cauchy and Schwarz's bound, which 16 * 20 * 102 just keeps.
    a = np.concatenate([zero + size * np.sign(b.T[:6].astype(int)) for size in (30, 102, 103, -102, -103, 255)])
    a = np.concatenate([a, np.repeat(np.arange(0, 256, 17), 6)[:, None] + 0 * a[0]]).clip(0, 255).astype(np.uint8)
    b[:, 6], b[:, 7] = 20, -20
    lonely = np.full((6 * 6, len(b)), zero, np.uint8)
    for row in range(6):  # Only one lane of one row and run is large.
        start = [0, 32, 256 - 32, 236, 64, 96][row]
        lonely[7 * row, start : start + 32].reshape(8, 2, 2)[:, row % 2] = 255
    nodes = [node("MatMulInteger", ["a", "b", "z"], ["p"]), node("Add", ["b", "c"], ["y"])]
    feeds = [{"a": rows, "c": codes(np.int8, 70)} for rows in (a, lonely, a[12:14], a[12:16], a[13:14])]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, outputs=["p", "y"], constants={"b": b, "z": np.uint8(zero)}, target=target)
    [tile] = (step.tile for step in programs[0] if hasattr(step, "tile"))
    assert (type(tile), tile.is_centred) == (RunTile, bool(zero))
    layout = integer_panels.IntegerPanels(tile)
    np.testing.assert_array_equal(layout.unpack(layout.pack(b), b.shape), b)


@pytest.mark.parametrize("seed", range(6))
def test_bell_shaped_weights_with_heavy_tails_are_exact(seed):
    local = np.random.default_rng(seed)
    depth, columns = 16 * local.integers(4, 30), local.integers(1, 60)
    zero_point = [0, 117][seed % 2]
    b = (local.standard_t(4, (depth, columns)) * local.uniform(5, 14)).clip(-117, 127) + zero_point
    dtype = [np.int8, np.uint8][seed % 2]
    check_integer_product([np.uint8, np.int8][seed // 3], b.astype(dtype), dtype(zero_point), (7, 2, 16))


@pytest.mark.parametrize(("dtype", "target"), [(np.uint8, HOST), (np.int8, NARROW)], ids=["vnni", "neon"])
@pytest.mark.parametrize("a_type", [np.uint8, np.int8])
def test_dot_products_of_four_are_exact_when_their_instruction_is_emulated(dtype, target, a_type):
    with mock.patch.object(integer_panels, "fastest_dot", return_value=Dot(np.dtype(dtype))):
        check_integer_product(a_type, codes(np.uint8, 11, 17), codes(np.uint8), target=target)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (AVX512, "vpdpbusd"),
        (replace(AVX2, features=f"{AVX2.features},+avxvnni"), "vpdpbusd"),
        (replace(AVX512, features=AVX512.features.replace(",+avx512vnni", "")), "vpmaddubsw"),
        (SSE, "pmaddubsw"),
        (NEON, "sdot"),
        (replace(NEON, features="+neon"), "smull"),
    ],
)
def test_other_processors_get_their_own_instruction(target, instruction):
    feeds = {"a": codes(np.uint8, 3, 8)}
    model = make_model([node("MatMulInteger", ["a", "b"], ["y"])], feeds, constants={"b": codes(np.int8, 8, 5) // 2})
    with launches(run=False) as found:
        jit_session(model, target).run(None, feeds)
    listings = [codegen.assembly(module.write(), target) for each in found for module in each.modules]
    assert instruction in "".join(listings)


def check_computed_product(a_type, b_type, is_transposed, zero_shapes, target, shapes):
    """Against int64. Gives the steps of each program that was lowered."""
    nodes = [node("Transpose", ["b"], ["right"], perm=[0, 2, 1] if is_transposed else [0, 1, 2])]
    nodes.append(node("MatMulInteger", ["a", "right", "az", "bz"], ["y"]))
    with guard_bytes(), lowered_steps() as programs:
        session = None
        for rows, depth, columns in shapes:
            a, b = codes(a_type, 2, rows, depth), codes(b_type, 2, depth, columns)
            a[0, :1], b[0, :, :1] = np.iinfo(a_type).max, np.iinfo(b_type).min
            az, bz = map(codes, (a_type, b_type)) if zero_shapes == "tensor" else (a[..., -1:], b[:, -1:])
            feeds = {"a": a, "b": b.swapaxes(1, 2) if is_transposed else b, "az": az, "bz": bz}
            session = session or jit_session(make_model(nodes, feeds, dynamic=len(shapes) > 1), target)
            [y] = session.run(None, feeds)
            assert y.dtype == np.int32
            np.testing.assert_array_equal(y, (a.astype(np.int64) - az) @ (b.astype(np.int64) - bz))
    return programs


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("a_type", "b_type", "zero_shapes", "target"),
    [
        (np.uint8, np.uint8, "tensor", HOST),
        (np.int8, np.int8, "line", HOST),
        (np.uint8, np.int8, "tensor", NARROW),
        (np.int8, np.uint8, "tensor", WIDE),
        (np.uint8, np.uint8, "line", replace(HOST, features=HOST.features.replace("vnni", ""), cpu="generic")),
    ],
)
def test_two_computed_tensors_of_codes_are_multiplied_in_integers(a_type, b_type, is_transposed, zero_shapes, target):
    shapes = [(9, 70, 67), (5, 7, 9), (13, 257, 3), (3, 2, 450), (40, 129, 33), (2, 701, 2)]
    [steps] = check_computed_product(a_type, b_type, is_transposed, zero_shapes, target, shapes)
    assert {view.dtype.kind for step in steps for view in step.writes} <= set("iu")


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(1, 64, 64), (7, 1, 1), (1, 1, 5), (3, 0, 4), (0, 3, 4), (6, 67, 20)])
def test_computed_codes_of_a_fixed_shape_are_multiplied_exactly(shape, is_transposed):
    check_computed_product(np.uint8, np.uint8, is_transposed, "tensor", HOST, [shape])


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((9,), (9,)), ((9,), (2, 9, 5)), ((2, 3, 9), (9,)), ((2, 1, 3, 9), (4, 9, 5))]
)
def test_computed_codes_may_be_vectors_or_broadcast(a_shape, b_shape):
    feeds = {"a": codes(np.uint8, *a_shape), "b": codes(np.int8, *b_shape)}
    constants = {"az": np.uint8(3), "bz": np.int8(-7)}
    check_nodes([node("MatMulInteger", ["a", "b", "az", "bz"], ["y"])], feeds, constants=constants)


def test_zero_points_may_differ_by_row():
    feeds = {"a": codes(np.uint8, 2, 5, 12), "az": codes(np.uint8, 2, 5, 1)}
    constants = {"b": codes(np.int8, 12, 9), "bz": codes(np.int8, 9)}
    check_nodes([node("MatMulInteger", ["a", "b", "az", "bz"], ["y"])], feeds, constants=constants)


def test_large_weights_can_be_read_again_after_they_were_packed():
    nodes = [node("MatMulInteger", ["a", "b", "", "bz"], ["p"]), node("Add", ["b", "c"], ["y"])]
    feeds = {"a": codes(np.uint8, 131), "c": codes(np.uint8, 129)}
    check_nodes(nodes, feeds, outputs=["p", "y"], constants={"b": codes(np.uint8, 131, 129), "bz": np.uint8(3)})


def test_scales_bias_and_activation_join_an_integer_product():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        node("MatMulInteger", ["q", "w", "z"], ["sums"]),
        node("Cast", ["sums"], ["real"], to=1),
        node("Mul", ["s", "ws"], ["scale"]),
        node("Mul", ["real", "scale"], ["p"]),
        node("Add", ["p", "b"], ["biased"]),
        node("Gelu", ["biased"], ["g"]),
        node("Add", ["g", "x"], ["y"]),
    ]
    constants = {"w": codes(np.int8, 20, 20), "ws": scales(20), "b": floats(20)}
    with lowered_steps() as programs:
        check_nodes(nodes, {"x": floats(2, 5, 20)}, constants=constants)
    assert [kinds(steps)[-1] for steps in programs] == ["Product"]


def test_the_fused_integer_products_match_the_cpu_provider():
    nodes = [
        node("DynamicQuantizeMatMul", ["x", "w", "ws", "wz", "b"], ["y1"], domain=MICROSOFT),
        node("MatMulIntegerToFloat", ["a", "w", "s", "ws", "z", "wz", "b"], ["y2"], domain=MICROSOFT),
        node("QLinearMatMul", ["a", "s", "z", "w", "ws", "wz", "ys", "z"], ["y3"]),
    ]
    weights = {"w": codes(np.uint8, 13, 10), "ws": scales(10), "wz": codes(np.uint8, 10), "b": floats(10)}
    constants = {**weights, "s": scales(), "z": np.uint8(120), "ys": np.float32(2)}
    feeds = {"x": floats(2, 3, 13), "a": codes(np.uint8, 9, 13)}
    check_nodes(nodes, feeds, outputs=["y1", "y2", "y3"], constants=constants)
