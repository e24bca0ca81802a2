"""Skips the plan of a model that is one partition, since checking and passing values can take longer than its work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ort_host.engine.execute.executor import Instruction


class Shortcut(NamedTuple):
    """`repeat` serves only inputs that would pass the session's checks."""

    repeat: Callable[..., list[Any] | None]
    inputs: Sequence[str]
    outputs: list[str]

    def run(self, names: Sequence[str], feeds: object) -> list[Any] | None:
        """None leaves the run, and any error in it, to the plan."""
        repeat, inputs, outputs = self
        if type(feeds) is not dict or len(feeds) != len(inputs):
            return None
        if names == outputs:
            return repeat(*map(feeds.get, inputs))
        if len(set(names)) < len(names) or not (results := repeat(*map(feeds.get, inputs))):
            return None
        return [*map(dict(zip(outputs, results, strict=True)).__getitem__, names)]


def find_shortcut(
    instructions: Sequence[Instruction], inputs: Sequence[str], outputs: Sequence[str]
) -> Shortcut | None:
    """For a model with these inputs and outputs."""
    match instructions:
        case [Instruction(node, repeat=repeat)] if (
            repeat and {*node.inputs} == {*inputs} and {*node.outputs} == {*outputs}
        ):
            return Shortcut(repeat, node.inputs, [*node.outputs])
    return None
