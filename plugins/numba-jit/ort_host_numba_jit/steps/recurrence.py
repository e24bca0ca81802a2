"""The loop over time of a recurrent layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ort_host.sdk import InvalidArgument
from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.native.atomics import LINE_WORDS, Atomic, relax
from ort_host_numba_jit.steps.cells import HIDDEN, Cell, Operands, Stage
from ort_host_numba_jit.steps.loops import Span, share, sweep, unravel
from ort_host_numba_jit.steps.step import Step
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, maximum, minimum
from ort_host_numba_jit.tensors.views import View

_TILES_PER_CHUNK = 4
_MOST_PARTS = 8
_CYCLES_PER_PART = 5000  # Threads that share a time step wait for each other after it.


def counters_shape(directions: int, batch: Dim, tile: Tile) -> list[Dim]:
    return [directions, ceil_div(batch, _TILES_PER_CHUNK * tile.rows), 1 + _MOST_PARTS, LINE_WORDS]


@dataclass(frozen=True)
class _Piece:
    """Some sequences and some panels of hidden units, in one direction, at the time step that is run as `number`."""

    direction: Dim
    sequences: tuple[Dim, Dim]
    panels: tuple[Dim, Dim]
    number: Value


@dataclass(frozen=True, eq=False)
class Recurrence(Step):
    """A unit is a direction, a chunk of the batch, and a part of the hidden units.

    The parts go through time together. Any unit does a part that no other has claimed, so none waits for a thread that
    may never come.
    """

    out: View
    """[directions, batch, time, size]"""
    states: View
    """[2, states, directions, batch, size]. Time steps write the two halves in turn, and the last the first half."""
    initial: View
    """The same buffer, both halves of which start with the initial states."""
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

    @property
    def writes(self) -> tuple[View, ...]:
        return self.out, self.states

    @property
    def units(self) -> Dim:
        return math.prod(self.counters.shape[:2]) * self.parts

    @property
    def cycles(self) -> Dim:
        directions, batch, steps, _ = self.out.shape
        return directions * steps * self._cycles_per_step(batch)

    @property
    def local_bytes(self) -> Dim:
        return 4 * self._chunk * self.cell.gates * self._padded

    @property
    def _chunk(self) -> int:
        return _TILES_PER_CHUNK * self.tile.rows

    @property
    def _padded(self) -> Dim:
        return self.weights.shape[2] * self.tile.width

    def _cycles_per_step(self, rows: Dim) -> Dim:
        return (rows + 3) * self.cell.gates * self._padded * self.out.shape[3] // 16

    def finish(self, target: Target, threads: int) -> Self:
        worthwhile = self._cycles_per_step(self.out.shape[1]) // (_CYCLES_PER_PART * len(self.cell.stages))
        most = minimum(worthwhile, min(_MOST_PARTS, self.weights.shape[2]))
        return replace(self, parts=maximum(minimum(threads // math.prod(self.counters.shape[:2]), most), 1))

    def emit(self, k: Builder, unit: Value) -> None:
        _, batch, steps, _ = self.out.shape
        direction, chunk, own = unravel(unit, [*self.counters.shape[:2], self.parts])
        sequences = chunk * self._chunk, minimum((chunk + 1) * self._chunk, batch)
        stages = self.cell.stages
        self._check_lengths(k)

        def advance(phase: Value, part: Value) -> None:
            piece = _Piece(direction, sequences, share(part, self.parts, self.weights.shape[2]), phase // len(stages))
            for number, stage in enumerate(stages):
                with k.when(phase % len(stages) == number):
                    self._multiply(k, stage, piece)
                    with k.loop(*sequences) as sequence:
                        self._update(k, stage, piece, sequence)

        _in_lockstep(k, self.counters.at([direction, chunk]), steps * len(stages), self.parts, own, advance)

    def error(self, status: int) -> Exception:
        return InvalidArgument("sequence_lens must be numbers from 0 to the length of X")

    def _check_lengths(self, k: Builder) -> None:
        if self.lengths:
            with k.loop(self.out.shape[1]) as sequence:
                length = self.lengths.at([sequence]).load().astype(np.int64)
                with k.when((length < 0) | (length > self.out.shape[2])):
                    k.fail(1)

    def _state(self, piece: _Piece, state: int, sequence: Dim, *, is_new: bool) -> Pointer:
        half = (self.out.shape[2] - piece.number + int(is_new)) & 1
        return self.states.at([half, state, piece.direction, sequence])

    def _sums(self, k: Builder, piece: _Piece, sequence: Dim, gate: Dim) -> Pointer:
        sums: Pointer = k.local(np.float32) + ((sequence - piece.sequences[0]) * self.cell.gates + gate) * self._padded
        return sums

    def _multiply(self, k: Builder, stage: Stage, piece: _Piece) -> None:
        tile, (first, last) = self.tile, piece.sequences
        # Every other time step goes through the weights backwards, and so begins with those that are still cached.
        backwards = (piece.number & 1) == 1
        with k.loop(stage.gates.start, stage.gates.stop) as gate, k.loop(*piece.panels) as panel:
            gate = k.where(backwards, stage.gates.start + stage.gates.stop - 1 - gate, gate)
            panel = k.where(backwards, sum(piece.panels) - 1 - panel, panel)
            with k.loop(first, last, tile.rows) as top:

                def multiply(lines: int) -> None:
                    sequences = [minimum(top + line, last - 1) for line in range(lines)]
                    rows = [self._state(piece, stage.source or HIDDEN, n, is_new=bool(stage.source)) for n in sequences]
                    weights = self.weights.at([piece.direction, gate, panel])
                    sums = tile.multiply(k, rows, [(self.out.shape[3], 1)], weights)
                    tile.store(
                        sums, self._sums(k, piece, top, gate) + panel * tile.width, self.cell.gates * self._padded
                    )

                tile.for_each_height(k, minimum(last - top, tile.rows), self.out.shape[1], multiply)

    def _update(self, k: Builder, stage: Stage, piece: _Piece, sequence: Value) -> None:
        *_, steps, size = self.out.shape
        is_backward = k.constant(self.first_backward, np.int64) <= piece.direction
        time = k.where(is_backward, steps - 1 - piece.number, piece.number)
        is_running = time < self.lengths.at([sequence]).load().astype(np.int64) if self.lengths else None

        def visit(span: Span) -> None:
            operands = self._operands(span, piece, sequence, time)
            for state, value in stage.compute(operands).items():
                kept = value if is_running is None else k.where(is_running, value, operands.old(state))
                span.store(self._state(piece, state, sequence, is_new=True), kept)
                if state == HIDDEN:
                    shown = value if is_running is None else k.where(is_running, value, 0)
                    span.store(self.out.at([piece.direction, sequence, time]), shown)

        start, stop = (panel * self.tile.width for panel in piece.panels)
        sweep(k, start, (stop if size % self.tile.width == 0 else minimum(stop, size)) - start, visit)

    def _operands(self, span: Span, piece: _Piece, sequence: Value, time: Value) -> Operands:
        def read(view: View, *index: Dim) -> Value:
            return span.load(view.at([piece.direction, *index]), view.strides[-1])

        peepholes = self.peepholes
        return Operands(
            span.k,
            inputs=lambda gate: read(self.inputs, sequence, time, gate) + read(self.biases, 0, gate),
            memory=lambda gate: span.load(self._sums(span.k, piece, sequence, gate)) + read(self.biases, 1, gate),
            peepholes=(lambda gate: read(peepholes, gate)) if peepholes else None,
            old=lambda state: span.load(self._state(piece, state, sequence, is_new=False)),
            new=lambda state: span.load(self._state(piece, state, sequence, is_new=True)),
        )


def _in_lockstep(
    k: Builder, counters: Pointer, phases: Dim, parts: Dim, own: Dim, work: Callable[[Value, Value], None]
) -> None:
    """Helps until `work` has been done for each part of each phase. No phase begins before the one before has ended."""
    done, idle_turns = Atomic(counters), k.variable(0)
    with k.loop_while(lambda: done.load() < phases * parts):
        phase = done.load() // parts
        with k.when(phase < phases), k.loop(own, own + parts) as turn:
            part = k.where(turn < parts, turn, turn - parts)
            claims = Atomic(counters + (1 + part) * LINE_WORDS)
            with k.when(claims.load() == phase), k.when(claims.replace(phase, phase + 1)):
                work(phase, part)
                done.add(1)
                idle_turns.value = 0
        with k.loop_while(lambda: (done.load() < (phase + 1) * parts) & (phase < phases)):
            idle_turns.value += 1
            relax(k, idle_turns.value)
