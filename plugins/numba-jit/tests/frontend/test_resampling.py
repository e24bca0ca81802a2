"""Resize with sizes that differ from call to call, GridSample, DeformConv and STFT."""

import math

import numpy as np
import pytest

from graphs import make_model, node, run
from jit import HOST, OTHER_WIDTHS, check, check_nodes, jit_session, lowered_steps
from ort_host.sdk import windows

rng = np.random.default_rng(0)
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def check_photos(attributes, feeds, constants=None, **settings):
    """Gives the number of variants."""
    inputs = ["x", "", "scales"] if "scales" in {**feeds[0], **(constants or {})} else ["x", "", "", "sizes"]
    model = make_model([node("Resize", inputs, ["y"], axes=[1, 2], **attributes)], feeds[0], None, constants)
    for dimension, name in zip(model.graph.input[0].type.tensor_type.shape.dim[1:], "hw", strict=True):
        dimension.dim_param = name
    with lowered_steps() as programs:
        check(model, *feeds, **settings)
    return len(programs)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_one_variant_serves_all_photo_sizes(mode, transform):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    feeds = [{"x": floats(2, *shape)} for shape in [(31, 45), *rng.integers(2, 60, (40, 2))]]
    assert check_photos(attributes, feeds, {"sizes": [12, 20]}, tolerance=0 if mode == "nearest" else 1e-6) == 1


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_fractional_scales_give_the_cpu_providers_sizes_and_coordinates(rounding):
    feeds = [{"x": floats(2, size, size + 3)} for size in range(11, 64)]
    assert check_photos({"nearest_mode": rounding}, feeds, {"scales": np.float32([0.7, 1 / 3])}, tolerance=0) == 1


def test_scales_that_arrive_as_inputs_need_one_variant_for_each_octave():
    feeds = [{"x": floats(2, 21, 30), "scales": np.float32([s, 2 * s])} for s in np.linspace(0.55, 0.95, 21)]
    assert check_photos({"mode": "linear"}, feeds) == 1


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_smaller"},
    ],
    ids=str,
)
def test_antialiasing_and_aspect_ratios_need_few_variants(attributes):
    feeds = [{"x": floats(2, *rng.integers(5, 90, 2)), "sizes": rng.integers(2, 30, 2)} for _ in range(40)]
    assert check_photos(attributes, feeds) <= 8


def test_an_axis_that_needs_no_blending_spreads_no_nan():
    x = floats(2, 15, 9)
    x[0, 2, 2], x[1, 4, 1] = np.nan, np.inf
    check_photos({"mode": "linear"}, [{"x": x, "sizes": np.array(sizes)} for sizes in [(7, 4), (5, 3), (15, 9)]])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_bytes_are_resized_exactly(mode):
    feeds = [{"x": rng.integers(0, 256, (2, *shape), np.uint8)} for shape in [(31, 45), (8, 9), (24, 10)]]
    check_photos({"mode": mode}, feeds, {"sizes": [12, 20]})


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, align_corners):
    nodes = [node("GridSample", ["x", "grid"], ["y"], mode=mode, padding_mode=padding, align_corners=align_corners)]
    feeds = [{"x": floats(2, 3, height, 7), "grid": floats(2, 5, 9, 2)} for height in (6, 1)]
    feeds[0]["x"][0, 0, 0, 0] = np.inf
    feeds[0]["grid"][1, 0, :3, 0] = np.nan, np.inf, -1e30
    check_nodes(nodes, *feeds)


@pytest.mark.parametrize(("sizes", "align_corners"), [((5, 19), 0), ((1, 9), 1), ((2, 3, 4), 1)])
def test_affine_grid(sizes, align_corners):
    feeds = {"theta": floats(2, len(sizes), len(sizes) + 1), "size": np.array([2, 3, *sizes])}
    check_nodes([node("AffineGrid", ["theta", "size"], ["y"], align_corners=align_corners)], feeds)


