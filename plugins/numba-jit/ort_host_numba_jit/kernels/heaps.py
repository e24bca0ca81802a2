"""A heap in a thread's local memory. An entry is one word or two, compared in turn. The root is the largest."""

from collections.abc import Sequence

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

POSITION_BITS = 31
POSITION_MASK = 2**POSITION_BITS - 1

Entry = list[Value]


class Heap(Record):
    """Each of `words` has room for one entry more than the heap."""

    words: Sequence[Pointer]

    def __getitem__(self, place: Index) -> Entry:
        return [words[place] for words in self.words]

    def __setitem__(self, place: Index, entry: Entry) -> None:
        for words, word in zip(self.words, entry, strict=True):
            words[place] = word

    def end_at(self, k: Builder, size: Value) -> None:
        """The least of all entries follows the heap, so that every child has a sibling."""
        self[size] = [k.constant(int(np.iinfo(words.dtype).min), words.dtype) for words in self.words]

    def replace(self, k: Builder, place: Index, entry: Entry, size: Value) -> None:
        """Puts an entry in the place of another, and lets it sink."""
        hole, child = k.variable(place), k.variable(2 * place + 1)
        with k.loop_while(lambda: child.value < size):
            larger = child.value + is_larger(self[child.value + 1], self[child.value]).astype(np.int64)
            with k.when(is_larger(self[larger], entry)):
                self[hole.value] = self[larger]
                hole.value, child.value = larger, 2 * larger + 1
            with k.otherwise():
                child.value = size
        self[hole.value] = entry

    def drop_root(self, k: Builder, new_size: Value) -> None:
        last = self[new_size]
        self.end_at(k, new_size)
        self.replace(k, 0, last, new_size)


def is_larger(a: Entry, b: Entry) -> Value:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | ((a[0] >= b[0]) & (a[1] > b[1]))


def packed(key: Value, position: Value) -> Entry:
    """A key of at most 32 bits and a position, in one word."""
    return [key.astype(np.int64) << POSITION_BITS | position]


def ordered(k: Builder, x: Value) -> Value:
    """Integers in the order of these floats. Both zeros are equal, and NaN is largest."""
    bits = abs(x).bitcast(f"i{x.dtype.itemsize}")
    return k.where(x < 0, -bits, bits)
