"""A partition that OpenVINO compiles at its first call, when the true shapes are known."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np

from ort_host.sdk import CPU_PROVIDER, Array, GraphViewer, SessionContext, ValueType

PROVIDER = "OpenVINOExecutionProvider"

Shape: TypeAlias = tuple[int | None, ...]
Function: TypeAlias = Callable[..., Sequence[Array]]


@cache
def core() -> Any:
    import openvino  # Not at the top: the host imports every provider to list it.

    return openvino.Core()


class Partition:
    """Keeps one function for each combination of ranks. A size is fixed in it until a call brings another."""

    def __init__(self, graph: GraphViewer, context: SessionContext, device_type: str) -> None:
        self._graph = graph
        self._context = context
        self._device_type = device_type
        self._lock = threading.Lock()
        self._functions: dict[tuple[int, ...], tuple[list[Shape], Function]] = {}

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        if not all(array.size for array in inputs):
            return self._on_cpu(*inputs)
        ranks, shapes = tuple(array.ndim for array in inputs), [array.shape for array in inputs]
        with self._lock:
            known, function = self._functions.get(ranks, (shapes, None))
            wanted = [*map(_common, known, shapes)]
            if function is None or wanted != known:
                function = self._compile(wanted, inputs)
                self._functions[ranks] = wanted, function
        return function(*inputs)

    @cached_property
    def _on_cpu(self) -> Function:
        return self._context.build(self._graph, [CPU_PROVIDER])

    def _compile(self, shapes: Sequence[Shape], inputs: Sequence[Array]) -> Function:
        model = self._graph.to_model([ValueType(np.dtype(np.float32), shape) for shape in shapes])
        settings: dict[str, object] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        if self._device_type == "CPU":
            settings["INFERENCE_NUM_THREADS"] = self._context.threads
        try:
            read = core().read_model(model.SerializeToString())
            return Compiled(core().compile_model(read, self._device_type, settings))
        except RuntimeError as error:
            self._on_cpu(*inputs)  # If the inputs are at fault, this raises the error that says so.
            return self._context.fall_back(self._graph, PROVIDER, str(error).strip().splitlines()[-1])


class Compiled:
    """An inference request serves one call at a time, so each concurrent call takes its own."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._idle: list[Any] = []

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._model.create_infer_request()
        # Both ways are copied: the inputs must stay untouched, and the next call reuses the request's outputs.
        results = request.infer(inputs, share_inputs=False, share_outputs=False)
        self._idle.append(request)
        return [results[position] for position in range(len(self._model.outputs))]


def _common(known: Shape, shape: Shape) -> Shape:
    return tuple(size if size == other else None for size, other in zip(known, shape, strict=True))
