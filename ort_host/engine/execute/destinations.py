"""Decides which bound outputs may be written while the run is still going on."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ort_host._process.records import Record
from ort_host.engine.execute.executor import Instruction
from ort_host.sdk import CPU, Destination, Device, DeviceTensor, DType, Tensor
from ort_host.sdk._memory import device_of

Offers: TypeAlias = Mapping[int, Sequence[Destination | None]]
"""The destinations for some instructions, by their places in the plan."""

Extent: TypeAlias = tuple[int, int, Device]


class Writer(Record):
    """An instruction that takes a destination for one of the model's outputs."""

    instruction: int
    position: int
    output_count: int
    dtype: DType | None
    device: Device
    own_feeds: Mapping[str, int]
    """The feeds that nothing else reads, each with its position among the instruction's inputs."""


def find_writers(
    instructions: Sequence[Instruction], feeds: Mapping[int, str], outputs: Collection[str]
) -> dict[str, Writer]:
    """The writer of each output that has one. `feeds` names the slots of the model's inputs."""
    takers = [(place, each) for place, each in enumerate(instructions) if each.takes_destinations]
    if not takers:
        return {}
    reads = Counter([*outputs, *(feeds[slot] for each in instructions for slot in each.inputs if slot in feeds)])
    writers = {}
    for place, taker in takers:
        # Whatever follows a node's own inputs is read by its bodies.
        slots = enumerate(taker.inputs[: len(taker.node.inputs)])
        own = {feeds[slot]: position for position, slot in slots if slot in feeds and reads[feeds[slot]] == 1}
        for position, output in enumerate(taker.outputs):
            if output and output.name in outputs and output.type.kind == "tensor":
                count = len(taker.outputs)
                writers[output.name] = Writer(place, position, count, output.type.dtype, output.device, own)
    return writers


class BoundMemory:
    """Knows which of a binding's values overlap, and keeps `offers` up to date as single values are rebound."""

    def __init__(self, writers: Mapping[str, Writer]) -> None:
        self.offers: dict[int, list[Destination | None]] = {}
        self._writers = writers
        self._feeds: dict[str, Any] = {}
        self._targets: dict[str, Tensor] = {}
        self._feed_extents: dict[str, Extent] = {}
        self._target_extents: dict[str, Extent] = {}
        self._starts, self._reaches = list[int](), [0]

    def update(self, feeds: Mapping[str, Any], targets: Mapping[str, Tensor | Device]) -> None:
        """Takes note of the feeds and the targets that have changed."""
        if not self._writers:
            return
        tensors = {name: target for name, target in targets.items() if not isinstance(target, Device)}
        touched = [
            *_rebind(self._feeds, self._feed_extents, feeds, feeds),
            *_rebind(self._targets, self._target_extents, targets, tensors),
        ]
        if targets:
            spans = sorted(extent[:2] for extent in self._target_extents.values())
            self._starts, self._reaches = [low for low, _ in spans], [0, *accumulate((high for _, high in spans), max)]
        if len(touched) > len(self._writers):
            stale = {*self._writers}
        else:
            near = [extent for extent in touched if self._may_touch_a_target(extent)]
            stale = {*targets, *(name for extent in near for name in _overlapping(extent, self._target_extents))}
        for name in stale & self._writers.keys():
            self._offer(self._writers[name], self._destination(name))

    def _may_touch_a_target(self, extent: Extent) -> bool:
        """By bisection, since a decoder rebinds a few feeds for each token, beside many caches."""
        return self._reaches[bisect_left(self._starts, extent[1])] > extent[0]

    def _destination(self, name: str) -> Destination | None:
        writer, tensor = self._writers[name], self._targets.get(name)
        if tensor is None or writer.dtype is None or (tensor.dtype, device_of(tensor)) != (writer.dtype, writer.device):
            return None
        if not _is_dense(tensor):
            return None
        extent = self._target_extents[name]
        if len(_overlapping(extent, self._target_extents)) > 1:
            return None
        match _overlapping(extent, self._feed_extents):
            case []:
                return Destination(tensor, None)
            case [fed] if fed in writer.own_feeds and self._feed_extents[fed] == extent:
                feed = self._feeds[fed]
                if _is_dense(feed) and (feed.shape, feed.dtype) == (tensor.shape, tensor.dtype):
                    return Destination(tensor, writer.own_feeds[fed])
        return None

    def _offer(self, writer: Writer, destination: Destination | None) -> None:
        # A new list, as a function may remember what it has learnt about the last one.
        offered = [*self.offers.pop(writer.instruction, [None] * writer.output_count)]
        offered[writer.position] = destination
        if any(offered):
            self.offers[writer.instruction] = offered


def _rebind(
    values: dict[str, Any], extents: dict[str, Extent], names: Collection[str], new: Mapping[str, Any]
) -> list[Extent]:
    """Replaces or drops the named values. Returns the memory that they had and have."""
    touched = []
    for name in names:
        values.pop(name, None)
        if name in extents:
            touched.append(extents.pop(name))
        if extent := _extent(new.get(name)):
            values[name], extents[name] = new[name], extent
            touched.append(extent)
    return touched


def _extent(value: Any) -> Extent | None:
    """The addresses between which a value lies. A buffer that has none gets one byte at its own identity."""
    if isinstance(value, np.ndarray):
        low, high = byte_bounds(value)
        return (low, high, CPU) if value.size else (0, 0, CPU)
    if isinstance(value, DeviceTensor):
        buffer = (value.base or value).buffer
        if isinstance(buffer, int):
            start = value.buffer if isinstance(value.buffer, int) else buffer
            return start, start + value.nbytes, value.device
        return id(buffer), id(buffer) + 1, value.device
    if isinstance(value, list) and (parts := [part for part in map(_extent, value) if part and part[0] < part[1]]):
        lows, highs, devices = zip(*parts, strict=True)
        return min(lows), max(highs), devices[0]
    return None


def _overlapping(extent: Extent, others: Mapping[str, Extent]) -> list[str]:
    low, high, device = extent
    return [name for name, (start, end, where) in others.items() if start < high and low < end and where == device]


def _is_dense(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.c_contiguous and value.flags.aligned
    return isinstance(value, DeviceTensor)
