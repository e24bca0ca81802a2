"""Skips the plan of a model that is one partition, since checking and passing values can take longer than its work."""

from collections.abc import Callable, Sequence
from typing import Any

from ort_host.engine.execute.executor import Instruction


class Shortcut:
    """`repeat` serves only inputs that would pass the session's checks."""

    def __init__(self, repeat: Callable[..., list[Any] | None], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._repeat, self._inputs, self._outputs = repeat, inputs, list(outputs)
        self._count = len(inputs)

    def run(self, names: Sequence[str], feeds: object) -> list[Any] | None:
        """None leaves the run, and any error in it, to the plan."""
        if type(feeds) is not dict or len(feeds) != self._count:
            return None
        is_in_order = names == self._outputs
        if not is_in_order and len(set(names)) < len(names):
            return None
        if self._count == 1:  # Unpacking would take a sixth of the smallest runs.
            results = self._repeat(feeds.get(self._inputs[0]))
        else:
            results = self._repeat(*map(feeds.get, self._inputs))
        if is_in_order or not results:
            return results
        return [*map(dict(zip(self._outputs, results, strict=True)).__getitem__, names)]


def find_shortcut(
    instructions: Sequence[Instruction], inputs: Sequence[str], outputs: Sequence[str]
) -> Shortcut | None:
    """For a model with these inputs and outputs."""
    match instructions:
        case [Instruction(node, repeat=repeat)] if (
            repeat and {*node.inputs} == {*inputs} and {*node.outputs} == {*outputs}
        ):
            return Shortcut(repeat, node.inputs, node.outputs)
    return None
