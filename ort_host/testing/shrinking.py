"""Makes a failing random graph small, and saves it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

import numpy as np

from ort_host.testing.random_graphs import Sketch
from ort_host.testing.recipes import Unfit

_MOST_SECONDS = 60


def shrink(sketch: Sketch, fails: Callable[[Sketch], bool]) -> Sketch:
    """Drops nodes and halves inputs for as long as the graph still fails."""
    deadline = monotonic() + _MOST_SECONDS
    while smaller := next((found for found in _smaller(sketch) if monotonic() < deadline and fails(found)), None):
        sketch = smaller
    return sketch


def save(sketch: Sketch, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(sketch.to_model().SerializeToString())
    np.savez(folder / "feeds.npz", allow_pickle=False, **sketch.feeds)
    np.savez(folder / "expected.npz", allow_pickle=False, **{name: sketch.values[name] for name in sketch.outputs})


def _smaller(sketch: Sketch) -> Iterator[Sketch]:
    # The result of a node that is dropped becomes an input, so every part of a graph is a graph.
    nodes = sketch.nodes
    if len(nodes) > 1:
        yield from (replace(sketch, nodes=[node]) for node in nodes)
    if len(nodes) > 2:
        yield from (replace(sketch, nodes=[*nodes[:index], *nodes[index + 1 :]]) for index in range(len(nodes)))
    feeds = sketch.feeds
    for size in sorted({size for array in feeds.values() for size in array.shape} - {1}, reverse=True):
        halved = {
            name: array[tuple(slice(size // 2 if found == size else None) for found in array.shape)].copy()
            for name, array in feeds.items()
            if size in array.shape
        }
        with suppress(Unfit):
            yield sketch.with_feeds(halved)
