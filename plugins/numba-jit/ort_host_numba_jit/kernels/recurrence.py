"""The loop over time of a recurrent layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.ir.steps import Recurrence
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.cells import HIDDEN, Operands, Stage, stages_of
from ort_host_numba_jit.kernels.indices import minimum, share
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Row, Strip, strip_mine
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.kernels.tile_routines import TileProduct
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.atomics import Atomic, relax
from ort_host_numba_jit.runtime.abi import LINE_WORDS


class Piece(Record):
    """Some sequences and some panels of hidden units, in one direction, at the time step that is run as `number`."""

    direction: Index
    sequences: tuple[Index, Index]
    panels: tuple[Index, Index]
    number: Value


@emits(Recurrence)
class RecurrenceKernel:
    def __init__(self, step: Recurrence, a: Arguments) -> None:
        directions, batch, steps, size = step.out.shape
        self.parts = a.divide([*step.counters.shape[:2], step.parts], directions * steps * step.cycles_per_time_step)[
            -1
        ]
        a.error = "sequence_lens must be numbers from 0 to the length of X"
        self.cell, self.first_backward = replace(step.cell, activations=()), step.first_backward
        self.activations = [*map(a.expression, step.cell.activations)]
        depth = [(step.weights.shape[3], 1)]
        self.tile, self.product = step.tile, TileProduct(a, step.tile, batch, depth, step.weights.buffer.dtype)
        self.batch, self.steps, self.size, self.panels = (
            a.size(batch),
            a.size(steps),
            int(size),
            int(step.weights.shape[2]),
        )
        self.out, self.states, self.inputs = map(a.tensor, (step.out, step.states, step.inputs))
        self.weights, self.biases, self.counters = map(a.tensor, (step.weights, step.biases, step.counters))
        self.peepholes, self.lengths = (a.tensor(view) if view else None for view in (step.peepholes, step.lengths))
        self.chunk, self.padded = step.TILES_PER_CHUNK * step.tile.rows, self.panels * step.tile.width
        self.sums = a.local(step.tile.dtype, self.chunk * step.cell.gates * self.padded)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (direction, chunk, own), steps, stages = unit, self.steps, stages_of(self.cell)
        sequences = chunk * self.chunk, minimum((chunk + 1) * self.chunk, self.batch)
        self._check_lengths(k)

        def advance(phase: Value, part: Value) -> None:
            piece = Piece(direction, sequences, share(part, self.parts, self.panels), phase // len(stages))
            for number, stage in enumerate(stages):
                with k.when(phase % len(stages) == number):
                    self._multiply(k, stage, piece)
                    with k.loop(*sequences) as sequence:
                        self._update(k, stage, piece, sequence)

        _in_lockstep(k, self.counters.at([direction, chunk]), steps * len(stages), self.parts, own, advance)

    def _check_lengths(self, k: Builder) -> None:
        if self.lengths:
            with k.loop(self.batch) as sequence:
                length = self.lengths.at([sequence]).load().astype(np.int64)
                with k.when((length < 0) | (length > self.steps)):
                    k.fail(1)

    def _state(self, piece: Piece, state: int, sequence: Index, *, is_new: bool) -> Pointer:
        half = (self.steps - piece.number + int(is_new)) & 1
        return self.states.at([half, state, piece.direction, sequence])

    def _sums(self, piece: Piece, sequence: Index, gate: Index) -> Pointer:
        return self.sums + ((sequence - piece.sequences[0]) * self.cell.gates + gate) * self.padded

    def _multiply(self, k: Builder, stage: Stage, piece: Piece) -> None:
        tile, (first, last) = self.tile, piece.sequences
        # Every other time step goes through the weights backwards, and so begins with those that are still cached.
        backwards = (piece.number & 1) == 1
        with k.loop(stage.gates.start, stage.gates.stop) as gate, k.loop(*piece.panels) as panel:
            gate = k.where(backwards, stage.gates.start + stage.gates.stop - 1 - gate, gate)
            panel = k.where(backwards, sum(piece.panels) - 1 - panel, panel)
            with k.loop(first, last, tile.rows) as top:
                weights, out = self.weights.at([piece.direction, gate, panel]), self._sums(piece, top, gate)
                height, pitch = minimum(last - top, tile.rows), self.cell.gates * self.padded
                out += panel * tile.width
                self.product(k, height, lambda line: self._row(stage, piece, top + line), weights, out, pitch)

    def _row(self, stage: Stage, piece: Piece, sequence: Value) -> Pointer:
        """What is multiplied."""
        return self._state(piece, stage.source or HIDDEN, sequence, is_new=bool(stage.source))

    def _memory(self, strip: Strip, piece: Piece, sequence: Value, gate: int) -> Value:
        """What came of it."""
        return strip.load(self._sums(piece, sequence, gate))

    def _update(self, k: Builder, stage: Stage, piece: Piece, sequence: Value) -> None:
        steps, size = self.steps, self.size
        is_backward = k.constant(self.first_backward, np.int64) <= piece.direction
        time = k.where(is_backward, steps - 1 - piece.number, piece.number)
        is_running = time < self.lengths.at([sequence]).load().astype(np.int64) if self.lengths else None

        def visit(strip: Strip) -> None:
            operands = self._operands(strip, piece, sequence, time)
            for state, value in stage.compute(operands).items():
                kept = value if is_running is None else k.where(is_running, value, operands.old(state))
                strip.store(self._state(piece, state, sequence, is_new=True), kept)
                if state == HIDDEN:
                    shown = value if is_running is None else k.where(is_running, value, 0)
                    strip.store(self.out.at([piece.direction, sequence, time]), shown)

        start, stop = (panel * self.tile.width for panel in piece.panels)
        strip_mine(k, start, (stop if size % self.tile.width == 0 else minimum(stop, size)) - start, visit)

    def _operands(self, strip: Strip, piece: Piece, sequence: Value, time: Value) -> Operands:
        def read(tensor: Tensor, *index: Index) -> Value:
            return strip.load(tensor.at([piece.direction, *index]), tensor.strides[-1])

        peepholes = self.peepholes
        return Operands(
            strip.k,
            activations=[partial(Row(strip.k, each, []), strip) for each in self.activations],
            inputs=lambda gate: read(self.inputs, sequence, time, gate) + read(self.biases, 0, gate),
            memory=lambda gate: self._memory(strip, piece, sequence, gate) + read(self.biases, 1, gate),
            peepholes=(lambda gate: read(peepholes, gate)) if peepholes else None,
            old=lambda state: strip.load(self._state(piece, state, sequence, is_new=False)),
            new=lambda state: strip.load(self._state(piece, state, sequence, is_new=True)),
        )


def _in_lockstep(
    k: Builder, counters: Pointer, phases: Index, parts: Index, own: Index, work: Callable[[Value, Value], None]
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
