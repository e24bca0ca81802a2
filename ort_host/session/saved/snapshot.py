"""A partitioned model as data, and the way back that needs neither onnx nor the rewrites nor any provider's claims."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

from ort_host._process.forks import delay_forks
from ort_host._process.records import Record
from ort_host.engine.partition.assignments import Assignment, list_assignments
from ort_host.engine.partition.placement import Compiled, Placement
from ort_host.engine.providers.manager import ProviderHooks
from ort_host.engine.runtime import Runtime
from ort_host.errors import Fail
from ort_host.ir.graph import Constants, Model
from ort_host.ir.metadata import ModelMetadata
from ort_host.sdk import FusedNodeAndGraph, Graph, GraphViewer, Node, NodeComputeInfo, SavedPartition
from ort_host.sdk._kernels import find_kernels
from ort_host.session.saved.encoding import decode, encode

_PATH: Any = object()  # Stands for the model's path, which may be another in the next session.


class _Partition(Record):
    graph: SavedPartition
    is_whole: bool
    """Whether the graph has all its constants, so that it can be compiled."""


class _Parts(Record):
    """Each is encoded apart. A warm start decodes `top` alone.

    Arrays are stored in this order, so that those which runs read share no huge page with those which they do not.
    """

    compiled: list[SavedPartition | None]
    top: SavedPartition
    model: SavedPartition
    assignments: SavedPartition
    partitions: list[_Partition]


class Placed(Record):
    """A model that is ready to be planned."""

    graph: Graph
    placement: Placement
    metadata: ModelMetadata
    assignments: Callable[[], Sequence[Assignment]]


class Snapshot:
    """What a session would save. Until it has, this keeps alive the constants that planning lets go."""

    def __init__(self, placement: Placement, parts: Callable[[], _Parts]) -> None:
        self._compiled = [(placement.providers[node], found.info) for node, found in placement.compiled.items()]
        self._parts: Callable[[], _Parts] | None = parts

    @classmethod
    def of(cls, placed: Placed) -> Snapshot:
        graph, placement = placed.graph, placed.placement
        assert placement.partitions is not None
        constants = graph.constants.subset(graph.outer_names())
        return cls(placement, partial(_take_apart, placed, constants, placement.partitions))

    def encode(self) -> SavedPartition | None:
        """None if a provider has released constants, and does not save what it made of them."""
        if self._parts is None:
            return None
        # The graphs come first, so that the provider saves every constant that they lack.
        parts = self._parts()
        compiled = [_save(provider, info) for provider, info in self._compiled]
        if not all(saved or partition.is_whole for saved, partition in zip(compiled, parts.partitions, strict=True)):
            return None
        return encode(replace(parts, compiled=compiled))

    def rebase(self, stored: SavedPartition) -> None:
        """From now on, holds only what is mapped from the store."""
        self._parts = partial(decode, stored)

    def abandon(self) -> None:
        self._parts = None


def restore(stored: SavedPartition, runtime: Runtime, path: str | None) -> tuple[Placed, Snapshot]:
    """Fails if a provider cannot take up its part again."""
    parts: _Parts = decode(stored)
    read = partial(decode, schemas=runtime.schemas)
    graph, providers, fused, metadata = read(parts.top, {"schemas": runtime.schemas, "path": path})
    model = cache(partial(read, parts.model, {"schemas": runtime.schemas, "path": path}))
    placement = Placement(declined=runtime.declined)
    for node, provider in providers.items():
        placement.assign(node, runtime.hooks_of(provider))
    for node, saved, partition in zip(fused, parts.compiled, parts.partitions, strict=True):
        provider = placement.providers[node]
        viewer = cache(partial(_view, partition.graph, model, runtime, provider.type))
        placement.compiled[node] = Compiled(_load(provider, node, saved, partition.is_whole, viewer, runtime), ())
    _find_kernels(graph, placement, runtime)
    placed = Placed(graph, placement, metadata, partial(decode, parts.assignments))
    return placed, Snapshot(placement, partial(decode, stored))


def _take_apart(placed: Placed, constants: Constants, partitions: dict[Node, Graph]) -> _Parts:
    top, placement = placed.graph, placed.placement
    model, graphs = top.model, list(top.walk())
    nodes = [node for graph in graphs for node in graph.nodes]
    parts: list[Graph | Node] = [*graphs, *nodes]
    names = {name for part in parts for name in (*part.inputs, *part.outputs)}
    own = _copy(top, constants, _copy_model(model, names))
    twins = dict(zip(nodes, (node for graph in own.walk() for node in graph.nodes), strict=True))
    providers = {twins[node]: placement.provider_types[node] for node in nodes}
    outside = {"schemas": model.schemas, "path": _PATH}
    return _Parts(
        [],
        encode((own, providers, [twins[node] for node in placement.compiled], placed.metadata), outside),
        encode(_copy_model(model, model.names | model.types.keys()), outside),
        encode(list_assignments(top, placement)),
        [_encode_partition(partitions[node], placement) for node in placement.compiled],
    )


def _copy_model(model: Model, names: Collection[str]) -> Model:
    """With what it says of these values. A fallback in another thread may be adding to the original."""
    return Model(
        dict(model.opsets),
        model.ir_version,
        model.schemas,
        _PATH,
        model.fingerprint,
        types={name: model.types[name] for name in names if name in model.types},
        declared_types={name: model.declared_types[name] for name in names if name in model.declared_types},
        input_defaults=model.input_defaults,
        checked_inputs=model.checked_inputs,
        names=set(names),
    )


def _copy(graph: Graph, constants: Constants, model: Model) -> Graph:
    copy = replace(graph, constants=constants).extract(graph.name, graph.nodes, graph.inputs, graph.outputs)
    for part in copy.walk():
        part.model = model
    copy.is_top = graph.is_top
    return copy


def _encode_partition(graph: Graph, placement: Placement) -> _Partition:
    copy = _copy(graph, graph.constants, graph.model)
    released = copy.constants.released()
    for name in released:
        copy.constants.release(name, partial(_refuse_released, name))
    pairs = zip(_all_nodes(graph), _all_nodes(copy), strict=True)
    declined = {twin: placement.declined[node] for node, twin in pairs if node in placement.declined}
    return _Partition(encode((copy, declined), {"model": graph.model}), not released)


def _all_nodes(top: Graph) -> list[Node]:
    return [node for graph in top.walk() for node in graph.nodes]


def _refuse_released(name: str) -> NoReturn:
    raise Fail(f"the constant '{name}' was released, so `load_compiled` has to release it again before it is read")


def _save(provider: ProviderHooks, info: NodeComputeInfo) -> SavedPartition | None:
    with delay_forks():
        saved = provider.call("save_compiled", info=info)
    if saved is None:
        return None
    if not isinstance(saved, SavedPartition):
        raise provider.fault("save_compiled", f"returned {type(saved).__name__}, not a SavedPartition")
    return SavedPartition(bytes(saved.data), dict(saved.arrays))


def _view(encoded: SavedPartition, model: Callable[[], Model], runtime: Runtime, provider: str) -> GraphViewer:
    graph, declined = decode(encoded, {"model": model()}, runtime.schemas)
    runtime.declined.update(declined)
    providers = runtime.execution_providers
    providers.assignments = {**providers.assignments, **dict.fromkeys(_all_nodes(graph), provider)}
    return GraphViewer(graph)


def _load(
    provider: ProviderHooks,
    node: Node,
    saved: SavedPartition | None,
    is_whole: bool,
    graph: Callable[[], GraphViewer],
    runtime: Runtime,
) -> NodeComputeInfo:
    info = provider.call("load_compiled", saved=saved, graph=graph, context=runtime) if saved else None
    if info is None and is_whole:
        fused = FusedNodeAndGraph(node, graph())
        [info] = provider.call_for_list("compile", NodeComputeInfo, fused_nodes=[fused], context=runtime)
    if not isinstance(info, NodeComputeInfo):
        raise provider.fault("load_compiled", f"returned {type(info).__name__} for a graph that lacks constants")
    return info


def _find_kernels(graph: Graph, placement: Placement, runtime: Runtime) -> None:
    viewer = GraphViewer(graph, assignments=placement.provider_types)
    by_kernel = {node: provider for node, provider in placement.providers.items() if node not in placement.compiled}
    for provider in dict.fromkeys(by_kernel.values()):
        # Nothing is left to claim, but its kernels may depend on what it sees of the others' nodes.
        registries = runtime.registries[provider.type]
        provider.call("get_capability", graph=viewer, kernel_registries=registries, context=runtime)
    for node, provider in by_kernel.items():
        placement.kernels[node] = find_kernels(runtime.registries[provider.type], provider.type, node, viewer)
        if not placement.kernels[node]:
            raise provider.fault("kernel_registry", f"no longer has a kernel for {node}")
