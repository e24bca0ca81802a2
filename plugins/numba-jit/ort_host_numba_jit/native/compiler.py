"""From a kernel's description to the address of its machine code, through the disk cache."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import llvmlite
import llvmlite.binding as llvm

from ort_host.sdk import DiskCache
from ort_host_numba_jit.native.builder import Builder
from ort_host_numba_jit.native.function import SYMBOL
from ort_host_numba_jit.native.target import Target


class Kernel(Protocol):
    """A frozen dataclass whose `repr` says everything that its code depends on."""

    def emit(self, k: Builder) -> None: ...


def _source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Read on import, so that an upgrade under a running process cannot file old code under the new version.
_VERSION = f"{_source_hash()} {llvmlite.__version__} {llvm.llvm_version_info}"
_disk_cache = DiskCache("numba-jit")
_addresses: dict[str, int] = {}
_library_numbers = count()

# A fork waits for the compiler, because a child could not finish what another thread began inside LLVM.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(kernel: Kernel, target: Target) -> int:
    """The address of a kernel's function, valid until the process ends. This processor must be able to run `target`."""
    key = f"{type(kernel).__module__} {kernel!r} {target!r} {_VERSION}"
    if key not in _addresses:
        with _lock:
            if key not in _addresses:
                _addresses[key] = _load_uncached(kernel, target, key)
    return _addresses[key]


def _load_uncached(kernel: Kernel, target: Target, key: str) -> int:
    if " at 0x" in key:
        raise TypeError(f"a kernel is cached by its repr, which must not hold an address: {kernel!r}")
    if code := _disk_cache.get(key):
        return link(code)
    code = object_code(kernel, target)
    address = link(code)
    _disk_cache.put(key, code)
    return address


def object_code(kernel: Kernel, target: Target) -> bytes:
    """Compile a kernel for any target, without the cache."""
    with _optimized_module(kernel, target) as module:
        return bytes(_machine(target).emit_object(module))


def assembly(kernel: Kernel, target: Target) -> str:
    """The instructions that a kernel compiles to, for reading."""
    with _optimized_module(kernel, target) as module:
        return str(_machine(target).emit_assembly(module))


def link(code: bytes, symbol: str = SYMBOL) -> int:
    """Load object code for good and give the address of `symbol`. Raises RuntimeError if it needs an unknown one."""
    with _lock:
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
        linked = library.link(_linker(), f"library{next(_library_numbers)}")
        linked.detach()  # daemon threads may still be running the code while the interpreter exits
        return int(linked[symbol])


@contextmanager
def _optimized_module(kernel: Kernel, target: Target) -> Iterator[Any]:
    """A module in a context of its own, so that LLVM keeps nothing of it afterwards."""
    k = Builder(target)
    kernel.emit(k)
    with _lock, llvm.create_context() as context, llvm.parse_assembly(k.function.module(), context) as module:
        module.verify()
        _optimize(module, _machine(target))
        yield module


def _optimize(module: Any, machine: Any) -> None:
    module.data_layout = str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    with llvm.create_pass_builder(machine, options) as builder, llvm.create_new_module_pass_manager() as passes:
        # Kernels come vectorized and unrolled, and the code generator hoists what is invariant in a loop.
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
