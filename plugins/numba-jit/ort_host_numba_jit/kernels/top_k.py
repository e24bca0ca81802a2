"""Selection through a heap of the best elements so far, whose root is the worst of them."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.steps import TopK
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.heaps import POSITION_BITS, POSITION_MASK, Entry, Heap, is_larger, ordered, packed
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, each_set_bit
from ort_host_numba_jit.llvm import Builder, Index, Value

_CYCLES_PER_CHOICE = 300


@emits(TopK)
class TopKKernel:
    """A unit is a row. An entry of the heap is a key and a position, in one word if they fit. The smaller is better."""

    def __init__(self, step: TopK, a: Arguments) -> None:
        (*rows, length), count = step.source.shape, step.values.shape[-1]
        a.divide(rows, product(rows) * (length + _CYCLES_PER_CHOICE * count))
        self.length, self.count, self.largest = a.argument(length), a.argument(count), step.largest
        self.source, self.values, self.out = map(a.tensor, (step.source, step.values, step.positions))
        dtype = self.source.dtype
        self.key_type = np.dtype(f"i{dtype.itemsize}") if dtype.kind == "f" else dtype
        self.is_packed = dtype.itemsize <= 4 and length < 2**POSITION_BITS
        keys = [] if self.is_packed else [a.local(self.key_type, count + 1)]
        self.heap = Heap([*keys, a.local(np.int64, count + 1)])

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        row, stride, lanes = self.source.at(unit), self.source.strides[-1], k.target.lanes
        with k.loop(self.count) as place:
            self.heap[place] = self._entry(k.constant(int(np.iinfo(self.key_type).max), self.key_type), self.length)
        self.heap.end_at(k, self.count)
        with k.loop(0, self.length, lanes) as start:
            # A bit for each lane that may be better than the root. Most vectors have none.
            hopeful = k.variable((1 << k.minimum(self.length - start, lanes)) - 1)
            with k.when((start >= self.count) & (start + lanes <= self.length)):
                hopeful.value = (self._key(k, Strip(k, start, lanes).load(row, stride)) < self._root()[0]).bits()
            with each_set_bit(k, hopeful.value) as lane:
                position = start + lane
                entry = self._entry(self._key(k, row[position * stride]), position)
                with k.when(is_larger(self.heap[0], entry)):
                    self.heap.replace(k, 0, entry, self.count)
        with k.loop(self.count) as taken:
            last, position = self.count - 1 - taken, self._root()[1]
            self.out.at([*unit, last]).store(position)
            self.values.at([*unit, last]).store(row[position * stride])
            self.heap.drop_root(k, last)

    def _key(self, k: Builder, x: Value) -> Value:
        x = ordered(k, x) if x.dtype.kind == "f" else x
        return ~x if self.largest else x

    def _entry(self, key: Value, position: Value) -> Entry:
        return packed(key, position) if self.is_packed else [key, position]

    def _root(self) -> list[Value]:
        """Its key and its position."""
        if not self.is_packed:
            return self.heap[0]
        [word] = self.heap[0]
        return [(word >> POSITION_BITS).astype(self.key_type), word & POSITION_MASK]
