"""The optimizers of ai.onnx.preview.training. Each takes a rate, a step count, and groups of tensors to update."""

from collections.abc import Callable

import numpy as np

from ort_host.sdk import Array, InvalidArgument
from ort_host_cpu.registry import kernels

_TRAINING = "ai.onnx.preview.training"


@kernels.op("Adagrad", since=1, domain=_TRAINING)
def adagrad(
    rate: Array, step: Array, *tensors: Array, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Array, ...]:
    decayed = rate.item() / (1 + step.item() * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - decayed * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_each(update, tensors, 3)


@kernels.op("Momentum", since=1, domain=_TRAINING)
def momentum(
    rate: Array, step: Array, *tensors: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    if mode not in ("standard", "nesterov"):
        raise InvalidArgument(f"mode is {mode!r}, but must be standard or nesterov")

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + (beta if step.item() > 0 else 1) * gradient
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - rate.item() * direction, velocity

    return _update_each(update, tensors, 3)


@kernels.op("Adam", since=1, domain=_TRAINING)
def adam(
    rate: Array,
    step: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, ...]:
    count = step.item()
    corrected = rate.item() * ((1 - beta**count) ** 0.5 / (1 - alpha**count) if count > 0 else 1)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        moved = x - corrected * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, squares

    return _update_each(update, tensors, 4)


def _update_each(update: Callable[..., tuple[Array, ...]], tensors: tuple[Array, ...], kinds: int) -> tuple[Array, ...]:
    """Inputs and outputs list all tensors of one kind, such as the gradients, before those of the next."""
    count, extra = divmod(len(tensors), kinds)
    if extra:
        raise InvalidArgument(f"it needs {kinds} inputs for each tensor that it optimizes, but has {len(tensors)}")
    results = [update(*tensors[index::count]) for index in range(count)]
    return tuple(result for kind in zip(*results, strict=True) for result in kind)
