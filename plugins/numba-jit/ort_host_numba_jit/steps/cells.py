"""What RNN, GRU and LSTM compute at each time step, for one vector of hidden units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ort_host_numba_jit.native import Builder, Value, vector_math

ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "relu": lambda k, x: k.maximum(x, 0),
    "sigmoid": vector_math.sigmoid,
    "tanh": vector_math.tanh,
}

HIDDEN = 0
"""The number of the state that is also the output."""

Reader = Callable[[int], Value]


@dataclass(frozen=True)
class Operands:
    """Each reads by the number of a gate or a state. `inputs` and `memory` are the two products with their biases."""

    k: Builder
    inputs: Reader
    memory: Reader
    peepholes: Reader | None
    old: Reader
    new: Reader

    def total(self, gate: int) -> Value:
        return self.inputs(gate) + self.memory(gate)


@dataclass(frozen=True)
class Stage:
    """Multiplies a state by the weights of some gates, and computes new states, by their numbers.

    That state is the old hidden one, unless `source` names one that the stage before has computed.
    """

    gates: range
    compute: Callable[[Operands], dict[int, Value]]
    source: int | None = None


@dataclass(frozen=True)
class Cell:
    """A plain RNN. `variant` is the one switch that each of the others has."""

    activations: tuple[str, ...]
    clip: float | None
    variant: bool

    defaults: ClassVar[tuple[str, ...]] = ("tanh",)
    gates: ClassVar[int] = 1
    carried: ClassVar[int] = 1
    """How many states pass from one time step to the next."""
    states: ClassVar[int] = 1

    @property
    def stages(self) -> Sequence[Stage]:
        return [Stage(range(1), lambda at: {HIDDEN: self._gate(at.k, 0, at.total(0))})]

    def _gate(self, k: Builder, activation: int, x: Value) -> Value:
        bounded = x if self.clip is None else k.clip(x, -self.clip, self.clip)
        return ACTIVATIONS[self.activations[activation]](k, bounded)


@dataclass(frozen=True)
class GruCell(Cell):
    """`variant` is linear_before_reset. Without it, the reset gate must be known before the last product."""

    defaults = ("sigmoid", "tanh")
    gates, states = 3, 3

    @property
    def stages(self) -> Sequence[Stage]:
        if self.variant:
            return [Stage(range(3), self._reset_last)]
        return [Stage(range(2), self._reset_first), Stage(range(2, 3), self._after_reset, source=2)]

    def _reset_last(self, at: Operands) -> dict[int, Value]:
        update, reset = (self._gate(at.k, 0, at.total(gate)) for gate in range(2))
        return self._blend(at, update, at.inputs(2) + reset * at.memory(2))

    def _reset_first(self, at: Operands) -> dict[int, Value]:
        update, reset = (self._gate(at.k, 0, at.total(gate)) for gate in range(2))
        return {1: update, 2: reset * at.old(HIDDEN)}

    def _after_reset(self, at: Operands) -> dict[int, Value]:
        return self._blend(at, at.new(1), at.total(2))

    def _blend(self, at: Operands, update: Value, candidate: Value) -> dict[int, Value]:
        return {HIDDEN: (1 - update) * self._gate(at.k, 1, candidate) + update * at.old(HIDDEN)}


@dataclass(frozen=True)
class LstmCell(Cell):
    """`variant` is input_forget. As in ONNX Runtime, `clip` bounds what the gates are made from, and not the cell."""

    defaults = ("sigmoid", "tanh", "tanh")
    gates, carried, states = 4, 2, 2

    @property
    def stages(self) -> Sequence[Stage]:
        return [Stage(range(4), self._step)]

    def _step(self, at: Operands) -> dict[int, Value]:
        def gate(number: int, cell: Value) -> Value:
            total = at.total(number)
            return self._gate(at.k, 0, total + at.peepholes(number) * cell if at.peepholes else total)

        old = at.old(1)
        admit = gate(0, old)
        keep = 1 - admit if self.variant else gate(2, old)
        cell = keep * old + admit * self._gate(at.k, 1, at.total(3))
        return {HIDDEN: gate(1, cell) * ACTIVATIONS[self.activations[2]](at.k, cell), 1: cell}
