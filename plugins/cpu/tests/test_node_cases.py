"""onnx's node tests on the cpu provider. Choose some by name: `pytest -k reduce_sum`."""

import pytest
from graphs import CPU

from ort_host.testing.node_cases import load_node_cases

KNOWN_MISSES: dict[str, str] = {}


def marked(case):
    reason = KNOWN_MISSES.get(case.name)
    marks = [pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)] if reason else []
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [marked(case) for case in load_node_cases()])
def test_passes(case):
    case.check(case.open([CPU]))
