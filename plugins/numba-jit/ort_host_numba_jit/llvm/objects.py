"""Gives modules their object code: from memory, from the disk cache, or compiled on all threads."""

import threading
from collections.abc import Callable, Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import Protocol, Self

from ort_host.sdk import DiskCache, Record, is_interruption, package_digest
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.llvm import codegen
from ort_host_numba_jit.llvm.builder import Builder

_MOST_IN_MEMORY = 1024
_MOST_WAITING = 8


class Module(Record):
    """One kernel. `key` says everything that its code depends on, and is far cheaper to make than its text."""

    key: str
    write: Callable[[], str]


class Emitter(Protocol):
    """Its `repr` says everything that its code depends on."""

    def emit(self, k: Builder) -> None: ...


def module_of(emitter: Emitter, target: Target) -> Module:
    def write() -> str:
        k = Builder(target)
        emitter.emit(k)
        return k.function.module()

    return Module(f"{type(emitter).__module__} {emitter!r}", write)


_VERSION = f"{package_digest('ort_host_numba_jit')} {codegen.VERSION}"
_disk_cache = DiskCache("numba-jit")
_recent: dict[str, bytes] = {}


class Compilation:
    """Compiles modules in the background from the moment that they are requested, until the `with` block ends.

    Helpers only run the code generator. At every other call of LLVM they would wait 5 ms to get the GIL back.
    An executor of the standard library would refuse work once the main thread has ended.
    """

    def __init__(self, target: Target, threads: int = 1) -> None:
        self.target, self._threads = target, threads
        self._suffix = f" {target!r} {_VERSION}"
        self._objects: dict[str, bytes] = {}
        self._unfinished: dict[str, codegen.Job] = {}
        self._waiting: SimpleQueue[str | None] = SimpleQueue()
        self._done: SimpleQueue[tuple[str, BaseException | None]] = SimpleQueue()
        self._helpers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._take():
            pass
        for _number in range(self._threads):
            self._waiting.put(None)
        for helper in self._helpers:
            helper.join()

    def request(self, modules: Iterable[Module]) -> None:
        for module in modules:
            if module.key in self._objects or module.key in self._unfinished:
                continue
            if " at 0x" in module.key:
                raise TypeError(f"a kernel is cached by its key, which must not hold an address: {module.key}")
            if code := _recent.get(module.key + self._suffix) or _disk_cache.get(module.key + self._suffix):
                self._objects[module.key] = code
            else:
                self._start(module)

    def objects(self, modules: Sequence[Module]) -> list[bytes]:
        self.request(modules)
        self._catch_up(0)
        while self._unfinished:
            self._collect()
        if len(_recent) > _MOST_IN_MEMORY:
            _recent.clear()
        _recent.update({key + self._suffix: code for key, code in self._objects.items()})
        return [self._objects[module.key] for module in modules]

    def _start(self, module: Module) -> None:
        self._unfinished[module.key] = codegen.Job(module.write(), self.target)
        self._waiting.put(module.key)
        if len(self._helpers) < min(self._threads - 1, len(self._unfinished)):
            self._add_helper()
        self._catch_up(_MOST_WAITING)

    def _add_helper(self) -> None:
        helper = threading.Thread(target=self._help, name="ort-host-compiler", daemon=True)
        try:
            helper.start()
            self._helpers.append(helper)
        except RuntimeError as error:  # No more threads can start.
            if is_interruption(error):
                raise

    def _help(self) -> None:
        while key := self._waiting.get():
            self._generate(key)

    def _catch_up(self, most_waiting: int) -> None:
        while True:
            while not self._done.empty():
                self._collect()
            if self._waiting.qsize() <= most_waiting or not (key := self._take()):
                return
            self._generate(key)

    def _take(self) -> str | None:
        try:
            return self._waiting.get_nowait()
        except Empty:
            return None

    def _generate(self, key: str) -> None:
        try:
            self._unfinished[key].generate()
        except BaseException as error:
            self._done.put((key, error))
        else:
            self._done.put((key, None))

    def _collect(self) -> None:
        key, error = self._done.get()
        job = self._unfinished.pop(key)
        if error:
            raise error
        self._objects[key] = job.object_code()
        _disk_cache.put(key + self._suffix, self._objects[key])
