"""onnx's node tests with numba-jit in front of the cpu provider."""

import logging
from collections import Counter

import pytest

from graphs import CPU, JIT
from ort_host.sdk._random import set_seed
from ort_host.testing.node_cases import count_nodes, load_node_cases

SHARDS = 8


def passes(case, session):
    set_seed(0)
    try:
        case.check(session)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_that_passes_on_the_cpu_provider_passes_with_numba_jit(shard, caplog, record_property):
    caplog.set_level(logging.WARNING, "ort_host")
    tally, failed, fell_back = Counter(), [], []
    for case in load_node_cases()[shard::SHARDS]:
        session = case.open([JIT, CPU])
        nodes = count_nodes(session)
        tally["on the cpu provider" if not nodes[JIT] else "partly in numba-jit" if nodes[CPU] else "in numba-jit"] += 1
        if nodes[JIT]:
            caplog.clear()
            right = passes(case, session)
            fell_back += [f"{case.name}: {message}" for message in caplog.messages]
            if not right and passes(case, case.open([CPU])):
                failed.append(case.name)
    record_property("node cases", dict(tally))
    assert not failed
    assert not fell_back
    assert tally["in numba-jit"] > 50
