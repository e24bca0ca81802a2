"""Runs models on numba-jit alone, with guard bytes around every buffer, and compares with the cpu provider."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import ort_host
from graphs import JIT, NUMPY, make_model, operators_on
from ort_host_numba_jit import NumbaJitExecutionProvider, compiler, linking
from ort_host_numba_jit.frontend import claims
from ort_host_numba_jit.ir.arithmetic import round_up
from ort_host_numba_jit.ir.size_programs import size_program
from ort_host_numba_jit.llvm import codegen
from ort_host_numba_jit.llvm.linker import link
from ort_host_numba_jit.llvm.objects import Compilation, module_of
from ort_host_numba_jit.passes.scratch import ScratchPlan
from ort_host_numba_jit.runtime import finishing, pool, system
from ort_host_numba_jit.runtime.loader import LoadedCode
from ort_host_numba_jit.runtime.resident import resident
from ort_host_numba_jit.runtime.sizes import describe
from ort_host_numba_jit.runtime.variant import Call, Variant

HOST = codegen.host_target()
OTHER_WIDTHS = [HOST.with_vectors(4, 32), HOST.with_vectors(16, 32)]
AWKWARD_SIZES = [0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 23, 24, 25, 31, 33]
needs_plain_avx2 = pytest.mark.skipif(
    not HOST.has("avx2") or HOST.has("avxvnni") or HOST.has("avx512vnni"), reason="needs AVX2 without VNNI"
)

GUARD = 256
POISON = 0xFF  # Also NaN, so that reading what was never written shows in the result.
LOADED = []


@dataclass(frozen=True)
class Emitted:
    emit: object


def object_code(emitter, target):
    job = codegen.Job(module_of(emitter, target).write(), target)
    job.generate()
    return job.object_code()


def compile_modules(modules, target, threads=1):
    with Compilation(target, threads) as compilation:
        return compilation.objects(modules)


def assembly(emitter, target):
    return codegen.assembly(module_of(emitter, target).write(), target)


def address_of(code):
    """Loads an object for good."""
    LOADED.append(LoadedCode(link([code])))
    return LOADED[-1].entries[0]


def load(emitter, target=HOST):
    """The address of a kernel, through the caches."""
    return address_of(*compile_modules([module_of(emitter, target)], target))


def install_pool():
    resident.load(link(compile_modules(linking.pool_modules(HOST), HOST)))


def plan_apart(steps):
    """No two buffers share memory, and each has guard bytes on both sides."""
    offsets, end = {}, GUARD
    for buffer in (view.buffer for step in steps for view in (*step.writes, *step.reads)):
        if buffer.is_scratch and buffer not in offsets:
            offsets[buffer], end = end, end + round_up(buffer.size * buffer.dtype.itemsize, 64) + GUARD
    return ScratchPlan(offsets, end)


def between_guards(array):
    block = np.full(array.nbytes + 2 * GUARD + 64, POISON, np.uint8)
    block = block[-block.ctypes.data % 64 :]
    block[GUARD:][: array.nbytes] = array.reshape(-1).view(np.uint8)
    return block


@contextmanager
def guard_bytes():
    """For sessions that run only inside the block."""
    extents = {}  # The start and the length of each scratch buffer, by the id of an executable and of its call.

    def link_executable(lowered, launches, scratch, *rest, plain=compiler.link_executable):
        executable = plain(lowered, launches, scratch, *rest)
        sizes = [
            size for buffer, start in scratch.offsets.items() for size in (start, buffer.size * buffer.dtype.itemsize)
        ]
        extents[id(executable)] = size_program(lowered.symbols, sizes)
        return executable

    def bind(variant, inputs, threads, deciding, last, plain=Variant.bind):
        if call := plain(variant, inputs, threads, deciding, last):
            extents[id(call)] = extents[id(variant.executable)](describe(inputs, threads, deciding))
        return call

    def execute(call, stop_flag, _, inputs, outputs, *rest, plain=Call._execute):
        memory, tensors = np.full(call.total_bytes, POISON, np.uint8), [*inputs, *outputs]
        blocks = [*map(between_guards, (memory, *tensors))]
        scratch, *inner = (block[GUARD:] for block in blocks)
        failure = plain(call, stop_flag, (scratch, scratch.ctypes.data), inner, [], *rest)
        for block, array in zip(blocks, (memory, *tensors), strict=True):
            assert (block[:GUARD] == POISON).all(), "a kernel wrote before a buffer"
            assert (block[GUARD + array.nbytes :] == POISON).all(), "a kernel wrote past a buffer"
        scratch = blocks[0][GUARD:][: call.scratch_bytes]
        for start, length in np.reshape(extents[id(call)], (-1, 2)):
            scratch[start:][:length] = POISON
        assert (scratch == POISON).all(), "a kernel wrote outside a buffer"
        for block, array in zip(blocks[::-1], tensors[::-1][: len(call.outputs)], strict=False):
            array.reshape(-1).view(np.uint8)[:] = block[GUARD:][: array.nbytes]
        return failure

    with (
        mock.patch.object(compiler, "plan_scratch", plan_apart),
        mock.patch.object(compiler, "link_executable", link_executable),
        mock.patch.object(Variant, "bind", bind),
        mock.patch.object(Call, "_execute", execute),
        mock.patch.object(Call, "is_small", False),
    ):
        yield


@contextmanager
def launches(run=True):
    """Collects the launch of every step. Unless they `run`, as for another processor, outputs are left as they are."""
    found = []

    def launch(*arguments, plain=compiler.launch):
        found.append(plain(*arguments))
        return found[-1]

    def ignore(*_):
        return None

    install_pool()
    with (
        mock.patch.object(compiler, "launch", launch),
        mock.patch.object(pool, "run", pool.run if run else ignore),
        mock.patch.object(Call, "is_small", Call.is_small if run else False),
        mock.patch.object(system, "find_function", system.find_function if run else lambda name: 0),
        nullcontext() if run else mock.patch.multiple(finishing, _label=ignore, _list=ignore, _cut=ignore),
    ):
        yield found


def jit_session(model, target=HOST, threads=2, **settings):
    """A session that fails rather than let any node run outside numba-jit."""
    options = ort_host.SessionOptions(intra_op_num_threads=threads, **settings)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = NumbaJitExecutionProvider()
    provider._target = target
    with mock.patch.object(claims, "_FEW_NODES", 0):
        session = ort_host.InferenceSession(model, options, [provider])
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
    oracle = ort_host.InferenceSession(model, ort_host.SessionOptions(log_severity_level=3), [NUMPY])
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

    def fuse(steps, plain=compiler.fuse):
        programs.append(plain(steps))
        return programs[-1]

    with mock.patch.object(compiler, "fuse", fuse):
        yield programs
