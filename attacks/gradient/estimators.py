"""Ways to choose a direction from gradients at other points than the image itself."""

import torch
from torch import Tensor

import harness
from harness.pixels import unit_mean_abs

from .loop import Estimator, Slope


def look_ahead(distance: float) -> Estimator:
    """Nesterov's: the gradient where the momentum is about to lead."""
    return lambda slope, x, velocity: slope(x + distance * velocity)


def variance_tuning(rng: harness.Rng, radius: float, neighbours: int) -> Estimator:
    """The gradient, corrected by how the previous one differed from its neighbours'."""
    previous: list[Tensor] = []

    def estimate(slope: Slope, x: Tensor, velocity: Tensor) -> Tensor:
        here = direction = slope(x)
        # Measured a step late, so that the last step's neighbours are never computed.
        if previous:
            point, there = previous
            around = sum(slope(point + rng.uniform_like(x, -radius, radius)) for _ in range(neighbours))
            direction = here + around / neighbours - there
        previous[:] = x, here
        return direction

    return estimate


def flat_sampling(rng: harness.Rng, epsilon: float, samples: int) -> Estimator:
    """MEF's: the mean gradient of neighbours, each pushed by its own history towards steeper ground."""
    histories: list[Tensor] = []

    def estimate(slope: Slope, x: Tensor, velocity: Tensor) -> Tensor:
        histories[:] = histories or [torch.zeros_like(x)] * samples
        total = torch.zeros_like(x)
        for index, history in enumerate(histories):
            direction = slope(x + rng.uniform_like(x, -2 * epsilon, 2 * epsilon) + 0.15 * epsilon * history)
            histories[index] = unit_mean_abs(direction) - 0.9 * history
            total += direction
        return total / samples

    return estimate
