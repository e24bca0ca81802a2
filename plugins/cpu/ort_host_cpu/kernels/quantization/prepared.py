"""Work on weights that is done once when they are constant, and in each run when they are not."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ort_host.sdk import OpKernelInfo

_Prepared = TypeVar("_Prepared")


def prepared(
    info: OpKernelInfo, positions: Sequence[int], prepare: Callable[..., _Prepared]
) -> Callable[..., _Prepared]:
    """Stands for `prepare`, which takes the inputs at these positions. The kernel must use them for nothing else."""
    given = [position for position, name in enumerate(info.node.inputs) if name and position in positions]
    if any(info.try_get_constant_input(position) is None for position in given):
        return prepare
    result = prepare(*map(info.take_constant_input, positions))
    return lambda *_: result
