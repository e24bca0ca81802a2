"""Linear models, support vector machines, and the distances from which nearest neighbours are found."""

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, LinearModel, Node, Scoring, SupportVectorMachine
from ort_host_numba_jit.frontend.operators import scores
from ort_host_numba_jit.frontend.operators.declines import checking, refuse
from ort_host_numba_jit.frontend.operators.gathers import gather
from ort_host_numba_jit.frontend.operators.products import matmul
from ort_host_numba_jit.frontend.operators.reductions import total, wide
from ort_host_numba_jit.frontend.operators.samples import as_floats, as_rows
from ort_host_numba_jit.frontend.panels import aligned_zeros
from ort_host_numba_jit.frontend.rules import FLOATS, MICROSOFT, ML, NUMBERS, lowers
from ort_host_numba_jit.frontend.tracer import Labels, Tracer
from ort_host_numba_jit.ir.arithmetic import ceil_div
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.steps import Coupling, Decisions, Distances
from ort_host_numba_jit.ir.views import View, constant_view


def _is_linear(node: Node, graph: GraphViewer) -> str | None:
    declared = (graph.type_of(node.inputs[0]).shape or [None])[-1]

    def objection(node: Node, model: LinearModel) -> str | None:
        return refuse(**{"spare coefficients": isinstance(declared, int) and declared < model.weights.shape[1]})

    return checking(LinearModel.of, objection)(node, graph)


@lowers("LinearRegressor", "LinearClassifier", domain=ML, dtypes=NUMBERS, check=_is_linear, gives_labels=True)
def linear_operator(t: Tracer, x: View) -> list[View | Labels]:
    return _linear_model(t, x, LinearModel.of(t.node))


def _linear_model(t: Tracer, x: View, model: LinearModel) -> list[View | Labels]:
    rows, scoring = as_floats(t, as_rows(x, model.weights.shape[1])), model.scoring
    weights, offsets = (constant_view(values.astype(rows.dtype)) for values in (model.weights, model.offsets))
    products = matmul(t, rows, weights.transpose([1, 0]))
    raw = scores.by_class(t, t.cast(t.apply("add", products, offsets), np.float32))
    if model.is_binary:
        choices = t.apply("greater", raw.select(1, 0), 0, dtype=np.int64)
        return [scores.labels(t, scoring, choices), scores.both_classes(t, scoring, raw, is_probability=True)]
    if not len(scoring.labels):
        return [_regress(t, scoring, raw, model.signs)]
    return scores.classify(t, scoring, raw)


def _regress(t: Tracer, scoring: Scoring, raw: View, signs: bool) -> View:
    if signs:
        return t.apply("subtract", t.apply("multiply", t.apply("greater", raw, 0, dtype=np.float32), 2), 1)
    return t.cast(scores.transform(t, scoring, raw), np.float32)


_is_valid = checking(SupportVectorMachine.of)


@lowers("SVMRegressor", "SVMClassifier", domain=ML, dtypes=NUMBERS, check=_is_valid, gives_labels=True)
def support_vector_machine(t: Tracer, x: View) -> list[View | Labels]:
    machine = SupportVectorMachine.of(t.node)
    if isinstance(machine, LinearModel):
        return _linear_model(t, x, machine)
    scoring, decisions = machine.scoring, _decisions(t, x, machine)
    if not len(scoring.labels):
        return [_regress(t, scoring, decisions, machine.signs)]
    votes = [t.apply(test, decisions, 0, dtype=np.float32) for test in ("greater", "less_equal")]
    wins = total(t, _by_pair(t, votes[0], votes[1], len(scoring.labels)), [2]).select(2, 0)
    if len(machine.slopes):
        shown = scores.transform(t, scoring, _probabilities(t, machine, decisions))
    elif len(scoring.labels) == 2:
        shown = scores.both_classes(t, scoring, decisions, is_probability=False)
    else:
        shown = scores.transform(t, scoring, decisions)
    return [scores.labels(t, scoring, scores.first_greatest(t, wins)), t.cast(shown, np.float32)]


