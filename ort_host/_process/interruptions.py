"""Tells the exceptions with which a caller stops us from those that say something about a model or a plugin."""

import inspect
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType

_SIGNALS = signal.valid_signals()


def is_interruption(error: BaseException) -> bool:
    """Whether an exception, or one that it was raised `from`, is the caller's way to stop the work.

    That is whatever a signal handler raised, a `TimeoutError`, and all that is no `Exception`, such as Ctrl-C's.
    It says nothing about the graph, so it must be raised on, and never become a decline or a fallback.
    """
    return _interruption_behind(error) is not None


def raise_if_interrupted(error: BaseException) -> None:
    """Raises the interruption that `error` is or wraps, as its own type."""
    if (interruption := _interruption_behind(error)) is not None:
        raise interruption from interruption.__cause__


@contextmanager
def unwrapping_interruptions() -> Iterator[None]:
    """Lets an interruption out as it was raised, whoever has been blamed for it on the way."""
    try:
        yield
    except Exception as error:
        raise_if_interrupted(error)
        raise


class ignoring(suppress):
    """`suppress`, except for interruptions: a signal handler may raise any type, and `TimeoutError` is an `OSError`."""

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        is_ignored = super().__exit__(kind, error, None)
        if error is not None and is_ignored:
            raise_if_interrupted(error)
        return is_ignored


def _interruption_behind(error: BaseException) -> BaseException | None:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return next(filter(_comes_from_caller, causes), None)


def _comes_from_caller(error: BaseException) -> bool:
    return isinstance(error, TimeoutError) or not isinstance(error, Exception) or comes_from_signal_handler(error)


def comes_from_signal_handler(error: BaseException) -> bool:
    # The first frame caught the error. A look at its variables would tie the two in a cycle, and keep its tensors.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in _SIGNALS} if frames else set()
    return any(frame.f_code in handlers or _is_called_as_handler(frame) for frame in frames)


def _is_called_as_handler(frame: FrameType) -> bool:
    """A handler's last argument is the frame that it interrupted. That tells one that is wrapped, or since removed."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(extra := values.get(rest), tuple):
        arguments += extra
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)
