"""The activations that another operator names in an attribute, and the defaults of their parameters."""

import math
from collections.abc import Mapping

from ort_host._process.records import Record
from ort_host.ir.graph import Node

# Parameters are in the order in which a list of values gives them.
ACTIVATION_DEFAULTS: Mapping[str, Mapping[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Clip": {"min": -math.inf, "max": math.inf},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "HardSwish": {},
    "Identity": {},
    "LeakyRelu": {"alpha": 0.01},
    "ParametricSoftplus": {"alpha": 1.0, "beta": 1.0},
    "Relu": {},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


class Activation(Record):
    """A function, by the name of the operator that computes it, with a value for each of its parameters."""

    name: str
    parameters: Mapping[str, float]

    @classmethod
    def of(cls, node: Node) -> "Activation":
        """What FusedConv or FusedGemm applies to its result. The first lists the parameters, the second names them."""
        attributes = node.attributes
        name = attributes.get("activation") or "Identity"
        if name not in ACTIVATION_DEFAULTS:
            raise NotImplementedError(f"the activation '{name}' is not supported")
        defaults = ACTIVATION_DEFAULTS[name]
        named = {key: attributes.get(f"activation_{key}", default) for key, default in defaults.items()}
        return cls(name, named | dict(zip(defaults, attributes.get("activation_params", ()), strict=False)))
