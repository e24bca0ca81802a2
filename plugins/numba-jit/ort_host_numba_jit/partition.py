"""A compiled partition: finds or compiles the variant for each call, and runs it."""

from __future__ import annotations

import pickle
import threading
import warnings
from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from ort_host.sdk import (
    Allocator,
    Array,
    Fail,
    GraphViewer,
    InvalidArgument,
    Record,
    Run,
    SavedPartition,
    SessionContext,
    collecting_rarely,
    current_run,
    delay_forks,
    is_interruption,
)
from ort_host_numba_jit.runtime import pool
from ort_host_numba_jit.runtime.repeating import Again, never, repetition
from ort_host_numba_jit.runtime.sizes import (
    MOST_KNOWN_ELEMENTS,
    Deciding,
    Signature,
    SizeProgram,
    describe,
    signature_of,
)
from ort_host_numba_jit.runtime.store import Store
from ort_host_numba_jit.runtime.variant import PROVIDER, Call, Destinations, NotFinite, Unsupported, Variant

if TYPE_CHECKING:
    from ort_host_numba_jit.compiler import Compiler
    from ort_host_numba_jit.ir.target import Target

_MOST_VARIANTS = 48

_PLAIN_RUN = Run()
_clock = count()


class _Entry(Record, eq=False, frozen=False):
    """Without a variant, it stands for the calls whose lowering would fail as one did."""

    signature: Signature
    guards: SizeProgram
    variant: Variant | None
    last_use: int = 0
    call: Call | None = None
    """The last one."""
    again: Again | None = None
    """For that call, once it has come a second time."""


class _Declined(Exception):
    """The next provider takes this call, as it has taken one like it."""


