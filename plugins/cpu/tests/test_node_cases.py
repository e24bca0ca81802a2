"""onnx's node tests on the cpu provider. Choose some by name: `pytest -k reduce_sum`."""

import pytest

from graphs import CPU
from ort_host.sdk._random import set_seed
from ort_host.testing.node_cases import load_node_cases

DRAWS = "expects the draws that its author happened to get"
LOG_OF_SUM = "the function body takes log(1 + tiny), which rounds to 0, but the case expects the exact value"
HALF_SOFTMAX = "expects Softmax to round each of its steps to float16, where we compute in float32"
OVERHANG = "counts taps beyond the padded input in the divisor; onnxruntime leaves them out, as we do"

KNOWN_MISSES = {
    **{f"test_bernoulli{kind}{form}": DRAWS for kind in ("", "_double", "_seed") for form in ("", "_expanded")},
    **{
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_{form}": LOG_OF_SUM
        for bits in (16, 32, 64)
        for axis in (0, 1, -1)
        for form in ("expanded", "expanded_ver18")
    },
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": OVERHANG,
    "test_attention_4d_causal_fp16_expanded": HALF_SOFTMAX,
}


def marked(case):
    reason = KNOWN_MISSES.get(case.name)
    marks = [pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)] if reason else []
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [marked(case) for case in load_node_cases()])
def test_passes(case):
    set_seed(0)
    case.check(case.open([CPU]))


def test_each_known_miss_is_a_case_and_at_least_2200_others_remain():
    names = {case.name for case in load_node_cases()}
    assert KNOWN_MISSES.keys() <= names
    assert len(names) - len(KNOWN_MISSES) >= 2200
