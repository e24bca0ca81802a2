import numpy as np
import pytest

from graphs import node
from jit import HOST, OTHER_WIDTHS, check_nodes, launches
from ort_host_numba_jit.ir.steps import Map

TARGETS = [HOST, *OTHER_WIDTHS]
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def copies(found):
    return sum(isinstance(each.step, Map) and each.step.result.formula.is_plain for each in found)


def images(channels):
    return [{"x": floats(batch, channels, *sizes)} for batch, *sizes in [(2, 9, 11), (3, 5, 20), (2, 2, 2)]]


def conv(source, name, **attributes):
    return node("Conv", [source, f"{name}.w"], [name], **attributes)


@pytest.mark.parametrize("target", TARGETS)
def test_a_dense_block_copies_nothing(target):
    nodes, weights = [conv("x", "all0")], {"all0.w": floats(20, 5, 1, 1)}
    for n in range(4):
        nodes += [conv(f"all{n}", f"new{n}"), node("Concat", [f"all{n}", f"new{n}"], [f"all{n + 1}"], axis=1)]
        weights[f"new{n}.w"] = floats(17, 20 + 17 * n, 1, 1) / 4
    nodes.append(node("GlobalMaxPool", ["all4"], ["y"]))
    with launches() as found:
        check_nodes(nodes, *images(5), constants=weights, target=target)
    assert copies(found) == 0


@pytest.mark.parametrize("target", TARGETS)
def test_halves_that_are_split_and_joined_again_stay_where_they_are(target):
    nodes = [
        conv("x", "both"),
        node("Split", ["both"], ["left", "right"], axis=1, num_outputs=2),
        conv("right", "filtered", group=18, pads=[1] * 4),
        node("Add", ["filtered", "right"], ["sum"]),
        node("MaxPool", ["sum"], ["pooled"], kernel_shape=[3, 3], pads=[1] * 4),
        node("Concat", ["left", "right", "sum", "pooled"], ["all"], axis=1),
        node("GlobalMaxPool", ["all"], ["y"]),
    ]
    weights = {"both.w": floats(36, 5, 1, 1), "filtered.w": floats(18, 1, 3, 3)}
    with launches() as found:
        check_nodes(nodes, *images(5), constants=weights, target=target)
    assert copies(found) == 0


def test_a_part_keeps_its_values_when_the_whole_is_changed():
    nodes = [
        node("MatMul", ["x", "w"], ["part"]),
        node("Concat", ["part", "x"], ["whole"], axis=1),
        node("ScatterND", ["whole", "places", "updates"], ["changed"]),
        node("MatMul", ["changed", "v"], ["product"]),
        node("Add", ["product", "part"], ["y"]),
    ]
    weights = {"w": floats(32, 32), "v": floats(64, 32), "places": np.array([[1]]), "updates": floats(1, 64)}
    check_nodes(nodes, {"x": floats(5, 32)}, constants=weights, dynamic=False)


@pytest.mark.parametrize("seed", range(30))
def test_any_view_of_a_part_shows_the_same_elements(seed):
    random, shape = np.random.default_rng(seed), np.array([4, 6, 24])
    starts = random.integers(shape)
    steps = random.choice([1, 1, 2, -1, -5], 3)
    constants = {"w": floats(24, 24), "starts": starts, "ends": np.where(steps > 0, 99, -99), "steps": steps}
    constants |= {"axes": np.arange(3), "shape": np.array([[0, 0, 0], [0, -1, 12], [0, -1, 16], [2, 3, -1]][seed % 4])}
    nodes = [
        node("MatMul", ["x", "w"], ["part"]),
        node("Concat", [*random.permutation(["part", "x", "part"][: 2 + seed % 2])], ["whole"], axis=seed % 3),
        node("Softmax", ["whole"], ["y"]),
        node("Reshape", ["part", "shape"], ["reshaped"]),
        node("Slice", ["reshaped", "starts", "ends", "axes", "steps"], ["sliced"]),
        node("Transpose", ["sliced"], ["turned"], perm=random.permutation(3).tolist()),
        node("Abs", ["turned"], ["z"]),
    ]
    check_nodes(nodes, {"x": floats(*shape)}, outputs=["y", "z"], constants=constants, dynamic=seed >= 24)
