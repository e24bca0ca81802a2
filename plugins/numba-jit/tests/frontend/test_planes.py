import numpy as np
import pytest

from graphs import node
from jit import HOST, OTHER_WIDTHS, check_nodes, lowered_steps

TARGETS = [HOST, *OTHER_WIDTHS]


def window_and_shapes(random):
    """The first shape has long rows. The code that it gets must also serve the others."""
    rank = random.choice([1, 1, 2, 2, 2, 3])
    kernel = [*random.integers(1, 5, rank - 1).tolist(), int(random.choice([2, 3, 9]))]
    attributes = {
        "strides": random.integers(1, 4, rank).tolist(),
        "dilations": random.integers(1, 3, rank).tolist(),
        "pads": [int(random.integers(taps)) for taps in kernel * 2],
    }
    first = 7000 if rank == 1 and random.random() < 0.6 else 150
    return kernel, attributes, [(*random.integers(7, 20, rank - 1), width) for width in (first, 17, 1031, 64)]


def stencils(programs):
    return [step for step in programs[0] if type(step).__name__ == "Stencil"]


@pytest.mark.parametrize("seed", range(18))
def test_a_filter_of_few_planes_runs_along_their_rows(seed):
    random, target = np.random.default_rng(seed), TARGETS[seed % 3]
    kernel, attributes, shapes = window_and_shapes(random)
    maps = int(random.integers(1, min(target.lanes // 2, 4) + 1))
    group, depth = (maps, 1) if seed % 2 and maps < target.lanes else (1, int(random.integers(1, 4)))
    weights = {"w": random.standard_normal((maps, depth, *kernel), np.float32), "b": np.arange(maps, dtype=np.float32)}
    feeds = [{"x": random.standard_normal((2, depth * group, *shape), np.float32)} for shape in shapes]
    feeds[2]["x"].flat[::997] = np.nan
    nodes = [node("Conv", ["x", "w", "b"], ["c"], group=group, **attributes), node("Abs", ["c"], ["y"])]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants=weights, target=target)
    assert [step.weights.strides[-1] for step in stencils(programs)] == [0] * maps


@pytest.mark.parametrize("seed", range(18))
def test_a_pool_of_planes_leaves_them_as_they_lie(seed):
    random, target = np.random.default_rng(seed), TARGETS[seed % 3]
    kernel, attributes, shapes = window_and_shapes(random)
    pool, dtype = [("AveragePool", "f4"), ("MaxPool", "f4"), ("MaxPool", "i1"), ("AveragePool", "f2")][seed % 4]
    extra = {"count_include_pad": seed // 4 % 2} if pool == "AveragePool" else {}
    channels = random.choice([1, 3, 20])
    feeds = [{"x": random.integers(-128, 128, (2, channels, *shape)).astype(dtype)} for shape in shapes]
    nodes = [node(pool, ["x"], ["y"], kernel_shape=kernel, ceil_mode=int(random.integers(2)), **attributes, **extra)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, target=target)
    assert stencils(programs)[0].source.rank == max(len(kernel), 2) + 3


@pytest.mark.parametrize("pads", [0, 2])
def test_a_filter_takes_planes_that_were_interleaved(pads):
    random = np.random.default_rng(0)
    nodes = [node("Transpose", ["x"], ["t"], perm=[0, 3, 1, 2]), node("Conv", ["t", "w"], ["y"], pads=[pads] * 4)]
    feeds = [{"x": random.standard_normal((1, 9, width, 3), np.float32)} for width in (70, 5)]
    check_nodes(nodes, *feeds, constants={"w": random.standard_normal((1, 3, 3, 3), np.float32)})


@pytest.mark.parametrize("seed", range(12))
def test_a_long_window_is_pooled_in_parts(seed):
    random = np.random.default_rng(seed)
    overlaps, rank = seed % 2, 1 if seed % 2 else random.integers(1, 3)
    kernel = [3] * (rank - 1) + [int(random.integers(64, 150))]
    attributes = {"strides": [1 if overlaps else 37] * rank, "pads": [int(random.integers(k)) for k in kernel * 2]}
    attributes |= {"dilations": [seed // 2 % 2 + 1]} if overlaps else {"ceil_mode": seed // 2 % 2}
    pool = "AveragePool" if seed % 6 == 0 else "MaxPool"
    shapes = [(2, 3, *[8] * (rank - 1), width) for width in (900, 300, 1031)]
    feeds = [{"x": random.standard_normal(shape, np.float32)} for shape in shapes]
    feeds[2]["x"].flat[::997] = np.nan
    with lowered_steps() as programs:
        check_nodes([node(pool, ["x"], ["y"], kernel_shape=kernel, **attributes)], *feeds, target=TARGETS[seed % 3])
    assert all(window.kernel < 16 for step in stencils(programs) for window in step.windows[2:])


@pytest.mark.parametrize("seed", range(18))
def test_a_transposed_filter_of_each_channel_is_a_stencil_for_each_phase(seed):
    random, target = np.random.default_rng(seed), TARGETS[seed % 3]
    rank, channels = random.choice([1, 2, 2]), random.choice([1, 2, 19])
    strides = random.integers(1, 4, rank).tolist()
    kernel = [int(stride * 2 + random.integers(3)) for stride in strides]
    attributes = {
        "dilations": [2 if stride == 1 else 1 for stride in strides],
        "pads": [int(random.integers(taps)) for taps in kernel * 2],
        "output_padding": [int(random.integers(stride)) for stride in strides],
    }
    weights = {"w": random.standard_normal((channels, 1, *kernel), np.float32), "b": np.arange(channels, dtype="f")}
    feeds = [{"x": random.standard_normal((2, channels, *[9] * (rank - 1), n), np.float32)} for n in (70, 8, 131)]
    feeds[2]["x"].flat[::997] = np.inf
    nodes = [node("ConvTranspose", ["x", "w", "b"], ["y"], group=int(channels), strides=strides, **attributes)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants=weights, target=target)
    assert len(stencils(programs)) >= np.prod(strides)


def test_the_padding_of_planes_meets_a_computed_filter_that_is_not_finite():
    feed = {"x": np.ones((1, 1, 5, 70), np.float32), "w": np.ones((1, 1, 3, 3), np.float32)}
    feed["w"][0, 0, 0, 0] = np.inf
    check_nodes([node("Conv", ["x", "w"], ["y"], pads=[1] * 4)], feed)
