"""The one loop behind every gradient attack."""

import torch
from torch import Tensor

import harness
from harness.pixels import gradient, unit_mean_abs


def ascend(
    batch: harness.Batch,
    surrogate: harness.Surrogate,
    *,
    epsilon: float,
    steps: int,
    step_size: float,
    momentum: float = 0.0,
    random_start: bool = False,
) -> Tensor:
    """Signed steps up the surrogate's loss, each projected into the L∞ ball and into [0, 1]."""
    low, high = (batch.images - epsilon).clamp(min=0), (batch.images + epsilon).clamp(max=1)
    x = batch.images
    if random_start:
        x = (x + batch.rng.uniform_like(x, -epsilon, epsilon)).clamp(low, high)
    velocity = torch.zeros_like(x)
    for _ in range(steps):
        velocity = momentum * velocity + unit_mean_abs(gradient(lambda x: surrogate.loss(x, batch), x))
        x = (x + step_size * velocity.sign()).clamp(low, high)
    # The sign of NaN is zero, so a broken gradient would otherwise pass for a robust model.
    return x.where(velocity.isfinite(), torch.nan)
