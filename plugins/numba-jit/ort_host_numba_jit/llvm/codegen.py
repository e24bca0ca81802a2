"""From the text of an LLVM module to object code. This is the only module that imports llvmlite."""

import ctypes
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ort_host_numba_jit.ir.target import Target, arm_target, x86_target
from ort_host_numba_jit.runtime import system

VERSION = f"{llvmlite.__version__} {llvm.llvm_version_info}"

_idle_machines: dict[Target, list[Any]] = {}


@cache
def host_target() -> Target:
    """The processor that this process runs on."""
    if system.ARCHITECTURE == "arm64":  # LLVM knows few of Arm's features, and on macOS none.
        return arm_target(llvm.get_host_cpu_name(), system.arm_extensions(), sys.platform)
    return x86_target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), sys.platform)


class Job:
    """A module on its way to object code, in a context of its own, so that LLVM keeps nothing of it afterwards."""

    def __init__(self, text: str, target: Target) -> None:
        self._target = target
        owned = ExitStack()
        # Left to the garbage collector, the context might be freed first, and the module with it twice.
        self._free = weakref.finalize(self, owned.close)
        self._free.atexit = False
        self.module = owned.enter_context(llvm.parse_assembly(text, owned.enter_context(llvm.create_context())))
        self.module.verify()
        with _machine(target) as machine:
            _optimize(self.module, machine, target)
        self._problem = ffi.OutputString()
        self._buffer: Any = None

    def generate(self) -> None:
        """Most of the work, in a single native call. Several threads can do it at once, each for its own job."""
        # llvmlite puts one lock around all its functions. This one needs none, as it shares no context or machine.
        locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
        with _machine(self._target) as machine:
            self._buffer = getattr(locked, "_cfn", locked)(machine, self.module, True, self._problem)

    def object_code(self) -> bytes:
        """Once, after `generate`."""
        self._free()
        if not (buffer := self._buffer):
            raise RuntimeError(str(self._problem))
        try:
            return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        finally:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(text: str, target: Target) -> str:
    """The instructions that a module compiles to, for reading. Comments mark the loops and the spills."""
    job = Job(text, target)
    with _machine(target) as machine:
        machine.set_asm_verbosity(True)
        return str(machine.emit_assembly(job.module))


@contextmanager
def _machine(target: Target) -> Iterator[Any]:
    idle = _idle_machines.setdefault(target, [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target)
    yield machine
    idle.append(machine)


def _optimize(module: Any, machine: Any, target: Target) -> None:
    module.data_layout = str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    with llvm.create_pass_builder(machine, options) as builder, llvm.create_new_module_pass_manager() as passes:
        # Kernels come vectorized and unrolled, and the code generator hoists what is invariant in a loop.
        passes.add_sroa_pass()
        if target.is_arm:  # On x86 it takes an eighth of the time, and no kernel is faster for it.
            passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


def _new_machine(target: Target) -> Any:
    architecture = llvm.Target.from_triple(target.triple)
    # Kernels seldom divide, so a second, faster path for small numbers would only take time to compile.
    features = target.features if target.is_arm else f"{target.features},-idivq-to-divl".lstrip(",")
    return architecture.create_target_machine(target.cpu, features, opt=2, reloc="pic", codemodel="small")


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
