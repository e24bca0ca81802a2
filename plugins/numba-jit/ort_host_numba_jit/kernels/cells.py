"""What RNN, GRU and LSTM compute at each time step, for one vector of hidden units."""

from collections.abc import Callable, Sequence
from functools import partial

from ort_host.sdk import Record
from ort_host_numba_jit.ir.steps import Cell, GruCell, LstmCell
from ort_host_numba_jit.llvm import Builder, Value

HIDDEN = 0
"""The number of the state that is also the output."""

Reader = Callable[[int], Value]


class Operands(Record):
    """Each reads by the number of a gate or a state. `inputs` and `memory` are the two products with their biases."""

    k: Builder
    activations: Sequence[Callable[[Value], Value]]
    inputs: Reader
    memory: Reader
    peepholes: Reader | None
    old: Reader
    new: Reader

    def total(self, gate: int) -> Value:
        return self.inputs(gate) + self.memory(gate)


class Stage(Record):
    """Multiplies a state by the weights of some gates, and computes new states, by their numbers.

    That state is the old hidden one, unless `source` names one that the stage before has computed.
    """

    gates: range
    compute: Callable[[Operands], dict[int, Value]]
    source: int | None = None


def stages_of(cell: Cell) -> Sequence[Stage]:
    if isinstance(cell, LstmCell):
        return [Stage(range(4), partial(_lstm, cell))]
    if not isinstance(cell, GruCell):
        return [Stage(range(1), lambda at: {HIDDEN: _gate(cell, at, 0, at.total(0))})]
    if cell.variant:
        return [Stage(range(3), partial(_reset_last, cell))]
    return [Stage(range(2), partial(_reset_first, cell)), Stage(range(2, 3), partial(_after_reset, cell), source=2)]


def _gate(cell: Cell, at: Operands, activation: int, x: Value) -> Value:
    bounded = x if cell.clip is None else at.k.clip(x, -cell.clip, cell.clip)
    return at.activations[activation](bounded)


def _reset_last(cell: Cell, at: Operands) -> dict[int, Value]:
    update, reset = (_gate(cell, at, 0, at.total(gate)) for gate in range(2))
    return _blend(cell, at, update, at.inputs(2) + reset * at.memory(2))


def _reset_first(cell: Cell, at: Operands) -> dict[int, Value]:
    update, reset = (_gate(cell, at, 0, at.total(gate)) for gate in range(2))
    return {1: update, 2: reset * at.old(HIDDEN)}


def _after_reset(cell: Cell, at: Operands) -> dict[int, Value]:
    return _blend(cell, at, at.new(1), at.total(2))


def _blend(cell: Cell, at: Operands, update: Value, candidate: Value) -> dict[int, Value]:
    return {HIDDEN: (1 - update) * _gate(cell, at, 1, candidate) + update * at.old(HIDDEN)}


def _lstm(cell: Cell, at: Operands) -> dict[int, Value]:
    def gate(number: int, memory: Value) -> Value:
        total = at.total(number)
        return _gate(cell, at, 0, total + at.peepholes(number) * memory if at.peepholes else total)

    old = at.old(1)
    admit = gate(0, old)
    keep = 1 - admit if cell.variant else gate(2, old)
    new = keep * old + admit * _gate(cell, at, 1, at.total(3))
    return {HIDDEN: gate(1, new) * at.activations[2](new), 1: new}
