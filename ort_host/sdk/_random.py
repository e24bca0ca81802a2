"""The random numbers of operators that have no seed of their own."""

from __future__ import annotations

import numpy as np

_generator: np.random.Generator | None = None


def random_generator() -> np.random.Generator:
    """The process's generator. Ask for it in every run, because `set_seed` replaces it."""
    global _generator
    if _generator is None:
        _generator = np.random.default_rng()
    return _generator


def set_seed(seed: int) -> None:
    """Makes the draws of operators without a `seed` attribute repeatable from here on."""
    global _generator
    _generator = np.random.default_rng(seed % 2**64)
