"""Claims on nodes, and what compiling a claim takes and gives."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ort_host._process.records import Record
from ort_host.analysis.viewer import GraphViewer
from ort_host.ir.graph import Node
from ort_host.ir.types import Array
from ort_host.sdk._kernels import KernelRegistry, describe_signature, find_kernels
from ort_host.sdk._provider import ExecutionProvider


class MetaDef(Record):
    """Names the node that stands in for a compiled claim. The host makes up a name that is left empty."""

    name: str = ""
    domain: str = "ort_host"


class ComputeCapability(Record):
    """A claim. With a `metadef` its nodes are fused and compiled; without, its one node runs a registry kernel."""

    nodes: Sequence[Node]
    metadef: MetaDef | None = None


class FusedNodeAndGraph(Record):
    """A claim to compile. `graph` holds its nodes and its constants, and has the inputs and outputs of `fused_node`."""

    fused_node: Node
    graph: GraphViewer


class NodeComputeInfo(Record):
    """How to run a fused node.

    `compute` takes the inputs by position and returns a tuple or list of the outputs. It may be called from several
    threads at once. With `create_state`, which is called once for the session, it takes the state first.
    `release_state` gets that state when the session is closed or dropped.

    With `takes_destinations`, a run with bound outputs may add the keyword `destinations`: a `Destination` or None for
    each output. An output that is returned as its destination's very `tensor` is not copied.

    The positions in `cpu_inputs` and `cpu_outputs` are in host memory whatever the provider's device.

    Where the node is the whole model, a plain run may first give `repeat` the caller's objects, unchecked. If they are
    arrays of dtypes and ranks that `compute` has had, with the sizes that the graph's input types fix, it may return a
    list of new, contiguous outputs. Otherwise, and for any error, it returns None, and `compute` gets the call.
    """

    compute: Callable[..., Sequence[Any]]
    create_state: Callable[[], Any] | None = None
    release_state: Callable[[Any], None] | None = None
    takes_destinations: bool = False
    cpu_inputs: Collection[int] = ()
    cpu_outputs: Collection[int] = ()
    repeat: Callable[..., list[Any] | None] | None = None


class SavedPartition(Record):
    """What a provider keeps of a compiled partition for later processes.

    `arrays` are contiguous and numeric, and never change. The host stores each once, and gives them back mapped
    read-only and aligned to 64 bytes at least, so that processes share them.
    """

    data: bytes
    arrays: Mapping[str, Array]


def make_compute_capability(nodes: Iterable[Node], name: str = "") -> ComputeCapability:
    """A claim to compile exactly these nodes as one."""
    return ComputeCapability(tuple(nodes), MetaDef(name))


def kernel_capabilities(
    provider: ExecutionProvider, graph: GraphViewer, kernel_registries: Sequence[KernelRegistry]
) -> list[ComputeCapability]:
    """One claim for each unassigned node that the provider has a kernel for. It declines the others."""
    claims = []
    for node in graph.nodes:
        if graph.assigned_provider(node):
            continue
        if find_kernels(kernel_registries, provider.type, node, graph):
            claims.append(ComputeCapability((node,)))
        else:
            graph.decline(node, f"no kernel for {describe_signature(node, graph)}")
    return claims
