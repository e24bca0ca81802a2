"""numba-jit in the conformance kit, in front of the cpu provider."""

import pytest

from graphs import JIT
from ort_host.testing import check_provider


@pytest.mark.parametrize(("suite", "least_passed"), [("nodes", 800), ("contract", 10), ("random", 40)])
def test_no_case_fails_or_falls_back(suite, least_passed, record_conformance):
    report = check_provider(JIT, suites=[suite])
    record_conformance(report)
    report.assert_conforms()
    assert [(result.name, result.detail) for result in report.results if result.fell_back] == []
    assert report.count("passed") >= least_passed
