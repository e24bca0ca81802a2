"""Keeps Python's cycle collector from walking a growing graph again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 200_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For work that makes many objects and keeps them. The collector stays on, so garbage stays bounded."""
    usual = gc.get_threshold()[0]
    is_ours = 0 < usual < _RARELY
    try:
        if is_ours:
            gc.set_threshold(_RARELY)
        yield
    finally:
        if is_ours and gc.get_threshold()[0] == _RARELY:
            gc.set_threshold(usual)


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For imports. What is alive afterwards joins the oldest generation, without the two walks that lead there."""
    with collecting_rarely():
        yield
        if not gc.get_freeze_count():  # What the program has frozen must stay so.
            gc.freeze()
            gc.unfreeze()
