"""Finds the elements that are not zero, or that are distinct. Each is one unit, since a result follows the last."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.steps import Distinct, Locate
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.heaps import Heap, ordered
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, each_set_bit, strip_mine
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

_CYCLES_PER_ELEMENT = 300
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_FREE = -1


@emits(Locate)
class LocateKernel:
    def __init__(self, step: Locate, a: Arguments) -> None:
        a.divide([], step.source.size + 3 * step.places.size)
        *rows, columns = step.source.shape
        self.rows, self.columns, self.count = a.sizes(rows), a.row_length(columns), a.argument(step.places.shape[1])
        self.places, self.source = a.tensor(step.places), a.tensor(step.source)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        found = k.variable(0)
        with k.loops(self.rows) as row:

            def look(strip: Strip) -> None:
                marks = strip.load(self.source.at(row), self.source.strides[-1]).astype(bool)
                # Another thread may have changed the input since it was counted.
                with each_set_bit(k, marks.bits()) as lane, k.when(found.value < self.count):
                    for axis, place in enumerate([*row, strip.column + lane]):
                        self.places.at([axis, found.value]).store(place)
                    found.value += 1

            strip_mine(k, 0, self.columns, look)


@emits(Distinct)
class DistinctKernel:
    """Numbers the values through a hash table that is at most half full, and then sorts only the distinct ones."""

    def __init__(self, step: Distinct, a: Arguments) -> None:
        a.divide([], _CYCLES_PER_ELEMENT * step.source.size)
        self.size, self.sorts, self.source = a.argument(step.source.size), step.sorts, a.tensor(step.source)
        self.values, self.firsts, self.inverse, self.counts, self.length, self.spare = (
            a.tensor(view).start for view in step.writes
        )

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        keys, numbers, table = (self.spare + part * (self.size + 1) for part in range(3))
        slots, length = 2 * self.size + 1, k.variable(0)
        with k.loop(slots) as slot:
            table[slot] = _FREE
        with k.loop(self.size) as place:
            key = _key(k, self.source.at([place]).load())
            probe = k.variable(_slot(key, slots))
            with k.loop_while(lambda: _is_taken(k, table[probe.value], keys, key)):
                probe.value = k.where(probe.value + 1 < slots, probe.value + 1, 0)
            with k.when(table[probe.value] == _FREE):
                new = length.value
                table[probe.value], keys[new], numbers[new], self.firsts[new] = new, key, new, place
                length.value = new + 1
            self.inverse[place] = table[probe.value]
        self.length[0] = length.value
        if self.sorts:
            self._sort(k, Heap([keys, numbers]), table, length.value)
        with k.loop(length.value) as number:
            self.values[number], self.counts[number] = self.source.at([self.firsts[number]]).load(), 0
        with k.loop(self.size) as place:
            self.counts[self.inverse[place]] += 1

    def _sort(self, k: Builder, heap: Heap, ranks: Pointer, length: Value) -> None:
        heap.end_at(k, length)
        with k.loop(length) as done:
            place = length - 1 - done
            self.counts[place] = self.firsts[place]
            heap.replace(k, place, heap[place], length)
        with k.loop(length) as taken:
            last, number = length - 1 - taken, heap[0][1]
            ranks[number], self.firsts[last] = last, self.counts[number]
            heap.drop_root(k, last)
        with k.loop(self.size) as place:
            self.inverse[place] = ranks[self.inverse[place]]


def _key(k: Builder, x: Value) -> Value:
    """An int64 that orders as the values do."""
    if x.dtype.kind == "f":
        return k.where(x != x, np.iinfo(np.int64).max, ordered(k, x).astype(np.int64))
    return x.astype(np.int64) ^ np.iinfo(np.int64).min if x.dtype == np.uint64 else x.astype(np.int64)


def _slot(key: Value, slots: Value) -> Value:
    """Two rounds, since one would leave the multiples of some numbers in a few slots."""
    mixed = key.astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ mixed >> 32) * _GOLDEN_RATIO
    return ((mixed >> 32) * slots.astype(np.uint64) >> 32).astype(np.int64)


def _is_taken(k: Builder, number: Value, keys: Pointer, key: Value) -> Value:
    """By another key."""
    is_taken: Value = (number != _FREE) & (keys[k.maximum(number, 0)] != key)
    return is_taken
