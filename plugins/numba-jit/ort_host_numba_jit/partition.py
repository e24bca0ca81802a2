"""A compiled partition: finds or compiles the variant for each call, and runs it."""

from __future__ import annotations

import pickle
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy import ndarray

from ort_host.sdk import (
    Allocator,
    Array,
    Fail,
    GraphViewer,
    InvalidArgument,
    SavedPartition,
    SessionContext,
    current_run,
    delay_forks,
    is_interruption,
)
from ort_host_numba_jit.runtime.sizes import Deciding, SizeProgram, count_nonzero, describe
from ort_host_numba_jit.runtime.store import Store
from ort_host_numba_jit.runtime.variant import PROVIDER, Call, Destinations, NotFinite, Unsupported, Variant

if TYPE_CHECKING:
    from ort_host_numba_jit.compiler import Compiler
    from ort_host_numba_jit.ir.target import Target

_MOST_VARIANTS = 48
_MOST_CACHED_CALLS = 128

_kind = attrgetter("ndim", "dtype")
_is_contiguous = attrgetter("flags.c_contiguous")
_clock = count()


@dataclass(slots=True, eq=False)
class _Entry:
    """Without a variant, it stands for the calls whose lowering would fail as one did."""

    signature: Hashable
    guards: SizeProgram
    variant: Variant | None
    last_use: int = 0


_Match: TypeAlias = tuple[_Entry, Call, bool]
"""With whether all inputs are contiguous."""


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
        self._deciding = deciding
        self._store = store
        self._context = context
        self._allocator = allocator
        self._target = target
        self._entries: Sequence[_Entry] = ()
        """The newest first. It is replaced, never changed, so that a call can search it without the lock."""
        self._matches: dict[Hashable, _Match] = {}
        self._has_light_calls = False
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
            _Entry(signature, executable.sizes, Variant(executable, partition._store))
            for signature, executable in executables
        ]
        return partition

    def save(self) -> SavedPartition | None:
        with delay_forks(), self._compiling:
            if self._store.functions:
                return None
            executables = [(entry.signature, entry.variant.executable) for entry in self._entries if entry.variant]
            data = pickle.dumps((self._deciding, executables, self._store.recipes, self._store.spares))
            return SavedPartition(data, self._store.for_saving())

    def run(self, *inputs: Array, destinations: Destinations = None) -> Sequence[Any]:
        if (key := self._form(inputs)) is None:
            return self._fall_back("a value whose type was unknown is no tensor")(*inputs)
        try:
            entry, call, is_contiguous = self._matches.get(key) or self._find_match(key, inputs)
            entry.last_use = next(_clock)
            arrays = inputs if is_contiguous else [*map(np.ascontiguousarray, inputs)]
            return call.run(arrays, self._allocator, current_run(), destinations)
        except (_Declined, OverflowError) as error:
            _raise_if_interrupted(error)
            reason = "its sizes are out of range"
        except NotFinite as error:
            reason = str(error)
        except Unsupported as error:
            reason, entry.variant = str(error), None
        return self._fall_back(reason)(*inputs)

    def repeat(self, *inputs: Any) -> list[Array] | None:
        if self._has_light_calls and (match := self._matches.get(self._form(inputs))):
            entry, call, is_contiguous = match
            if call.is_light and is_contiguous:
                entry.last_use = next(_clock)
                return call.run_lightly(inputs)
        return None

    def _form(self, inputs: Sequence[Any]) -> Hashable | None:
        """What decides the variant and its table."""
        form: list[Hashable] = []
        for array in inputs:
            if not isinstance(array, ndarray):
                return None
            form += array.shape, array.dtype, array.flags.c_contiguous
        known, counted = self._deciding
        for position in known:
            form.append(inputs[position].tobytes())
        for position in counted:
            form.append(count_nonzero(inputs[position]))
        return tuple(form)

    def _find_match(self, key: Hashable, inputs: Sequence[Array]) -> _Match:
        numbers = describe(inputs, self._deciding, self._context.threads)
        signature = (len(numbers), *map(_kind, inputs))
        if (found := self._search(signature, numbers)) is None:
            # A child could not finish what another thread began inside LLVM.
            with delay_forks(), self._compiling:
                if (found := self._search(signature, numbers)) is None:
                    self._add(self._compile(signature, inputs))
                    found = self._search(signature, numbers)
        assert found is not None, "a call passes the guards that it left itself"
        if self._fallback is not None:
            self._context.take_back(self._graph, PROVIDER)
        if len(self._matches) >= _MOST_CACHED_CALLS:
            self._matches.clear()
        self._has_light_calls |= found[1].is_light
        match = self._matches[key] = (*found, all(map(_is_contiguous, inputs)))
        return match

    def _search(self, signature: Hashable, numbers: Sequence[int]) -> tuple[_Entry, Call] | None:
        """Variants come first, because a lowering that failed early has left few guards."""
        entries = [entry for entry in self._entries if entry.signature == signature]
        for entry in entries:
            if (variant := entry.variant) and (call := variant.bind(numbers)):
                return entry, call
        for entry in entries:
            if not entry.variant and entry.guards(numbers) is not None:
                entry.last_use = next(_clock)
                raise _Declined
        return None

    def _add(self, entry: _Entry) -> None:
        """Makes room by dropping the least recently used, whose code is freed once no call is in it."""
        entry.last_use = next(_clock)
        entries = [entry, *self._entries]
        if len(entries) > _MOST_VARIANTS:
            stale = min(self._entries, key=attrgetter("last_use"))
            entries.remove(stale)
            if stale.variant:
                needed = {symbol for kept in entries if kept.variant for symbol in kept.variant.weights}
                self._store.forget(stale.variant.weights.keys() - needed)
            self._matches.clear()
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

    def _compile(self, signature: Hashable, inputs: Sequence[Array]) -> _Entry:
        try:
            from ort_host_numba_jit.compiler import Compiler

            self._compiler = self._compiler or Compiler(self._graph, self._target, self._store)
            variant = Variant(self._compiler.compile(inputs, self._context.threads), self._store)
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
        """The next call that has a variant finds no match, and so takes the partition back."""
        self._matches.clear()
        if self._fallback is None:
            with delay_forks(), self._compiling:
                self._fallback = self._fallback or self._context.fall_back(self._graph, PROVIDER, reason)
        return self._fallback


def _raise_if_interrupted(error: Exception) -> None:
    if is_interruption(error):
        raise error
