import numpy as np
import onnx
import pytest

import ort_host
from graphs import make_model, node
from jit import HOST, OTHER_WIDTHS, check_nodes, launches, lowered_steps

rng = np.random.default_rng(0)
TARGETS = [HOST, *OTHER_WIDTHS]


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def kinds(steps):
    return [type(step).__name__ for step in steps]


def random_window(random, rank):
    """A kernel's shape and attributes."""
    kernel = random.integers(1, 5, rank).tolist()
    attributes = {"strides": random.integers(1, 4, rank).tolist(), "dilations": random.integers(1, 3, rank).tolist()}
    if random.random() < 0.25:
        return kernel, {"strides": attributes["strides"], "auto_pad": random.choice(["SAME_UPPER", "SAME_LOWER"])}
    return kernel, {**attributes, "pads": [int(random.integers(taps)) for taps in kernel * 2]}


def images(random, channels, rank):
    return [{"x": floats(batch, channels, *random.integers(7, 20, rank))} for batch in (2, 3)]


@pytest.mark.parametrize("seed", range(24))
def test_a_convolution_agrees_with_the_cpu_provider(seed):
    random = np.random.default_rng(seed)
    rank, group = random.choice([1, 2, 2, 3]), int(random.choice([1, 1, 2, 9]))
    depth, maps = random.choice([1, 1, 3, 8, 17]), random.choice([1, 2, 7, 25])
    kernel, attributes = random_window(random, rank)
    weights = {"w": floats(maps * group, depth, *kernel), "b": floats(maps * group)}
    feeds = images(random, depth * group, rank)
    if seed % 4 == 0:
        feeds, weights = [{**feed, **weights} for feed in feeds], {}
    nodes = [node("Conv", ["x", "w", "b"], ["c"], group=group, **attributes), node("Relu", ["c"], ["y"])]
    check_nodes(nodes, *feeds, constants=weights, target=TARGETS[seed % 3])


@pytest.mark.parametrize("seed", range(9))
def test_small_groups_share_a_vector_and_keep_their_nan_to_themselves(seed):
    random, target = np.random.default_rng(seed), TARGETS[seed % 3]
    rank, group, size = (
        random.choice([1, 2, 2, 3]),
        int(random.choice([2, 5, 8])),
        max(target.lanes >> 1 + seed // 3, 2),
    )
    kernel, attributes = random_window(random, rank)
    feeds = images(random, size * group, rank)
    feeds[1]["x"][0, size] = np.nan
    weights = {"w": floats(size * group, size, *kernel), "b": floats(size * group)}
    nodes = [node("Conv", ["x", "w", "b"], ["y"], group=group, **attributes)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants=weights, target=target)
    assert [step.turns for step in programs[0] if hasattr(step, "turns")] == [size]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("channels", "kernel", "dilation"), [(1001, (3, 3), 1), (70, (131, 1), 2)])
def test_a_deep_window_goes_through_slabs(target, channels, kernel, dilation):
    nodes = [node("Conv", ["x", "w"], ["y"], strides=[2, 2], dilations=[dilation] * 2)]
    feeds = [{"x": floats(2, channels, dilation * kernel[0] + more, 7)} for more in (4, 9)]
    with launches() as found:
        check_nodes(nodes, *feeds, constants={"w": floats(64, channels, *kernel)}, target=target)
    assert max(getattr(each.step, "slabs", 1) for each in found) > 1


