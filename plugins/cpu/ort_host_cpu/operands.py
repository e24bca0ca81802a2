"""Inputs that hold sizes, axes or indices rather than data."""

from typing import Any

from ort_host.sdk import Array, InvalidArgument


def integers(x: Array) -> list[int]:
    values: list[int] = x.ravel().tolist()
    return values


def scalar(x: Array, name: str) -> Any:
    """The Python value of an input that must have one element."""
    if x.size != 1:
        raise InvalidArgument(f"{name} must be one value, but its shape is {list(x.shape)}")
    return x.item()


def check_indices(indices: Array, size: int, axis: int) -> None:
    """Indices count from the front of an axis, or if negative from its end."""
    if indices.size:
        for index in (int(indices.min()), int(indices.max())):
            if not -size <= index < size:
                raise InvalidArgument(f"index {index} is outside the bounds [{-size}, {size - 1}] of axis {axis}")


def zero_of(x: Array) -> Any:
    """What stands for nothing among the elements of an array."""
    return "" if x.dtype.kind == "O" else x.dtype.type(0)
