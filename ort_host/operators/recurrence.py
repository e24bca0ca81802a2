"""What the attributes of RNN, GRU and LSTM mean, and the shapes that they ask of the inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.operators.activations import ACTIVATION_DEFAULTS, Activation
from ort_host.operators.geometry import Shape, Size

# The numbers of gates and of states, and the default activations.
_CELLS = {
    "RNN": (1, 1, ("Tanh",)),
    "GRU": (3, 1, ("Sigmoid", "Tanh")),
    "LSTM": (4, 2, ("Sigmoid", "Tanh", "Tanh")),
}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS = (
    "Affine",
    "Elu",
    "HardSigmoid",
    "LeakyRelu",
    "Relu",
    "ScaledTanh",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
)


class RecurrentForm(Record):
    """A recurrent layer. `backwards` and `activations` have an entry for each direction."""

    cell: str
    gates: int
    states: int
    backwards: tuple[bool, ...]
    activations: tuple[tuple[Activation, ...], ...]
    hidden_size: int | None
    clip: float | None
    batch_first: bool
    linear_before_reset: bool
    input_forget: bool

    @classmethod
    def of(cls, node: Node) -> "RecurrentForm":
        attributes, cell = node.attributes, node.op_type.removeprefix("DynamicQuantize").removeprefix("Attn")
        gates, states, defaults = _CELLS[cell]
        backwards = _BACKWARDS.get(attributes["direction"])
        if backwards is None:
            raise InvalidArgument(f"direction cannot be '{attributes['direction']}'")
        return cls(
            cell,
            gates,
            states,
            backwards,
            _activations(attributes, defaults, len(backwards)),
            attributes.get("hidden_size"),
            attributes.get("clip"),
            bool(attributes.get("layout")),
            bool(attributes.get("linear_before_reset")),
            bool(attributes.get("input_forget")),
        )

    def shapes(self, x: Sequence[Size], r: Sequence[Size]) -> Mapping[str, Shape]:
        """The shape that each other input must have, by its name in the standard, given those of X and R."""
        if len(x) != 3:
            raise InvalidArgument(f"X must have rank 3, but has shape {list(x)}")
        directions, batch = len(self.backwards), x[0 if self.batch_first else 1]
        size = r[-1] if self.hidden_size is None else self.hidden_size
        state = (batch, directions, size) if self.batch_first else (directions, batch, size)
        return {
            "W": (directions, self.gates * size, x[2]),
            "R": (directions, self.gates * size, size),
            "B": (directions, 2 * self.gates * size),
            "sequence_lens": (batch,),
            "initial_h": state,
            "initial_c": state,
            "P": (directions, 3 * size),
        }


def _activations(
    attributes: Mapping[str, Any], defaults: Sequence[str], directions: int
) -> tuple[tuple[Activation, ...], ...]:
    """Names are in any case. Each function consumes the next alpha and beta only if it takes them."""
    names, each = attributes.get("activations") or [*defaults] * directions, len(defaults)
    if len(names) not in (each * directions, each * 2):
        raise InvalidArgument(f"activations must name {each * directions} functions, not {list(names)}")
    given = {key: iter(attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = []
    for written in names:
        name = next((known for known in _ACTIVATIONS if known.lower() == written.lower()), None)
        if name is None:
            raise InvalidArgument(f"'{written}' is not an activation of recurrent layers")
        found.append(
            Activation(name, {key: next(given[key], value) for key, value in ACTIVATION_DEFAULTS[name].items()})
        )
    return (tuple(found[:each]), tuple(found[each:]))[:directions]