@pytest.mark.parametrize("seed", range(36))
def test_a_stencil_of_fixed_size_reads_nothing_beyond_its_rows(seed):
    random = np.random.default_rng(seed)
    channels, (kernel, attributes) = int(random.choice([9, 16, 35])), random_window(random, 2)
    weights = {"w": floats(channels, 1, *kernel), "b": floats(channels)}
    pool = node("MaxPool", ["x"], ["c"], kernel_shape=kernel, ceil_mode=seed // 4 % 2, **attributes)
    slide = node("Conv", ["x", "w", "b"], ["c"], group=channels, **attributes) if seed % 4 else pool
    feed = {"x": floats(2, channels, 8, random.integers(7, 50))}
    nodes = [slide, node("Relu" if seed % 5 else "Tanh", ["c"], ["y"])]
    check_nodes(nodes, feed, constants=weights, dynamic=False, target=TARGETS[seed % 3])


@pytest.mark.parametrize("seed", range(12))
def test_a_transposed_convolution_agrees_with_the_cpu_provider(seed):
    random = np.random.default_rng(seed)
    rank, group, depth, maps = 1 + seed % 2, int(random.choice([1, 1, 2])), *random.choice([1, 3, 8, 17], 2)
    kernel, attributes = random_window(random, rank)
    attributes["dilations"] = [1 if stride > 1 else 2 for stride in attributes["strides"]]
    attributes["output_padding"] = [int(random.integers(stride)) for stride in attributes["strides"]]
    weights = {"w": floats(depth * group, maps, *kernel), "b": floats(maps * group)}
    feeds = images(random, depth * group, rank)
    if seed % 5 == 0:
        feeds, weights = [{**feed, **weights} for feed in feeds], {}
    nodes = [node("ConvTranspose", ["x", "w", "b"], ["y"], group=group, **attributes)]
    check_nodes(nodes, *feeds, constants=weights, target=TARGETS[seed % 3])


@pytest.mark.parametrize(
    ("kernel", "dilations", "channels", "maps", "target"),
    [
        ((3, 3), (1, 1), 24, 49, HOST),
        ((3, 3), (2, 1), 17, 24, OTHER_WIDTHS[0]),
        ((3, 3), (1, 1), 33, 130, OTHER_WIDTHS[1]),
        ((5, 3), (1, 1), 16, 31, HOST),
        ((5, 1), (1, 3), 32, 32, HOST),
        ((7,), (3,), 31, 33, HOST),
        ((4,), (1,), 64, 145, OTHER_WIDTHS[0]),
        ((3, 3, 3), (1, 1, 1), 16, 32, HOST),
    ],
)
def test_winograd_serves_any_size_with_the_work_before_and_after_it(kernel, dilations, channels, maps, target):
    rank = len(kernel)
    pads = [(taps - 1) * step // 2 for taps, step in zip(kernel, dilations, strict=True)]
    nodes = [
        node("LeakyRelu", ["x"], ["l"]),
        node("Conv", ["l", "w", "b"], ["c"], dilations=dilations, pads=pads + [pad + 1 for pad in pads]),
        node("Relu", ["c"], ["y"]),
    ]
    sizes = [[200], [23, 31], [7, 8, 9]][rank - 1], [2] * rank, [5] * rank, [12, 13, 3][:rank]
    feeds = [{"x": floats(2, channels, *size)} for size in sizes]
    with lowered_steps() as programs:
        weights = {"w": floats(maps, channels, *kernel), "b": floats(maps)}
        check_nodes(nodes, *feeds, constants=weights, target=target, tolerance=3e-5)
    assert kinds(programs[0])[0] == "Winograd"


def test_layers_of_any_size_and_epilogue_share_winograds_kernel():
    nodes = [
        node("Conv", ["x", "u"], ["a"], pads=[1] * 4),
        node("Sigmoid", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["c", "w"], ["y"], pads=[1] * 4),
    ]
    weights = {"u": floats(32, 24, 3, 3) / 16, "w": floats(64, 32, 3, 3) / 16}
    with launches() as found:
        check_nodes(nodes, {"x": floats(2, 24, 48, 48)}, constants=weights, target=HOST.with_vectors(8, 16))
    first, second = (each for each in found if kinds([each.step]) == ["Winograd"])
    assert first.module.key == second.module.key


def test_a_zero_divisor_in_winograds_epilogue_is_reported():
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        node("Cast", ["a"], ["b"], to=onnx.TensorProto.INT32),
        node("Div", ["b", "b"], ["c"]),
        node("ReduceSum", ["c"], ["y"]),
    ]
    feed = {"x": np.zeros((2, 32, 48, 48), np.float32)}
    session = ort_host.InferenceSession(make_model(nodes, feed, None, {"w": floats(32, 32, 3, 3)}, 21, True))
    with lowered_steps() as programs, pytest.raises(ort_host.errors.InvalidArgument, match="zero"):
        session.run(None, feed)
    [step] = (step for step in programs[0] if kinds([step]) == ["Winograd"])
    assert step.result.out.dtype == np.int32


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("op_type", "weights", "strides"),
    [("Conv", (1, 33, 3, 7), (1, 2)), ("Conv", (2, 33, 1, 1), (1, 1)), ("ConvTranspose", (33, 1, 2, 4), (2, 2))],
)
def test_few_maps_are_computed_along_the_rows(target, op_type, weights, strides):
    nodes = [node(op_type, ["x", "w"], ["c"], strides=strides), node("Abs", ["c"], ["y"])]
    feeds = [{"x": floats(2, 33, 4, width)} for width in (17, 9, 531)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants={"w": floats(*weights)}, target=target)
    assert kinds(programs[0])[-1] == "Dots"


