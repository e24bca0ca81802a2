"""Finds a provider's operators by offering it nodes."""

from collections.abc import Sequence
from functools import cache
from random import Random

from ort_host.testing.random_graphs import Builder, Sketch
from ort_host.testing.recipes import FOR_INTEGERS_TOO, RECIPES
from ort_host.testing.trials import claimed_operators
from ort_host.testing.worker import Crash, Worker

_CANDIDATES = {"float32": RECIPES, "float64": RECIPES, "int32": FOR_INTEGERS_TOO, "int64": FOR_INTEGERS_TOO}
_DRAWS = 3


def find_operators(worker: Worker) -> dict[str, list[str]]:
    """For each element type, the operators of which the provider claims at least one of a few random nodes."""
    found = {}
    for dtype, candidates in _CANDIDATES.items():
        alone = [op_type for op_type in candidates if _claims(worker, op_type, dtype, ())]
        if alone:
            # A compiler may take a node, such as a Reshape, only next to one that is worth compiling.
            found[dtype] = [name for name in candidates if name in alone or _claims(worker, name, dtype, (alone[0],))]
    return found


@cache
def samples(op_type: str, dtype: str, followers: Sequence[str] = ()) -> Sketch:
    """A few unconnected nodes of one operator, and then one node for each of the `followers`."""
    builder = Builder(Random(f"{op_type} {dtype}"))
    for _ in range(1 if followers else _DRAWS):
        builder.grow(op_type, dtype, apart=True)
    for follower in followers:
        builder.grow(follower, dtype)
    return builder.sketch()


def _claims(worker: Worker, op_type: str, dtype: str, followers: Sequence[str]) -> bool:
    try:
        return op_type in worker.call(claimed_operators, samples(op_type, dtype, followers).to_model())
    except Crash:
        return True  # The cases that follow will report it.
