"""The loop over time of a recurrent layer."""

from typing import ClassVar

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import ceil_div
from ort_host_numba_jit.ir.formulas import Formula
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.tiles import IntegerTile, Tile
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.runtime.abi import LINE_WORDS


class Cell(Record):
    """A plain RNN. `variant` is the one switch that each of the others has."""

    activations: tuple[Formula, ...]
    clip: float | None
    variant: bool
    gates: int
    carried: int
    """How many states pass from one time step to the next."""

    states: ClassVar[int] = 1

    @property
    def products(self) -> int:
        """How many a time step makes, one after the other."""
        return 1


class GruCell(Cell):
    """`variant` is linear_before_reset. Without it, the reset gate must be known before the last product."""

    states = 3

    @property
    def products(self) -> int:
        return 1 if self.variant else 2


class LstmCell(Cell):
    """`variant` is input_forget. As in ONNX Runtime, `clip` bounds what the gates are made from, and not the cell."""

    states = 2


class Recurrence(Step):
    """A unit is a direction, a chunk of the batch, and one of the `parts` of the hidden units.

    The parts go through time together. Any unit does a part that no other has claimed, so none waits for a thread that
    may never come.
    """

    TILES_PER_CHUNK: ClassVar[int] = 4
    MOST_PARTS: ClassVar[int] = 8

    out: View
    """[directions, batch, time, size]"""
    states: View
    """[2, states, directions, batch, size]. Both halves start with the initial states.

    Time steps write them in turn, and the last the first half.
    """
    inputs: View
    """[directions, batch, time, gates, size]"""
    weights: View
    """[directions, gates, panels, size, width]"""
    biases: View
    """[directions, 2, gates, size]"""
    peepholes: View | None
    lengths: View | None
    counters: View
    """Zeros of `counters_shape`. They count the parts that are done, and how often each has been claimed."""
    cell: Cell
    first_backward: int
    tile: Tile
    parts: Dim = 1

    @classmethod
    def counters_shape(cls, directions: Dim, batch: Dim, tile: Tile) -> list[Dim]:
        return [directions, ceil_div(batch, cls.TILES_PER_CHUNK * tile.rows), 1 + cls.MOST_PARTS, LINE_WORDS]

    @property
    def reads(self) -> list[View]:
        optional = filter(None, [self.peepholes, self.lengths])
        return [self.states, self.inputs, self.weights, self.biases, *optional, self.counters]

    @property
    def writes(self) -> list[View]:
        return [self.out, self.states]

    @property
    def cycles_per_time_step(self) -> Dim:
        _, batch, _, size = self.out.shape
        return (batch + 3) * self.cell.gates * self.weights.shape[2] * self.tile.width * size // 16


class IntegerRecurrence(Recurrence, kw_only=True):
    """An LSTM with 8-bit weights. Before each product, a chunk's hidden states are quantized by their own range.

    The further views are [directions, gates, size]. Their integers count from the tile's `shift`.
    """

    tile: IntegerTile
    scales: View
    zero_points: View
    column_sums: View

    @property
    def reads(self) -> list[View]:
        return [*super().reads, self.scales, self.zero_points, self.column_sums]

    @property
    def cycles_per_time_step(self) -> Dim:
        return super().cycles_per_time_step // 2