def test_a_network_keeps_one_layout_and_one_program_for_all_widths():
    nodes = [
        node("Conv", ["x", "stem"], ["a"], strides=[2, 2], pads=[1] * 4),
        node("HardSwish", ["a"], ["b"]),
        node("Conv", ["b", "depthwise"], ["c"], group=8, pads=[2] * 4),
        node("MaxPool", ["c"], ["d"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["d", "pointwise"], ["e"]),
        node("Add", ["e", "d"], ["f"]),
        node("Resize", ["f", "", "scales"], ["g"]),
        node("ConvTranspose", ["g", "head"], ["h"], strides=[2, 2]),
        node("Sigmoid", ["h"], ["y"]),
    ]
    shapes = {"stem": (8, 3, 3, 3), "depthwise": (8, 1, 5, 5), "pointwise": (8, 8, 1, 1), "head": (8, 1, 2, 2)}
    weights = {name: floats(*shape) / 4 for name, shape in shapes.items()} | {"scales": np.float32([1, 1, 2, 2])}
    feeds = [{"x": floats(1, 3, 16, width)} for width in (40, 33, 64, 19, 301)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants=weights, target=HOST.with_vectors(8, 16))
    assert [*map(kinds, programs)] == [["Border", "Map", "Product", "Stencil", "Stencil", "Product", "Map", "Dots"]]


@pytest.mark.parametrize("seed", range(18))
def test_a_pool_agrees_with_the_cpu_provider(seed):
    random = np.random.default_rng(seed)
    rank = random.choice([1, 2, 2, 3])
    kernel, attributes = random_window(random, rank)
    extra = {"count_include_pad": seed // 2 % 2} if seed % 2 else {}
    pool = "AveragePool" if seed % 2 else "MaxPool"
    nodes = [node(pool, ["x"], ["y"], kernel_shape=kernel, ceil_mode=int(random.integers(2)), **attributes, **extra)]
    feeds = images(random, random.choice([1, 5, 16, 17]), rank)
    feeds[1]["x"].flat[::97] = [np.nan, np.inf, -np.inf][seed % 3]
    check_nodes(nodes, *feeds, target=TARGETS[seed % 3])


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("kernel", "pads", "dilation"), [((9, 9), 4, 1), ((13, 7), 3, 1), ((5, 4, 3), 2, 2)])
def test_a_large_window_is_pooled_along_one_axis_after_another(pool, kernel, pads, dilation):
    rank = len(kernel)
    nodes = [node(pool, ["x"], ["y"], kernel_shape=kernel, pads=[pads] * 2 * rank, dilations=[dilation] * rank)]
    feeds = images(np.random.default_rng(0), 17, rank)
    feeds[1]["x"].flat[::9001] = np.nan
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds)
    taps = {np.prod([window.kernel for window in step.windows]) for step in programs[0] if hasattr(step, "windows")}
    assert taps == {*kernel}


