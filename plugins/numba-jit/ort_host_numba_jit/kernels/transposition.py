"""A map whose operands run in different directions."""

from collections.abc import Sequence

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.arithmetic import ceil_div
from ort_host_numba_jit.ir.steps import TransposingMap
from ort_host_numba_jit.ir.types import compute_type
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import minimum
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, strip_mine, write_row
from ort_host_numba_jit.kernels.maps import eighths_of_a_cycle
from ort_host_numba_jit.kernels.operands import Sink, Tensor
from ort_host_numba_jit.llvm import Builder, Index
from ort_host_numba_jit.llvm.objects import module_of

_SIDE = 64
_WORDS = 5


class _Routine(Record):
    """Its `args` are a block, the stride between its columns, its height and width, and where its rows go."""

    dtype: DType

    def emit(self, k: Builder) -> None:
        (address, stride, height, width, rows), lanes = (k.args[word] for word in range(_WORDS)), k.target.lanes
        block, out = k.pointer_at(address, self.dtype), k.pointer_at(rows, compute_type(self.dtype))
        with k.loop(0, width, lanes) as column:
            # Columns past the last repeat it.
            starts = [block + minimum(column + lane, width - 1) * stride for lane in range(lanes)]

            def move(strip: Strip) -> None:
                for number, vector in enumerate(k.transpose([strip.load(start) for start in starts])):
                    (out + (strip.column + number) * _SIDE + column).store(vector)

            strip_mine(k, 0, height, move)


@emits(TransposingMap)
class TransposingKernel:
    """A unit is a square block."""

    def __init__(self, step: TransposingMap, a: Arguments) -> None:
        out, views = step.result.out, step.result.views
        *batch, rows, columns = out.shape
        cycles = out.size * (6 + eighths_of_a_cycle(step.result.formula)) // 8
        a.divide([*batch, ceil_div(rows, _SIDE), ceil_div(columns, _SIDE)], cycles)
        self.rows, self.columns, self.sink = a.argument(rows), a.row_length(columns), a.sink(step.result)
        self.spares = [a.local(compute_type(view.dtype), _SIDE**2) if step.transposes(view) else None for view in views]
        self.routines = [
            a.table([module_of(_Routine(view.buffer.dtype), a.target)]) if step.transposes(view) else None
            for view in views
        ]

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        *batch, down, across = unit
        corner = [*batch, down * _SIDE, across * _SIDE]
        height, width = minimum(self.rows - corner[-2], _SIDE), minimum(self.columns - corner[-1], _SIDE)
        blocks = []
        for tensor, spare, routine in zip(self.sink.tensors, self.spares, self.routines, strict=True):
            start = tensor.at(corner)
            if spare and routine:
                k.call(routine[0], k.words(start.address(), tensor.strides[-1], height, width, spare.address()))
            blocks.append(Tensor(spare, (_SIDE, 1)) if spare else Tensor(start, tensor.strides[-2:]))
        with k.loop(height) as row:
            write_row(k, Sink(blocks[0], self.sink.epilogue.with_tensors(blocks[1:])), [row], 0, width)
