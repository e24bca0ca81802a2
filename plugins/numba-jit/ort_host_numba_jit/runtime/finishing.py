"""Makes the results that kernels cannot: strings, and lists whose length depends on the data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ort_host.sdk import Array
from ort_host_numba_jit.runtime.executable import Output

Finisher: TypeAlias = Callable[[list[Array]], None]
"""Changes a call's outputs into its results."""


def finishers(outputs: Sequence[Output]) -> list[Finisher]:
    found: list[Finisher] = []
    for position, output in enumerate(outputs):
        if output.strings:
            found.append(partial(_label, position, np.array(output.strings, object)))
        elif output.is_ragged:
            found.append(partial(_cut, position, output.length) if output.length else partial(_list, position))
    lengths = [output.length for output in outputs if output.length]
    return [*found, partial(_drop, min(lengths))] if lengths else found


def _label(position: int, strings: Array, outputs: list[Array]) -> None:
    places = outputs[position]
    outputs[position] = strings[places] if places.ndim else strings[places, ...]


def _list(position: int, outputs: list[Array]) -> None:
    rows = outputs[position]
    counts = rows[..., :1]
    places = np.nonzero(np.arange(counts.max(initial=0)) < counts)
    outputs[position] = np.stack([*places[:-1], rows[..., 1:][places]], axis=1)


def _cut(position: int, length: int, outputs: list[Array]) -> None:
    outputs[position] = outputs[position][: outputs[length].item()].copy()


def _drop(first: int, outputs: list[Array]) -> None:
    del outputs[first:]
