"""What the symbols of a partition's executables stand for."""

from collections.abc import Iterable
from dataclasses import field
from typing import Protocol

from ort_host.sdk import Array, Record


class UserFunction(Protocol):
    address: int

    def error(self, status: int) -> Exception: ...


class Store(Record, eq=False):
    """All variants of a partition share one. The compiler adds to it, and it may come from an earlier process."""

    weights: dict[str, Array] = field(default_factory=dict)
    recipes: dict[str, bytes] = field(default_factory=dict)
    """For each constant that was let go, how to make it from the weights. Only the compiler reads these."""
    functions: dict[str, UserFunction] = field(default_factory=dict)
    spares: set[str] = field(default_factory=set)
    """The weights that only unusual inputs need."""

    def for_saving(self) -> dict[str, Array]:
        """The spares come last. A file is mapped in large pieces, and so they take no memory until they are read."""
        return dict(sorted(self.weights.items(), key=lambda item: item[0] in self.spares))

    def forget(self, symbols: Iterable[str]) -> None:
        """Drops those that a lowering made from no constant of the graph, such as a table for one size of image."""
        for symbol in symbols:
            if symbol.startswith("#"):
                del self.weights[symbol]