def test_grid_sample_of_a_volume_whose_channels_come_last():
    nodes = [node("Transpose", ["x"], ["v"], perm=[0, 4, 1, 2, 3]), node("GridSample", ["v", "grid"], ["y"])]
    check_nodes(nodes, {"x": floats(2, 4, 5, 6, 11), "grid": floats(2, 3, 2, 7, 3)})


@pytest.mark.parametrize(("length", "parts"), [(1, 1), (20, 1), (37, 2), (128, 2), (400, 1)])
def test_stft(length, parts):
    nodes = [node("STFT", ["x", "step", "window"], ["y"], onesided=int(parts == 1))]
    feeds = [{"x": floats(2, length + more, parts)} for more in (100, 0)]
    check_nodes(nodes, *feeds, constants={"step": 7, "window": floats(length)}, tolerance=1e-6)


def test_the_quiet_bins_of_a_spectrum_keep_their_digits():
    feeds = {"x": np.sin(np.arange(2000) * 0.3).astype(np.float32).reshape(1, -1, 1)}
    constants = {"step": 160, "window": np.hanning(400).astype(np.float32)}
    model = make_model([node("STFT", ["x", "step", "window"], ["y"])], feeds, None, constants)
    [actual], [expected] = jit_session(model).run(None, feeds), run(model, feeds)
    np.testing.assert_allclose(actual.view(np.complex64), expected.view(np.complex64), rtol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_a_deformable_convolution_agrees_with_the_cpu_provider(seed):
    random = np.random.default_rng(seed)
    rank, group, offset_group = random.choice([1, 2, 2, 3]), *random.integers(1, 3, 2).tolist()
    kernel, strides, dilations = (random.integers(1, most, rank).tolist() for most in (4, 3, 3))
    attributes = {"strides": strides, "dilations": dilations, "pads": random.integers(2, size=2 * rank).tolist()}
    channels, taps = random.choice([2, 18]), math.prod(kernel) * offset_group
    weights = {"w": random.standard_normal((6, channels // group, *kernel), np.float32), "b": np.arange(6, dtype="f")}
    feeds = []
    for batch in (2, 3):
        sizes = random.integers(6, 12, rank).tolist()
        outputs = [window.output for window in windows(sizes, kernel, attributes)]
        shapes = {"x": (channels, *sizes), "offset": (taps * rank, *outputs), "mask": (taps, *outputs)}
        feeds.append({name: random.standard_normal((batch, *shape), np.float32) for name, shape in shapes.items()})
        feeds[-1]["offset"].flat[::31] = [1e20, -40, 1][seed % 3]
    inputs = ["x", "w", "offset", "b", "mask"][: 3 + seed % 3]
    nodes = [node("DeformConv", inputs, ["y"], group=group, offset_group=offset_group, **attributes)]
    check_nodes(nodes, *feeds, constants=weights, target=[HOST, *OTHER_WIDTHS][seed % 3])


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("axes", [[0, 1, 2, 3], [3, 2]])
def test_one_program_crops_any_region(axes, mode, dtype):
    random, feeds = np.random.default_rng(0), []
    for width in (14, 30, 21):
        edges = np.float32([[0] * 4, [1] * 4])
        edges[:, 2:] = random.uniform(-0.2, 1.2, (2, 2))
        feeds.append({"x": random.integers(0, 256, (2, 3, 9, width)).astype(dtype), "roi": edges[:, axes].ravel()})
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.75}
    nodes = [node("Resize", ["x", "roi", "", "sizes"], ["y"], axes=axes, mode=mode, **attributes)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants={"sizes": np.int64([2, 3, 5, 13])[axes]})
    assert len(programs) == 1


def test_a_crop_without_a_region_spans_the_whole_of_each_axis():
    resize = node("Resize", ["x", "", "", "sizes"], ["y"], coordinate_transformation_mode="tf_crop_and_resize")
    check_nodes([resize], {"x": np.arange(12, dtype=np.float32).reshape(3, 4)}, constants={"sizes": [6, 7]})
