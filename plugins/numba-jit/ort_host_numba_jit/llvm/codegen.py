"""From the text of an LLVM module to object code. This is the only module that imports llvmlite."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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


def object_code(text: str, target: Target) -> bytes:
    """Several threads can compile at once."""
    with _optimized(text, target) as (module, machine), ffi.OutputString() as problem:
        # llvmlite puts one lock around all its functions. This one needs none, as it shares no context or machine.
        locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
        buffer = getattr(locked, "_cfn", locked)(machine, module, True, problem)
        if not buffer:
            raise RuntimeError(str(problem))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(text: str, target: Target) -> str:
    """The instructions that a module compiles to, for reading. Comments mark the loops and the spills."""
    with _optimized(text, target) as (module, machine):
        machine.set_asm_verbosity(True)
        return str(machine.emit_assembly(module))


@contextmanager
def _optimized(text: str, target: Target) -> Iterator[tuple[Any, Any]]:
    """A module in a context of its own, so that LLVM keeps nothing of it afterwards, and a machine to compile it."""
    idle = _idle_machines.setdefault(target, [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        _optimize(module, machine, target)
        yield module, machine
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