class Partition:
    def __init__(
        self,
        graph: Callable[[], GraphViewer],
        deciding: Deciding,
        store: Store,
        context: SessionContext,
        allocator: Allocator,
        target: Target | None,
    ) -> None:
        self._read_graph = graph
        self._deciding, self._deciders = deciding, [*deciding.known, *deciding.counted]
        self._store = store
        self._context, self._threads = context, context.threads
        self._allocator = allocator
        self._target = target
        self._entries: Sequence[_Entry] = ()
        """The oldest first, so that a call keeps its variant. It is replaced, never changed, and so needs no lock."""
        self._again: Again = never
        self._has_given_up = False
        self._fallback: Callable[..., Sequence[Any]] | None = None
        self._graph_once_read: GraphViewer | None = None
        self._compiler: Compiler | None = None
        self._compiling = threading.RLock()

    @classmethod
    def load(
        cls, saved: SavedPartition, graph: Callable[[], GraphViewer], context: SessionContext, allocator: Allocator
    ) -> Partition:
        """The host hands back only what this very code has saved, on a processor of the same kind."""
        deciding, executables, recipes, spares = pickle.loads(saved.data)
        partition = cls(graph, deciding, Store(dict(saved.arrays), recipes, spares=spares), context, allocator, None)
        partition._entries = [
            _Entry(executable.signature, executable.sizes, Variant(executable, partition._store))
            for executable in executables
        ]
        return partition

    def save(self) -> SavedPartition | None:
        with delay_forks(), self._compiling:
            if self._store.functions:
                return None
            executables = [entry.variant.executable for entry in self._entries if entry.variant]
            data = pickle.dumps((self._deciding, executables, self._store.recipes, self._store.spares))
            return SavedPartition(data, self._store.for_saving())

    def run(self, *inputs: Array, destinations: Destinations = None) -> Sequence[Any]:
        arrays, call, run = inputs, None, current_run()
        is_plain = not (destinations or run.profiler or self._has_given_up)
        if is_plain and (outputs := self._again(inputs, pool.workers.board)):
            return outputs
        try:
            if (call := self._find(inputs)) is None:
                if not all(isinstance(array, ndarray) for array in inputs):
                    return self._fall_back("a value whose type was unknown is no tensor")(*inputs)
                arrays = tuple(np.asarray(array, order="C") for array in inputs)
                call = self._find(arrays) or self._find_or_compile(arrays)
            if self._has_given_up:
                self._has_given_up = False
                self._context.take_back(self._graph, PROVIDER)
            return call.run(arrays, self._allocator, run, destinations)
        except (_Declined, OverflowError) as error:
            _raise_if_interrupted(error)
            reason = "its sizes are out of range"
        except NotFinite as error:
            reason = str(error)
        except Unsupported as error:
            reason = str(error)
            for entry in self._entries:
                if call and entry.variant is call.variant:
                    entry.variant = entry.call = entry.again = None
        return self._fall_back(reason)(*inputs)

    def repeat(self, *inputs: Any) -> list[Array] | None:
        """The guards hold the sizes that the graph fixes. A user's function must not be called twice for one error."""
        if self._has_given_up:
            return None
        try:
            if outputs := self._again(inputs, pool.workers.board):
                return outputs
            if not self._store.functions and (call := self._find(inputs)):
                return call.run(inputs, self._allocator, _PLAIN_RUN, None)
        except Exception as error:
            _raise_if_interrupted(error)
        return None

    def _find(self, inputs: tuple[Any, ...]) -> Call | None:
        deciding = []
        if self._deciders:
            if not all(isinstance(inputs[position], ndarray) for position in self._deciders):
                return None
            deciding = self._deciding.numbers(inputs)
        for entry in self._entries:
            if (variant := entry.variant) and (call := variant.bind(inputs, self._threads, deciding, entry.call)):
                if call is entry.call:
                    self._again = entry.again = entry.again or self._repetition(call, inputs)
                else:
                    entry.call, entry.again = call, None
                entry.last_use = next(_clock)
                return call
        return None

    def _repetition(self, call: Call, inputs: tuple[Array, ...]) -> Again:
        deciders = self._deciders
        if not call.is_small or self._store.functions or any(inputs[p].size > MOST_KNOWN_ELEMENTS for p in deciders):
            return never
        # Copies, since the caller may have changed an input after `call` was found.
        own = tuple(np.array(array) if position in deciders else array for position, array in enumerate(inputs))
        is_unchanged = call.variant.bind(own, self._threads, self._deciding.numbers(own), call) is call
        return repetition(call, own, deciders) if is_unchanged else never

    def _find_or_compile(self, inputs: tuple[Array, ...]) -> Call:
        deciding = self._deciding.numbers(inputs)
        signature, numbers = signature_of(inputs, deciding), describe(inputs, self._threads, deciding)
        self._raise_if_declined(signature, numbers)
        # A child could not finish what another thread began inside LLVM.
        with delay_forks(), self._compiling:
            if (call := self._find(inputs)) is None:
                self._raise_if_declined(signature, numbers)
                self._add(self._compile(signature, inputs))
                if (call := self._find(inputs)) is None:
                    self._raise_if_declined(signature, numbers)
        assert call is not None, "a call passes the guards that it left itself"
        return call

    def _raise_if_declined(self, signature: Signature, numbers: Sequence[int]) -> None:
        """Only for a call that no variant serves, because a lowering that failed early has left few guards."""
        for entry in self._entries:
            if not entry.variant and entry.signature == signature and entry.guards(numbers) is not None:
                entry.last_use = next(_clock)
                raise _Declined

    def _add(self, entry: _Entry) -> None:
        """Makes room by dropping the least recently used, whose code is freed once no call is in it."""
        entry.last_use = next(_clock)
        entries = [*self._entries, entry]
        if len(entries) > _MOST_VARIANTS:
            # `_again` notes no use, so its entry counts as the latest.
            stale = min(self._entries, key=lambda old: (old.again is self._again is not never, old.last_use))
            entries.remove(stale)
            if stale.variant:
                needed = {symbol for kept in entries if kept.variant for symbol in kept.variant.weights}
                self._store.forget(stale.variant.weights.keys() - needed)
        self._entries = entries

    @property
    def _graph(self) -> GraphViewer:
        """A process that only runs saved variants reads no graph, and imports no stage of the compiler."""
        with delay_forks(), self._compiling:
            if self._graph_once_read is None:
                from ort_host_numba_jit.frontend.weights import release_constant

                graph = self._read_graph()
                for constant in self._store.recipes:
                    release_constant(graph, self._store, constant)
                self._graph_once_read = graph
            return self._graph_once_read

    @collecting_rarely()
    def _compile(self, signature: Signature, inputs: Sequence[Array]) -> _Entry:
        try:
            from ort_host_numba_jit.compiler import Compiler

            self._compiler = self._compiler or Compiler(self._graph, self._target, self._store)
            variant = Variant(self._compiler.compile(inputs, self._threads), self._store)
        except MemoryError:
            raise
        except Exception as error:
            _raise_if_interrupted(error)
            return _Entry(signature, self._decline(inputs, error), None)
        self._context.note_compiled()
        return _Entry(signature, variant.executable.sizes, variant)

    def _decline(self, inputs: Sequence[Array], error: Exception) -> SizeProgram:
        # If the call itself is wrong, the next provider raises the error that names the cause, and nothing changes.
        providers = self._context.providers
        (self._fallback or self._context.build(self._graph, providers[providers.index(PROVIDER) + 1 :]))(*inputs)
        where = "".join(f"{note}: " for note in getattr(error, "__notes__", ()))
        if isinstance(error, Unsupported | Fail | InvalidArgument):
            self._fall_back(f"{where}{error}")
        else:
            self._fall_back(f"{where}{error!r}")
            self._context.logger.debug("%s could not compile %s", PROVIDER, self._graph.name, exc_info=error)
            warnings.warn(
                f"{PROVIDER} has a bug, and the model runs slower for it: {where}{error!r}", RuntimeWarning, 1
            )
        return self._compiler.last_guards() if self._compiler else SizeProgram((), (), (), ())

    def _fall_back(self, reason: str) -> Callable[..., Sequence[Any]]:
        """The next call that has a variant takes the partition back."""
        if self._fallback is None:
            with delay_forks(), self._compiling:
                self._fallback = self._fallback or self._context.fall_back(self._graph, PROVIDER, reason)
        self._has_given_up = True
        return self._fallback


def _raise_if_interrupted(error: Exception) -> None:
    if is_interruption(error):
        raise error