@pytest.mark.parametrize("seed", range(12))
def test_max_pool_gives_the_index_of_the_first_peak(seed):
    random = np.random.default_rng(seed)
    rank = [1, 2, 2, 3][seed % 4]
    kernel, attributes = random_window(random, rank)
    attributes |= {"ceil_mode": int(random.integers(2)), "storage_order": seed // 2 % 2}
    feeds = [{"x": feed["x"].round().clip(0)} for feed in images(random, random.choice([1, 5, 17]), rank)]
    feeds[1]["x"].flat[::7] = [np.nan, np.inf, -np.inf][seed % 3]
    feeds = [{"x": np.uint8(feed["x"] > 0)} for feed in feeds] if seed % 5 == 0 else feeds
    nodes = [node("MaxPool", ["x"], ["y", "at"], kernel_shape=kernel, **attributes)]
    check_nodes(nodes, *feeds, outputs=["y", "at"], target=TARGETS[seed % 3], tolerance=0)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_takes_any_amounts_at_run_time(mode):
    amounts = [[0, 1, 2, 0, 3, 1], [0, 2, 1, 0, 1, 2], [1, -1, 11, 0, 2, -2], [0, 0, 0, 0, 0, 0], [0, 9, -4, 0, 0, 3]]
    feeds = [{"x": floats(2, 4, 5), "pads": np.array(pads), "fill": floats()} for pads in amounts]
    feeds = [{name: np.asarray(value) for name, value in feed.items()} for feed in feeds]
    check_nodes([node("Pad", ["x", "pads", "fill"], ["y"], mode=mode)], *feeds, dynamic=False)


@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scales", [(2, 3), (0.6, 1.5)])
def test_resize_agrees_with_the_cpu_provider(transform, mode, scales):
    nodes = [node("Resize", ["x", "", "scales"], ["y"], mode=mode, coordinate_transformation_mode=transform)]
    feeds = [{"x": floats(2, 3, *sizes)} for sizes in ((2, 2), (5, 9), (8, 1), (0, 3))]
    check_nodes(nodes, *feeds, constants={"scales": np.float32([1, 1, *scales])})


@pytest.mark.parametrize(
    "last",
    [
        node("BatchNormalization", ["c", "a", "b", "b", "a"], ["y"]),
        node("InstanceNormalization", ["c", "a", "b"], ["y"]),
        node("GroupNormalization", ["c", "a", "b"], ["y"], num_groups=3),
        node("GlobalAveragePool", ["c"], ["y"]),
        node("GlobalMaxPool", ["c"], ["y"]),
        node("DepthToSpace", ["c"], ["y"], blocksize=2),
        node("DepthToSpace", ["c"], ["y"], blocksize=2, mode="CRD"),
        node("SpaceToDepth", ["c"], ["y"], blocksize=2),
    ],
    ids=lambda last: last.op_type,
)
def test_an_operator_reads_the_layout_that_a_convolution_leaves(last):
    nodes = [node("Conv", ["x", "w"], ["p"]), node("Relu", ["p"], ["c"]), last]
    weights = {"w": floats(12, 3, 1, 1), "a": abs(floats(12)), "b": floats(12)}
    check_nodes(nodes, {"x": floats(2, 3, 4, 6)}, {"x": floats(3, 3, 10, 18)}, constants=weights)


@pytest.mark.parametrize(("activation", "parameters"), [("Relu", {}), ("Clip", {"activation_params": [-1.0, 0.5]})])
def test_fused_conv_adds_and_activates(activation, parameters):
    fused = node("FusedConv", ["x", "w", "b", "x"], ["y"], domain="com.microsoft", activation=activation, **parameters)
    check_nodes([fused], {"x": floats(2, 9, 4, 5)}, constants={"w": floats(9, 9, 1, 1), "b": floats(9)})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_to_a_multiple_of_the_input_is_lowered_once(mode):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Mul", ["shape", "factors"], ["sizes"]),
        node("Resize", ["x", "", "", "sizes"], ["y"], mode=mode),
    ]
    feeds = [{"x": floats(2, 3, *sizes)} for sizes in ((4, 4), (2, 9), (8, 7))]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants={"factors": np.array([1, 1, 2, 3])})
    assert len(programs) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_operands_are_transposed_in_blocks_of_any_size(target):
    nodes = [node("Transpose", ["a"], ["t"], perm=[2, 1, 0]), node("Sub", ["b", "t"], ["y"])]
    sizes = [(33, 17), (64, 64), (65, 129), (2, 7), (130, 3)]
    feeds = [{"a": floats(columns, 2, rows), "b": floats(rows, 2, columns)} for rows, columns in sizes]
    check_nodes(nodes, *feeds, target=target)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_a_single_plane_is_pooled_along_its_rows(op_type, ceil_mode):
    pool = node(op_type, ["x"], ["y"], kernel_shape=[3, 2], strides=[3, 2], pads=[1, 0, 1, 1], ceil_mode=ceil_mode)
    check_nodes([pool], *({"x": floats(2, 1, size, 2 * size + 1)} for size in (9, 10, 2)))


@pytest.mark.parametrize(("kernel", "stride", "pads"), [(8, 4, [2, 2]), (6, 2, [5, 0]), (3, 1, [0, 0])])
def test_the_phases_of_a_long_transposed_convolution_share_one_winograd_step(kernel, stride, pads):
    nodes = [node("ConvTranspose", ["x", "w", "b"], ["y"], strides=[stride], pads=pads)]
    feeds = [{"x": floats(2, 48, length)} for length in (100, 2, 37)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants={"w": floats(48, 33, kernel), "b": floats(33)}, tolerance=3e-5)
    assert kinds(programs[0]).count("Winograd") == 1
