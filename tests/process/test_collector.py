"""Importing, loading and compiling leave the cycle collector as the program set it."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import ort_host
from graphs import make_model, node
from ort_host.sdk import collecting_rarely


@pytest.fixture(autouse=True)
def thresholds():
    usual = gc.get_threshold()
    gc.set_threshold(123, *usual[1:])
    yield
    gc.set_threshold(*usual)


def test_a_session_leaves_the_threshold_alone_also_when_it_fails():
    feeds = {"x": np.ones((3, 40), np.float32)}
    ort_host.InferenceSession(make_model([node("Relu", ["x"], ["y"])], feeds)).run(None, feeds)
    with pytest.raises(ort_host.errors.Error):
        ort_host.InferenceSession(b"no model")
    assert gc.get_threshold()[0] == 123 and gc.isenabled()


def test_blocks_may_end_in_any_order():
    first, second = collecting_rarely(), collecting_rarely()
    first.__enter__(), second.__enter__()
    assert gc.get_threshold()[0] > 10_000
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert gc.get_threshold()[0] == 123


def test_what_the_program_sets_before_or_meanwhile_stays():
    with collecting_rarely():
        gc.set_threshold(0)
    with collecting_rarely():
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0


@pytest.mark.parametrize("freezing", ["", "gc.freeze()"])
def test_the_import_neither_freezes_nor_thaws_objects(freezing):
    program = f"""
import gc, weakref
class Cycle: pass
kept = Cycle(); kept.itself = kept; watcher = weakref.ref(kept)
{freezing}
import ort_host
del kept; gc.collect()
print(watcher() is not None, gc.isenabled(), gc.get_threshold()[0] < 10_000)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert said.split() == [str(bool(freezing)), "True", "True"]
