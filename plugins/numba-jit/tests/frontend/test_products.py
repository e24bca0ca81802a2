import numpy as np
import pytest

from graphs import node
from jit import HOST, OTHER_WIDTHS, check_nodes, launches, lowered_steps

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def kinds(steps):
    return [type(step).__name__ for step in steps]


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (3, 7), (16, 16), (17, 24), (130, 49), (0, 5), (5, 401)])
def test_a_product_with_weights_is_right_for_any_number_of_rows(target, depth, columns):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["s"]), node("Relu", ["s"], ["y"])]
    feeds = [{"x": floats(2, rows, depth)} for rows in (5, 2, 3, 6, 7, 97, 1, 0)]
    check_nodes(nodes, *feeds, constants={"w": floats(depth, columns), "b": floats(columns)}, target=target)


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize(("depth", "columns"), [(2, 5), (3, 8), (16, 24), (27, 48), (33, 59), (64, 80), (5, 401)])
def test_a_shallow_product_keeps_its_sums_in_registers_for_any_number_of_rows(target, depth, columns):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["s"]), node("Add", ["s", "r"], ["y"])]
    feeds = [{"x": floats(rows, depth), "r": floats(rows, columns)} for rows in (97, 2, 3, 40, 1003)]
    with launches() as found:
        check_nodes(nodes, *feeds, constants={"w": floats(depth, columns), "b": floats(columns)}, target=target)
    assert kinds(each.step for each in found) == ["ShallowProduct"]


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
def test_a_product_of_two_inputs_serves_any_sizes(target):
    sizes = [(5, 7, 9), (6, 16, 16), (7, 17, 15), (13, 2, 33), (200, 3, 400), (1, 9, 1), (3, 0, 2)]
    feeds = [{"a": floats(2, m, k), "b": floats(3, 1, k, n)} for m, k, n in sizes]
    check_nodes([node("MatMul", ["a", "b"], ["y"])], *feeds, target=target)


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize(("depth", "constant"), [(9001, True), (9216, True), (8999, False)])
def test_a_deep_product_goes_through_slabs(target, depth, constant):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["s"]), node("Relu", ["s"], ["y"])]
    weights, bias = {"w": floats(depth, 120)}, {"b": floats(120) * 100}
    given, constants = ({}, weights | bias) if constant else (weights, bias)
    feeds = [{"x": floats(rows, depth), **given} for rows in ((7, 1, 290, 0) if constant else (29,))]
    with launches() as found:
        check_nodes(nodes, *feeds, constants=constants, dynamic=constant, target=target)
    assert found[0].step.slabs > 1


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize("is_transposed", [0, 1])
def test_one_row_times_a_computed_matrix_is_right_in_the_variant_for_more_rows(target, is_transposed):
    nodes = [node("Gemm", ["a", "b", "c"], ["p"], transB=is_transposed), node("Relu", ["p"], ["y"])]
    sizes = [(3, 20, 30), (1, 20, 30), (1, 7, 5), (1, 64, 64), (1, 131, 1001), (2, 131, 1001)]
    feeds = [{"a": floats(m, k), "b": floats(*(k, n)[:: 1 - 2 * is_transposed]), "c": floats(n)} for m, k, n in sizes]
    with launches() as found:
        check_nodes(nodes, *feeds, target=target)
    assert found[0].step.may_be_one_row


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize(
    ("left", "right", "kind"),
    [
        ((700, 3), (3, 3), "Map"),
        ((5, 301, 2), (5, 2, 4), "Map"),
        ((2, 37, 300), (300, 3), "Dots"),
        ((300, 67), (67,), "Dots"),
        ((3, 17, 70), (3, 70, 2), "Dots"),
        ((1, 3000), (3000, 2), "Reduce"),
        ((40, 1, 70), (40, 70, 1), "Reduce"),
    ],
)
def test_vectors_do_not_run_along_a_few_columns(target, left, right, kind):
    nodes, a, b = [node("MatMul", ["a", "b"], ["p"]), node("Relu", ["p"], ["y"])], floats(*left), floats(*right)
    with lowered_steps() as programs:
        check_nodes(nodes, {"a": a, "b": b}, dynamic=False, target=target)
        check_nodes(nodes, {"a": a}, constants={"b": b}, dynamic=False, target=target)
    assert all(kind in kinds(steps) and "Product" not in kinds(steps) for steps in programs)


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize(("depth", "columns"), [(3, 2), (16, 16), (70, 3), (131, 49), (9000, 40)])
def test_products_of_float64_keep_its_precision(target, depth, columns):
    nodes = [
        node("MatMul", ["x", "w"], ["constant"]),
        node("MatMul", ["x", "b"], ["computed"]),
        node("Gemm", ["x", "t"], ["turned"], transB=1, alpha=0.5),
    ]
    w, b, t = (rng.standard_normal(shape) for shape in [(depth, columns)] * 2 + [(columns, depth)])
    feeds = [{"x": rng.standard_normal((rows, depth)), "b": b, "t": t} for rows in (40, 1, 7, 0)]
    outputs = ["constant", "computed", "turned"]
    check_nodes(nodes, *feeds, outputs=outputs, constants={"w": w}, target=target, tolerance=1e-13)


