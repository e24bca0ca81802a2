"""Finds providers, splits a graph among them, and runs the parts."""

from typing import TYPE_CHECKING

from ort_host._process.imports import lazy_exports

if TYPE_CHECKING:
    from ort_host.engine.evaluation import evaluate as evaluate
    from ort_host.engine.execute.profiler import Trace as Trace
    from ort_host.engine.preparation import place as place
    from ort_host.engine.preparation import rewrite as rewrite
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "ort_host.engine.evaluation": ["evaluate"],
            "ort_host.engine.execute.profiler": ["Trace"],
            "ort_host.engine.preparation": ["place", "rewrite"],
        },
    )
