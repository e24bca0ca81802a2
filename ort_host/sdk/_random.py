"""The random numbers of operators that have no seed of their own."""

from __future__ import annotations

import os

import numpy as np

_generator: np.random.Generator | None = None
_is_seeded = False


def random_generator() -> np.random.Generator:
    """The process's generator. Ask for it in every run, because `set_seed` replaces it.

    Draw from it under `delay_forks`.
    """
    global _generator
    if _generator is None:
        _generator = np.random.default_rng()
    return _generator


def set_seed(seed: int) -> None:
    """Makes the draws of operators without a `seed` attribute repeatable from here on."""
    global _generator, _is_seeded
    _generator, _is_seeded = np.random.default_rng(seed % 2**64), True


def _diverge() -> None:
    """Forked workers must not all draw the same numbers, unless a seed asks for it."""
    global _generator
    if not _is_seeded:
        _generator = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_diverge)