def test_a_long_table_gets_a_variant_for_a_few_queries():
    feeds = [{"table": floats(300, 70), "queries": floats(70, count)} for count in (9, 1, 3, 40)]
    with lowered_steps() as programs:
        check_nodes([node("MatMul", ["table", "queries"], ["y"])], *feeds)
    assert (kinds(programs[0]), kinds(programs[-1])[-1]) == (["Product"], "Dots")


@pytest.mark.parametrize(("left", "right"), [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,))])
def test_vectors_multiply_as_numpy_does(left, right):
    check_nodes([node("MatMul", ["a", "b"], ["y"])], {"a": floats(*left), "b": floats(*right)})


@pytest.mark.parametrize("constant", [False, True])
def test_gemm_transposes_and_scales(constant):
    gemm = node("Gemm", ["a", "b", "c"], ["y"], transA=1, transB=1, alpha=0.5, beta=-2.0)
    rest = {"b": floats(19, 16), "c": floats(1, 19)}
    feeds, constants = ({}, rest) if constant else (rest, {})
    check_nodes([gemm], {"a": floats(16, 7), **feeds}, constants=constants, dynamic=False)


def test_bias_activation_and_residual_join_the_product():
    nodes = [
        node("MatMul", ["x", "w"], ["p"]),
        node("Add", ["p", "b"], ["s"]),
        node("Gelu", ["s"], ["g"]),
        node("Add", ["g", "x"], ["y"]),
    ]
    with lowered_steps() as programs:
        check_nodes(nodes, {"x": floats(2, 5, 20)}, constants={"w": floats(20, 20), "b": floats(20)})
    assert [*map(kinds, programs)] == [["Product"]]


ATTENTION = [
    node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
    node("MatMul", ["q", "kt"], ["products"]),
    node("Add", ["products", "mask"], ["scores"]),
    node("Softmax", ["scores"], ["raw"]),
    node("IsNaN", ["raw"], ["blind"]),
    node("Where", ["blind", "zero", "raw"], ["weights"]),
    node("MatMul", ["weights", "v"], ["y"]),
]


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
def test_attention_is_one_step_and_keeps_the_nan_of_a_fully_masked_row(target):
    feeds = []
    for rows, length in [(5, 7), (6, 16), (49, 33), (2, 2)]:
        mask = np.where(rng.random((rows, length)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[1] = -np.inf
        feeds.append(
            {"q": floats(2, 3, rows, 8), "k": floats(2, 3, length, 8), "v": floats(2, 3, length, 9), "mask": mask}
        )
    with lowered_steps() as programs:
        check_nodes(ATTENTION, *feeds, constants={"zero": np.float32(0)}, target=target)
    assert [*map(kinds, programs)] == [["Attention"]]
