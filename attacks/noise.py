"""The control for bounded attacks."""

from torch import Tensor

import harness


@harness.attack("noise")
def noise(batch: harness.Batch, *, epsilon: float = 16 / 255) -> Tensor:
    """Move every pixel by the whole budget, up or down at random. No model is consulted."""
    return (batch.images + epsilon * batch.rng.normal_like(batch.images).sign()).clamp(0, 1)