def _decisions(t: Tracer, x: View, machine: SupportVectorMachine) -> View:
    rows, bounds = wide(t, as_rows(x, machine.vectors.shape[1])), machine.bounds
    firsts, seconds = np.triu_indices(len(machine.scoring.labels), 1)
    parts = [(firsts, seconds - 1), (seconds, firsts)] if len(firsts) else [(np.zeros(1, int), np.zeros(1, int))]
    spans = np.array([[bounds[own], np.diff(bounds)[own], row] for own, row in parts], np.int64).transpose(2, 0, 1)
    out = t.empty(np.float64, [rows.shape[0], len(spans)])
    tables = _panels_of(t, constant_view(machine.vectors)), constant_view(machine.coefficients), constant_view(spans)
    t.add(Decisions(out, rows, *tables, machine.kernel, machine.gamma, machine.constant, machine.degree))
    return t.apply("add", out, constant_view(machine.offsets))


def _probabilities(t: Tracer, machine: SupportVectorMachine, decisions: View) -> View:
    classes, least = len(machine.scoring.labels), machine.LEAST_CHANCE
    moved = t.apply("add", t.apply("multiply", decisions, constant_view(machine.slopes)), constant_view(machine.shifts))
    chances = t.apply("divide", 1, t.apply("add", t.apply("exp", moved), 1))
    chances = t.apply("minimum", t.apply("maximum", chances, least), 1 - least)
    out = t.empty(np.float64, [decisions.shape[0], classes])
    t.add(Coupling(out, _by_pair(t, chances, t.apply("subtract", 1, chances), classes)))
    return out


def _by_pair(t: Tracer, for_first: View, for_second: View, classes: int) -> View:
    """For each sample a matrix of how each class fares against each other one."""
    firsts, seconds = np.triu_indices(classes, 1)
    count, pairs = for_first.shape[0], len(firsts)
    places = np.full((classes, classes), 2 * pairs, np.int64)
    places[firsts, seconds], places[seconds, firsts] = range(pairs), range(pairs, 2 * pairs)
    listed = t.empty(for_first.dtype, [count, 2 * pairs + 1])
    t.assign(listed.slice(1, 0, pairs), for_first)
    t.assign(listed.slice(1, pairs, pairs), for_second)
    t.assign(listed.select(1, 2 * pairs), 0)
    return gather(t, listed, constant_view(places), axis=1)


def _stays_in_range(node: Node, graph: GraphViewer) -> str | None:
    metric, is_single = node.attributes["metric"], graph.type_of(node.inputs[0]).dtype == np.float32
    if metric == "euclidean":
        return None if is_single else "the squares of float64 could leave its range"
    return refuse(**{f"the metric {metric}": metric != "sqeuclidean"})


@lowers("CDist", domain=MICROSOFT, dtypes=FLOATS, constant=[1], check=_stays_in_range)
def cdist(t: Tracer, a: View, b: View, *, metric: str) -> View:
    if a.rank != 2 or b.rank != 2:
        raise InvalidArgument(f"needs two matrices, not {list(a.shape)} and {list(b.shape)}")
    if b.size == 0:
        return t.full(0, a.dtype, [as_rows(a, int(b.shape[1])).shape[0], b.shape[0]])
    out = t.empty(np.float64, [a.shape[0], b.shape[0]])
    t.add(Distances(Result(out), wide(t, as_rows(a, int(b.shape[1]))), _panels_of(t, b)))
    return t.cast(t.apply("sqrt", out) if metric == "euclidean" else out, a.dtype)


def _panels_of(t: Tracer, vectors: View) -> View:
    return t.weights.derived(vectors, _packed, 2 * t.target.lanes)


def _packed(vectors: Array, width: int) -> Array:
    count, features = vectors.shape
    panels = aligned_zeros((ceil_div(count, width), features, width), np.dtype(np.float64))
    panels[np.arange(count) // width, :, np.arange(count) % width] = vectors
    return panels
