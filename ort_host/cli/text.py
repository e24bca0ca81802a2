"""Words and numbers for a terminal. A model's names are a stranger's text, so none may reach it as it is."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click


def plain(value: object, *, keep_lines: bool = False) -> str:
    """The text with each character that a terminal would obey, rather than show, spelled as Python spells it."""
    kept = "\n" if keep_lines else ""
    return "".join(letter if letter.isprintable() or letter in kept else ascii(letter)[1:-1] for letter in str(value))


def warn(message: object, *_: object) -> None:
    click.echo(f"Warning: {plain(message, keep_lines=True)}", err=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextmanager
def plain_diagnostics() -> Iterator[None]:
    """Prints warnings and ort-host's log as plain lines on standard error."""
    logger, handler = logging.getLogger("ort_host"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # type: ignore[assignment]
            yield
    finally:
        logger.removeHandler(handler)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{_figure(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{_figure(seconds * 1e6)} µs"


def byte_size(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{_figure(count / size)} {unit}"
    return f"{count} B"


def _figure(number: float) -> str:
    return f"{number:.{0 if number >= 100 else 1 if number >= 10 else 2}f}"
