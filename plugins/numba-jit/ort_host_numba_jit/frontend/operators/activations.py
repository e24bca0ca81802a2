"""Activations that are made of several operations, and those that a fused operator may name."""

from collections.abc import Callable

import numpy as np

from ort_host.sdk import Activation, GraphViewer, Node
from ort_host_numba_jit.frontend.operators.declines import checking
from ort_host_numba_jit.frontend.rules import FLOATS, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.formulas import Computed, Formula
from ort_host_numba_jit.ir.steps import Map
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.runtime.variant import Unsupported


@lowers("Clip", since=6)
def clip(
    t: Tracer,
    x: View,
    low: View | None = None,
    high: View | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> View:
    for operation, given, attribute in (("maximum", low, min), ("minimum", high, max)):
        if (bound := t.reshape(given, ()) if given else attribute) is not None:
            x = t.apply(operation, x, bound)
    return x


@lowers("Relu")
def relu(t: Tracer, x: View) -> View:
    return t.apply("maximum", x, 0)


@lowers("PRelu", since=7)
def parametric_relu(t: Tracer, x: View, slope: View | float) -> View:
    spread = slope.broadcast(x.shape) if isinstance(slope, View) else slope
    return t.apply("where", t.apply("less", x, 0), t.apply("multiply", x, spread), x)


@lowers("LeakyRelu", dtypes=FLOATS)
def leaky_relu(t: Tracer, x: View, *, alpha: float) -> View:
    return parametric_relu(t, x, alpha)


@lowers("ThresholdedRelu", dtypes=FLOATS)
def thresholded_relu(t: Tracer, x: View, *, alpha: float) -> View:
    return t.apply("where", t.apply("greater", x, alpha), x, 0)


@lowers("Selu", dtypes=FLOATS)
def selu(t: Tracer, x: View, *, alpha: float, gamma: float) -> View:
    return t.apply("multiply", elu(t, x, alpha=alpha), gamma)


@lowers("Elu", dtypes=FLOATS)
def elu(t: Tracer, x: View, *, alpha: float) -> View:
    below = t.apply("multiply", t.apply("expm1", x), alpha)
    return t.apply("where", t.apply("less", x, 0), below, x)


def _rises(node: Node, graph: GraphViewer) -> str | None:
    return None if node.attributes["alpha"] > 0 else "alpha is not positive"


@lowers("Celu", dtypes=FLOATS, check=_rises)
def celu(t: Tracer, x: View, *, alpha: float) -> View:
    below = t.apply("multiply", t.apply("expm1", t.apply("divide", x, alpha)), alpha)
    return t.apply("where", t.apply("less", x, 0), below, x)


@lowers("Shrink", dtypes=FLOATS)
def shrink(t: Tracer, x: View, *, bias: float, lambd: float) -> View:
    above = t.apply("where", t.apply("greater", x, lambd), t.apply("subtract", x, bias), 0)
    return t.apply("where", t.apply("less", x, -lambd), t.apply("add", x, bias), above)


def _only_inference(node: Node, graph: GraphViewer) -> str | None:
    training = "".join(node.inputs[2:])
    is_off = not training or ((mode := graph.constant(training)) is not None and not mode.any())
    return None if is_off else "it has no code for training mode"


@lowers("Dropout", since=7, check=_only_inference, only_views=True)
def dropout(t: Tracer, x: View, *settings: View | None) -> list[View]:
    return [x, t.full(1, bool if t.node.version >= 10 else x.dtype, x.shape)]


@lowers("HardSigmoid", dtypes=FLOATS)
def hard_sigmoid(t: Tracer, x: View, *, alpha: float, beta: float) -> View:
    return clip(t, t.apply("add", t.apply("multiply", x, alpha), beta), min=0, max=1)


@lowers("HardSwish", dtypes=FLOATS)
def hard_swish(t: Tracer, x: View) -> View:
    return t.apply("multiply", x, hard_sigmoid(t, x, alpha=1 / 6, beta=0.5))


@lowers("Softsign", dtypes=FLOATS)
def softsign(t: Tracer, x: View) -> View:
    return t.apply("divide", x, t.apply("add", t.apply("abs", x), 1))


@lowers("Mish", dtypes=FLOATS)
def mish(t: Tracer, x: View) -> View:
    return t.apply("multiply", x, t.apply("tanh", t.apply("softplus", x)))


@lowers("Swish", dtypes=FLOATS)
@lowers("QuickGelu", domain=MICROSOFT, dtypes=FLOATS)
def swish(t: Tracer, x: View, *, alpha: float) -> View:
    return t.apply("multiply", x, t.apply("sigmoid", t.apply("multiply", x, alpha)))


@lowers("Gelu", dtypes=FLOATS)
@lowers("Gelu", "BiasGelu", domain=MICROSOFT, dtypes=FLOATS)
def gelu(t: Tracer, x: View, bias: View | None = None, *, approximate: str = "none") -> View:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"approximate is '{approximate}'")
    return t.apply("gelu" if approximate == "none" else "tanh_gelu", t.apply("add", x, bias) if bias else x)


@lowers("FastGelu", domain=MICROSOFT, dtypes=FLOATS)
def fast_gelu(t: Tracer, x: View, bias: View | None = None) -> View:
    return gelu(t, x, bias, approximate="tanh")


_NAMED: dict[str, Callable[..., View]] = {
    "Affine": lambda t, x, alpha, beta: t.apply("add", t.apply("multiply", x, alpha), beta),
    "Clip": clip,
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": hard_swish,
    "Identity": lambda t, x: x,
    "LeakyRelu": leaky_relu,
    "Relu": relu,
    "ScaledTanh": lambda t, x, alpha, beta: t.apply("multiply", t.apply("tanh", t.apply("multiply", x, beta)), alpha),
    "Selu": selu,
    "Sigmoid": lambda t, x: t.apply("sigmoid", x),
    "Softplus": lambda t, x: t.apply("softplus", x),
    "Softsign": softsign,
    "Tanh": lambda t, x: t.apply("tanh", x),
    "ThresholdedRelu": thresholded_relu,
}


def apply_named(t: Tracer, x: View) -> View:
    """The activation that the fused node in hand names."""
    activation = Activation.of(t.node)
    return _NAMED[activation.name](t, x, **activation.parameters)


def formula_of(t: Tracer, activation: Activation) -> Formula:
    """As an epilogue of float32 values."""
    own = Tracer(t.target, t.weights)
    x = own.empty(np.float32, [])
    formula = Formula((_NAMED[activation.name](own, x, **activation.parameters),))
    for step in reversed(own.steps):
        assert isinstance(step, Map)
        formula = formula.substitute(step.result.out.buffer, step.result.formula)
    return formula.substitute(x.buffer, Formula((Computed(),)))


def _without_code(node: Node, activation: Activation) -> str | None:
    return None if activation.name in _NAMED else f"it has no code for the activation {activation.name}"


check_named = checking(Activation.of, _without_code)
