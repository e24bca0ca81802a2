"""An executable is plain data that the runtime can run by itself, stop at any time, and free."""

import gc
import pickle
import queue
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import ort_host
from graphs import make_model, node
from jit import jit_session
from ort_host.errors import Fail
from ort_host_numba_jit import partition
from ort_host_numba_jit.runtime import system, variant
from ort_host_numba_jit.runtime.abi import Status

rng = np.random.default_rng(0)
WEIGHTS = {"w": rng.standard_normal((40, 50)).astype(np.float32)}
LAYER = [node("MatMul", ["x", "w"], ["p"]), node("Relu", ["p"], ["y"])]

RUN_ALONE = """
import pickle, sys
import numpy as np
from ort_host.sdk import CpuAllocator, MemoryInfo, Run
from ort_host_numba_jit.runtime.variant import Variant

executable, store, x = pickle.load(sys.stdin.buffer)
variant = Variant(executable, store)
calls = [variant.bind((x,), threads, [], None) for threads in (1, 3)]
results = [call.run([x], CpuAllocator(MemoryInfo("Cpu")), Run(), ()) for call in calls]
stages = [f"ort_host_numba_jit.{name}" for name in "compiler frontend passes kernels llvm".split()]
assert not [name for name in ("llvmlite", "onnx", *stages) if name in sys.modules]
pickle.dump(results, sys.stdout.buffer)
"""


def compiled(threads):
    feeds = {"x": np.ones((7, 40), np.float32)}
    model = make_model(LAYER, feeds, None, WEIGHTS)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    with mock.patch.object(partition, "Variant", wraps=partition.Variant) as loading:
        jit_session(model, threads=threads).run(None, feeds)
    return loading.call_args.args[:2]


def test_an_executable_holds_neither_an_address_nor_a_thread_count():
    assert compiled(1)[0] == compiled(5)[0]


def test_another_process_runs_an_executable_on_any_threads_without_the_compiler():
    x = rng.standard_normal((999, 40)).astype(np.float32)
    given = pickle.dumps((*compiled(2), x))
    done = subprocess.run([sys.executable, "-c", RUN_ALONE], input=given, stdout=subprocess.PIPE, check=True)
    np.testing.assert_allclose(pickle.loads(done.stdout), [[np.maximum(x @ WEIGHTS["w"], 0)]] * 2, atol=1e-4)


def test_code_is_freed_with_its_last_user():
    compiled(1)  # The pool's own code stays.
    gc.collect()
    feeds = {"x": np.ones((7, 40), np.float32)}
    with mock.patch.object(system, "free", wraps=system.free) as free:
        session = jit_session(make_model(LAYER, feeds, None, WEIGHTS))
        session.run(None, feeds)
        assert not free.called
        del session
        assert free.call_count == 1


def endless_sum():
    """One unit of work, over a tensor that is never stored."""
    nodes = [node("Expand", ["x", "shape"], ["e"]), node("Tanh", ["e"], ["t"]), node("ReduceSum", ["t"], ["y"])]
    return nodes, {"x": np.float32([0]), "shape": np.array([5])}, {"shape": np.array([2**39])}, {}


def endless_product():
    nodes = [node("Expand", ["x", "shape"], ["e"]), node("MatMul", ["e", "w"], ["y"])]
    short = {"x": np.float32([0]), "shape": np.array([2, 2**20])}
    return nodes, short, {"shape": np.array([2**19, 2**20])}, {"w": np.zeros((2**20, 1), np.float32)}


def endless_recurrence():
    nodes = [node("RNN", ["x", "w", "r"], ["", "y"], hidden_size=2048)]
    weights = {"w": np.zeros((1, 2048, 1), np.float32), "r": np.zeros((1, 2048, 2048), np.float32)}
    return nodes, {"x": np.zeros((2, 1, 1), np.float32)}, {"x": np.zeros((20_000, 1, 1), np.float32)}, weights


@pytest.mark.parametrize("case", [endless_sum, endless_product, endless_recurrence])
@pytest.mark.parametrize(("way", "threads"), [("terminate", 2), ("ctrl-c", 1)])
def test_one_huge_kernel_can_be_stopped_and_the_session_goes_on(case, way, threads):
    nodes, short, long, weights = case()
    session = jit_session(make_model(nodes, short, None, weights, dynamic=case is endless_recurrence), threads=threads)
    options, failures = ort_host.RunOptions(), queue.SimpleQueue()

    def watch(work, *rest, plain=variant.watch):
        threading.Timer(0.3, stop).start()
        return plain(lambda: failures.put(work()), *rest)

    def stop():
        if way == "terminate":
            options.terminate = True
        else:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            mock.patch.object(variant, "watch", watch),
            pytest.raises(Fail if way == "terminate" else KeyboardInterrupt),
        ):
            session.run(None, short | long, options)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert failures.get(timeout=60)[1] == Status.STOPPED  # Under emulation, a unit can outlast the call.
    assert not session.run(None, short)[0].any()


def test_an_output_that_can_never_fit_is_refused():
    nodes, short, *_ = endless_sum()
    session = jit_session(make_model(nodes[:2], short))
    with pytest.raises(Fail, match="this machine has"):
        session.run(None, short | {"shape": np.array([2**40])})
