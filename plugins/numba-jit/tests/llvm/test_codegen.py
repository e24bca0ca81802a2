import ctypes
import gc
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

from jit import HOST, address_of, assembly, compile_modules, load, object_code
from ort_host_numba_jit.ir.target import AVX2, AVX512, NEON, SSE
from ort_host_numba_jit.kernels.pool import Driver
from ort_host_numba_jit.linking import POOL
from ort_host_numba_jit.llvm import codegen, objects, vector_math
from ort_host_numba_jit.llvm.linker import link
from ort_host_numba_jit.runtime.loader import LoadedCode

emitted = []


@dataclass(frozen=True)
class Returns:
    status: object

    def emit(self, k):
        emitted.append(self)
        k.fail(self.status)


@dataclass(frozen=True)
class Tile:
    """Six rows by two vectors of a matrix product, and GELU, stored under a mask."""

    def emit(self, k):
        lanes = k.target.lanes
        left, right, out = (k.pointer(np.float32) for _ in range(3))
        depth, columns = k.size(), k.size()
        sums = {(row, half): k.variable(k.constant(0, np.float32, lanes)) for row in range(6) for half in range(2)}
        with k.loop(depth) as d:
            weights = [(right + (2 * d + half) * lanes).load(lanes) for half in range(2)]
            for (row, half), total in sums.items():
                total.value = k.fma(left[row * depth + d], weights[half], total.value)
        for (row, half), total in sums.items():
            mask = k.first_lanes(columns - half * lanes, lanes)
            (out + row * columns + half * lanes).store(vector_math.gelu(k, total.value), mask)


@dataclass(frozen=True)
class AllMath:
    def emit(self, k):
        data = k.pointer(np.float32)
        x = data.gather(k.iota(k.target.lanes) * 3)
        for name in ("exp", "log", "sigmoid", "softplus", "tanh", "erf", "sin", "cos"):
            x = getattr(vector_math, name)(k, x)
        data.store(x.max())


def call(address):
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(address)(0, 0, 0, 0)


@pytest.fixture(autouse=True)
def restart(monkeypatch, cache_folder):
    """Forgets what this process has loaded."""

    def restart():
        monkeypatch.setattr(objects, "_recent", {})
        emitted.clear()

    restart()
    return restart


@pytest.mark.parametrize(("lanes", "registers"), [(4, 16), (8, 16), (16, 32)])
def test_any_vector_shape_runs_on_this_processor(compile_kernel, lanes, registers):
    rng = np.random.default_rng(0)
    left, right = (rng.integers(2, 9, shape).astype(np.float32) for shape in [(6, 7), (7, 2 * lanes)])
    out = np.zeros((6, 2 * lanes - 1), np.float32)
    compile_kernel(Tile().emit, HOST.with_vectors(lanes, registers))(left, right, out, 7, out.shape[1])
    np.testing.assert_array_equal(out, left @ right[:, :-1])


@pytest.mark.parametrize(
    ("target", "machine", "instruction"),
    [(SSE, 62, "mulps"), (AVX2, 62, "vfmadd231ps\t%ymm"), (AVX512, 62, "vfmadd231ps\t%zmm"), (NEON, 183, "fmla\tv")],
    ids=["sse", "avx2", "avx512", "neon"],
)
def test_kernels_compile_for_other_processors(target, machine, instruction):
    assert instruction in assembly(Tile(), target)
    for kernel in (AllMath(), *POOL):
        code = object_code(kernel, target)
        assert (code[:4], code[18]) == (b"\x7fELF", machine)
        assert len(link([code, code]).entries) == 2


def test_a_tile_stays_in_registers_and_its_addresses_are_hoisted():
    blocks = assembly(Tile(), AVX2).split(".LBB")
    (loop,) = (block.partition("\tj")[0] for block in blocks if "vfmadd231ps" in block and "vmaskmov" not in block)
    assert loop.count("vfmadd231ps") == 12
    assert "rsp" not in loop
    assert "imul" not in loop


