"""Runs models on numba-jit alone, with guard bytes around every buffer, and compares with the cpu provider."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import numpy as np

import ort_host
from graphs import CPU, JIT, make_model, operators_on
from ort_host_numba_jit import NumbaJitExecutionProvider, forest, native, partition, provider
from ort_host_numba_jit.program import Program

HOST = native.Target.host()
OTHER_WIDTHS = [HOST.with_vectors(4, 32), HOST.with_vectors(16, 32)]
AWKWARD_SIZES = [0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 23, 24, 25, 31, 33]

GUARD = 256
POISON = 0xFF  # Also NaN, so that reading what was never written shows in the result.
CALLS = {}  # By the address of its table: a call's program, and the bytes of each of its buffers.


class GuardedProgram(Program):
    """Gives each buffer a base address of its own."""

    def __init__(self, steps, outputs, symbols, *rest):
        self.buffers = {}
        super().__init__(steps, outputs, symbols, *rest)
        self._byte_counts = symbols.compile([buffer.size * itemsize for buffer, itemsize in self.buffers.items()])

    def _place(self, view):
        if view.buffer.is_constant:
            return super()._place(view)
        self.buffers.setdefault(view.buffer, view.dtype.itemsize)
        return 1 + list(self.buffers).index(view.buffer), view.offset * view.dtype.itemsize

    def bind(self, numbers):
        if call := super().bind(numbers):
            CALLS[call.address] = self, self._byte_counts(numbers)
        return call


def guarded_run(table, bases, _, local_bytes, threads, check, plain=native.run):
    program, buffer_sizes = CALLS[table]
    sizes = [*buffer_sizes, threads * local_bytes]
    blocks = [np.full(size + 2 * GUARD + 64, POISON, np.uint8) for size in sizes]
    blocks = [block[-block.ctypes.data % 64 :] for block in blocks]
    *inner, local = (block.ctypes.data + GUARD for block in blocks)
    arguments = [
        (bases[2 + buffer.argument], address, size)
        for buffer, address, size in zip(program.buffers, inner, sizes, strict=False)
        if buffer.argument is not None
    ]
    for outer, address, size in arguments:
        ctypes.memmove(address, outer, size)
    failure = plain(table, [0, *inner], local, local_bytes, threads, check)
    for outer, address, size in arguments:
        ctypes.memmove(outer, address, size)
    for block, size in zip(blocks, sizes, strict=True):
        assert (block[:GUARD] == POISON).all(), "a kernel wrote before a buffer"
        assert (block[GUARD + size :] == POISON).all(), "a kernel wrote past a buffer"
    return failure


@contextmanager
def guard_bytes():
    """For sessions that run only inside the block."""
    with (
        mock.patch.object(native, "run", guarded_run),
        mock.patch.object(partition, "Program", GuardedProgram),
        mock.patch.object(forest, "Program", GuardedProgram),
        mock.patch.dict(CALLS),
    ):
        yield


def jit_session(model, target=HOST, threads=2, **settings):
    """A session that fails rather than let any node run outside numba-jit."""
    options = ort_host.SessionOptions(intra_op_num_threads=threads, **settings)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    compiler = NumbaJitExecutionProvider()
    compiler._target = target
    with mock.patch.object(provider, "_FEW_NODES", 0):
        session = ort_host.InferenceSession(model, options, [compiler])
    assert operators_on(session, JIT)
    return session


def assert_same(actual, expected, tolerance=1e-5):
    """Floats agree to `tolerance` of their own size or of the tensor's largest finite value; all else exactly."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * largest)


def check(model, *feeds, target=HOST, tolerance=1e-5, **settings):
    """Runs one session on each of the feeds in turn, so that later ones reuse the code of earlier ones."""
    oracle = ort_host.InferenceSession(model, ort_host.SessionOptions(log_severity_level=3), [CPU])
    with guard_bytes():
        session = jit_session(model, target, **settings)
        for feed in feeds:
            for actual, expected in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
                assert_same(actual, expected, tolerance)


def check_nodes(nodes, *feeds, outputs=None, constants=None, opset=21, dynamic=True, **settings):
    check(make_model(nodes, feeds[0], outputs, constants, opset, dynamic), *feeds, **settings)


@contextmanager
def lowered_steps():
    """Collects the steps of every program that is lowered meanwhile, one list for each."""
    programs = []

    def fuse(steps, plain=partition.fuse):
        programs.append(plain(steps))
        return programs[-1]

    with mock.patch.object(partition, "fuse", fuse):
        yield programs
