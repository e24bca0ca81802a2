"""The loop over time of a dynamically quantized LSTM."""

from collections.abc import Callable

import numpy as np

from ort_host_numba_jit.ir.arithmetic import round_up
from ort_host_numba_jit.ir.steps import IntegerRecurrence
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.cells import HIDDEN, Stage
from ort_host_numba_jit.kernels.integer_tiles import codes_for
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, strip_mine
from ort_host_numba_jit.kernels.recurrence import Piece, RecurrenceKernel
from ort_host_numba_jit.kernels.rounding import encode
from ort_host_numba_jit.llvm import Builder, Pointer, Value
from ort_host_numba_jit.llvm.builder import CACHE_LINE


@emits(IntegerRecurrence)
class IntegerRecurrenceKernel(RecurrenceKernel):
    """Each part quantizes all the hidden states for itself, which costs less than waiting for another."""

    def __init__(self, step: IntegerRecurrence, a: Arguments) -> None:
        super().__init__(step, a)
        self.columns = [*map(a.tensor, (step.scales, step.zero_points, step.column_sums))]
        self.dot, self.pitch = step.tile.dot, round_up(self.size, CACHE_LINE)
        self.codes, self.row_sums = a.local(self.dot.codes, self.chunk * self.pitch), a.stack(np.int32, self.chunk)
        self.scale, self.zero_point = a.stack(np.float32, 1), a.stack(np.int32, 1)

    def _multiply(self, k: Builder, stage: Stage, piece: Piece) -> None:
        scale, zero_point = self._range(k, piece)
        self.scale.store(scale)
        self.zero_point.store(zero_point.astype(np.int32) + self.dot.offset_of(zero_point.dtype))
        with k.loop(*piece.sequences) as sequence:
            total = k.variable(k.constant(0, np.int32, k.target.lanes))

            def quantize(strip: Strip, hidden: Value) -> None:
                codes = encode(k, hidden / scale, zero_point)
                strip.whole.store(self._row(stage, piece, sequence), codes_for(self.dot, codes))
                total.value += strip.only(codes.astype(np.int32) - zero_point.astype(np.int32), 0)

            self._visit(k, piece, sequence, quantize)
            self.row_sums[sequence - piece.sequences[0]] = total.value.sum()
        super()._multiply(k, stage, piece)

    def _range(self, k: Builder, piece: Piece) -> tuple[Value, Value]:
        """The scale and the zero point, as DynamicQuantizeLinear chooses them."""
        lows, highs = (k.variable(k.constant(0, np.float32, k.target.lanes)) for _ in range(2))

        def compare(strip: Strip, hidden: Value) -> None:
            lows.value, highs.value = k.minimum(lows.value, hidden), k.maximum(highs.value, hidden)

        with k.loop(*piece.sequences) as sequence:
            self._visit(k, piece, sequence, compare)
        low, high = lows.value.reduce(k.minimum), highs.value.max()
        scale = k.where(low == high, 1, (high - low) / 255)
        return scale, encode(k, -low / scale, k.constant(0, np.uint8))

    def _visit(self, k: Builder, piece: Piece, sequence: Value, see: Callable[[Strip, Value], None]) -> None:
        row = self._state(piece, HIDDEN, sequence, is_new=False)
        strip_mine(k, 0, self.size, lambda strip: see(strip, strip.load(row)))

    def _row(self, stage: Stage, piece: Piece, sequence: Value) -> Pointer:
        return self.codes + (sequence - piece.sequences[0]) * self.pitch

    def _memory(self, strip: Strip, piece: Piece, sequence: Value, gate: int) -> Value:
        scales, zero_points, column_sums = (strip.load(each.at([piece.direction, gate])) for each in self.columns)
        sums = super()._memory(strip, piece, sequence, gate) - self.zero_point.load() * column_sums
        sums -= zero_points * self.row_sums[sequence - piece.sequences[0]]
        return sums.astype(np.float32) * (self.scale.load() * scales)