def test_a_target_has_only_the_features_that_are_switched_on():
    target = replace(AVX2, features="+avx2,-avx512f")
    assert [target.has(name) for name in ("avx2", "avx", "avx512f")] == [True, False, False]


def test_kernels_compile_side_by_side():
    modules = [objects.module_of(Returns(n), HOST) for n in range(16)]
    code = LoadedCode(link(compile_modules(modules, HOST, threads=4)))
    assert [call(address) for address in code.entries] == list(range(16))
    assert len(emitted) == 16


def test_a_cache_hit_emits_nothing(restart):
    load(Returns(7), HOST)
    restart()
    assert call(load(Returns(7), HOST)) == 7
    assert not emitted


def test_code_of_another_version_or_processor_is_not_used(restart, monkeypatch):
    load(Returns(7), HOST)
    load(Returns(7), HOST.with_vectors(32, 32))
    monkeypatch.setattr(objects, "_VERSION", "next")
    load(Returns(7), HOST)
    assert len(emitted) == 3


def test_a_truncated_cache_entry_is_compiled_again(restart, cache_folder):
    load(Returns(7), HOST)
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:200])
    restart()
    assert call(load(Returns(7), HOST)) == 7
    assert emitted


def test_another_process_hits_the_cache_without_numba():
    load(Driver(), HOST)
    script = """
import sys
from ort_host_numba_jit.kernels.pool import Driver
from ort_host_numba_jit.llvm import codegen, codegen, objects
del Driver.emit
target = codegen.host_target()
assert objects.Compilation(target).objects([objects.module_of(Driver(), target)]) and "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_kernel_whose_repr_holds_an_address_is_refused():
    with pytest.raises(TypeError, match="must not hold an address"):
        load(Returns(object()), HOST)


def test_an_unknown_symbol_is_an_error_and_not_a_crash(compile_kernel):
    with pytest.raises(RuntimeError, match=r"symbols.*no_such_function"):
        compile_kernel(lambda k: k.fail(k.intrinsic("no_such_function", np.int64, 1)))
    assert compile_kernel(lambda k: k.fail(k.intrinsic("llabs", np.int64, 1, k.size())))(-3) == 3


def test_a_value_used_outside_its_block_is_an_error_and_not_a_crash(compile_kernel):
    def emit(k):
        with k.loop(k.size()) as i:
            pass
        k.fail(i)

    with pytest.raises(RuntimeError, match="does not dominate"):
        compile_kernel(emit)


def test_a_requested_module_compiles_while_its_caller_does_other_work(monkeypatch):
    generated, generate = threading.Event(), codegen.Job.generate
    monkeypatch.setattr(codegen.Job, "generate", lambda job: generate(job) or generated.set())
    module = objects.module_of(Returns(5), HOST)
    with objects.Compilation(HOST, threads=2) as compilation:
        compilation.request([module, module])
        assert generated.wait(60)
        assert call(address_of(*compilation.objects([module]))) == 5
    assert len(emitted) == 1


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failed_compilation_leaves_no_helper_and_can_be_tried_again(monkeypatch, threads):
    modules = [objects.module_of(Returns(n), HOST) for n in range(20)]
    with objects.Compilation(HOST, threads) as compilation:
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(codegen.Job, "generate", mock.Mock(side_effect=MemoryError))
            compilation.objects(modules[:1])
        assert call(address_of(*compilation.objects(modules[:1]))) == 0
        compilation.request(modules)
    assert "ort-host-compiler" not in [thread.name for thread in threading.enumerate()]


def test_a_job_that_is_left_to_the_garbage_collector_is_freed_once():
    job = codegen.Job(objects.module_of(Returns(1), HOST).write(), HOST)
    job.cycle, module = job, weakref.ref(job.module)
    del job
    gc.collect()
    assert module() is None
