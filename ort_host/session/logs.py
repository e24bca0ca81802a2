"""onnxruntime's severities, on top of `logging`."""

import logging

from ort_host.errors import InvalidArgument

LOGGER = logging.getLogger("ort_host")

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the `ort_host` logger: 0 verbose, 1 info, 2 warning, 3 error or 4 fatal."""
    LOGGER.setLevel(_level(severity))


def session_logger(severity: int) -> logging.Logger:
    """A session's logger. With a severity of -1 it follows the default."""
    if severity == -1:
        return LOGGER
    # Not from getLogger, which would keep it for ever and share its level between sessions.
    logger = logging.Logger(LOGGER.name, _level(severity))
    logger.parent = LOGGER
    return logger


def _level(severity: int) -> int:
    if severity not in range(len(_LEVELS)):
        raise InvalidArgument(f"a log severity is 0 (verbose) to 4 (fatal), not {severity!r}")
    return _LEVELS[severity]
