"""RoiAlign, CropAndResize, and the pools of norms."""

import numpy as np
import pytest

from graphs import make_model, node, onnxruntime_session
from jit import check, check_nodes, jit_session, lowered_steps
from ort_host.errors import InvalidArgument

rng = np.random.default_rng(0)


def regions_feed(count, channels=21, dtype=np.float32):
    """Some regions reach outside the image, and some are turned inside out."""
    starts = rng.uniform(-8, 20, (count, 2))
    return {
        "x": rng.standard_normal((2, channels, 9, 11)).astype(dtype) - 1,
        "rois": np.hstack([starts, starts + rng.uniform(-2, 25, (count, 2))]).astype(dtype),
        "owners": rng.integers(2, size=count),
    }


def aligning(feed, **attributes):
    align = node("RoiAlign", [*feed], ["y"], output_height=3, output_width=2, spatial_scale=0.5, **attributes)
    return make_model([align], feed, dynamic=True)


@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions_agree_with_the_cpu_provider(mode, samples, coordinates):
    feeds = [regions_feed(40), regions_feed(1, 3), regions_feed(0)]
    check(aligning(feeds[0], mode=mode, sampling_ratio=samples, coordinate_transformation_mode=coordinates), *feeds)


def test_one_variant_serves_any_number_of_regions_as_onnxruntime_does():
    feeds = [regions_feed(count, dtype=np.float64) for count in (5, 1, 2, 70)]
    model = aligning(feeds[0], sampling_ratio=2)
    with lowered_steps() as programs:
        session = jit_session(model)
        for feed in feeds:
            np.testing.assert_allclose(
                session.run(None, feed)[0], onnxruntime_session(model).run(None, feed)[0], atol=1e-5
            )
    assert len(programs) == 1


@pytest.mark.parametrize(("name", "value"), [("owners", 2), ("owners", -1), ("rois", np.nan), ("rois", 1e30)])
def test_a_bad_region_is_named(name, value):
    feed = regions_feed(4)
    feed[name].reshape(4, -1)[3, -1] = value
    with pytest.raises(InvalidArgument, match="region 3 "):
        jit_session(aligning(feed)).run(None, feed)


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
def test_norms_of_windows_neither_overflow_nor_vanish(p, scale):
    nodes = [
        node("LpPool", ["x"], ["y"], p=p, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]),
        node("GlobalLpPool", ["x"], ["z"], p=p),
    ]
    feeds = [{"x": (rng.standard_normal((2, channels, 7, 9)) * scale).astype(np.float32)} for channels in (19, 2)]
    check_nodes(nodes, *feeds, outputs=["y", "z"])


def cropping(feed, size, **attributes):
    crop = node("CropAndResize", [*feed, "size"], ["y"], domain="com.microsoft", **attributes)
    return make_model([crop], feed, constants={"size": np.int32(size)}, dynamic=True)


def boxes_feed(count, channels):
    """Some boxes reach outside the image, one is the whole image, and some are turned inside out."""
    boxes = rng.uniform(-0.2, 1.2, (count, 4)).astype(np.float32)
    boxes[:1] = 0, 0, 1, 1
    x = rng.standard_normal((3, channels, 9, 11), np.float32)
    return {"x": x, "boxes": boxes, "owners": rng.integers(3, size=count, dtype=np.int32)}


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(("size", "channels"), [([7, 10], 21), ([1, 3], 1), ([2, 1], 3)])
def test_crops_agree_with_the_cpu_provider(mode, size, channels):
    feeds = [boxes_feed(count, channels) for count in (9, 1, 0, 40)]
    check(cropping(feeds[0], size, mode=mode, extrapolation_value=-7.0), *feeds)


def test_a_crop_of_an_image_that_is_not_there_is_an_error():
    feed = boxes_feed(4, 2)
    feed["owners"][2] = 3
    with pytest.raises(InvalidArgument, match="3"):
        jit_session(cropping(feed, [2, 2])).run(None, feed)
