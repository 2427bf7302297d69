"""`coarse`: a transfer attack that spends its distortion where it shows least."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

import harness
from harness.pixels import gradient, unit_rms

from ..gradient.views import warp
from .allowance import Allowance
from .decay import Decay
from .softening import SoftGates, at_lower_resolution

Share = Annotated[float, Field(gt=0, le=1)]
View = Callable[[Tensor], Tensor]


@harness.attack("coarse", strength="scale")
def coarse(
    batch: harness.Batch,
    surrogate: harness.Surrogate,
    *,
    ssim: Annotated[float, Field(gt=0, lt=1)] = 0.915,
    psnr: PositiveFloat = 26.0,
    scale: PositiveFloat = 0.65,
    steps: PositiveInt = 24,
    energy: PositiveFloat = 0.2,
    softness: NonNegativeFloat = 0.15,
    decay: Share = 0.4,
    resolution: Share = 0.64,
) -> Tensor:
    """Follow softened gradients of random views, along the direction that costs least SSIM and colour.

    The change is `scale` times the largest that `ssim` and `psnr` allow. A lower price of `energy` makes
    it larger and smoother. `softness` is the width of each ReLU's gate in the backward pass. `decay` is the
    share of a change that passes the surrogate's middle block. A classifier that takes any size runs at
    `resolution` times its own.
    """

    def allowance(scale: float) -> Allowance:
        return Allowance(batch.images, scale**2 * (1 - ssim), scale * 10 ** (-psnr / 20), energy)

    with at_lower_resolution(surrogate, resolution, batch.images):
        direction = climb(batch, surrogate, allowance(max(scale, 1)), steps, softness, decay)
    final = allowance(scale)
    return final.apply(final.fill(direction, halvings=13))


def climb(
    batch: harness.Batch,
    surrogate: harness.Surrogate,
    allowance: Allowance,
    steps: int,
    softness: float,
    decay: float,
) -> Tensor:
    """Each step replaces the change by the allowed one that gains most from the recent gradients."""

    def margin(view: View, change: Tensor) -> Tensor:
        seen = view(allowance.apply(change))
        with SoftGates(softness):
            return surrogate.margin(seen, batch)

    change = direction = velocity = allowance.nothing
    momentum = steps / (steps + 3)  # it remembers about the last third of the steps
    with Decay(surrogate, decay, batch.images) as decayed:
        for _ in range(steps):
            view = jitter(batch.rng)
            decayed.around(view(batch.images))
            velocity = momentum * velocity + unit_rms(gradient(partial(margin, view), change))
            direction = allowance.steepest(velocity)
            change = allowance.fill(direction, halvings=4)
    return direction


def jitter(rng: harness.Rng) -> View:
    """One random zoom, turn, shift and mirroring for each image, on grey."""
    side, angle = rng.uniform(low=0.7, high=1.15), rng.uniform(low=-0.15, high=0.15)
    mirror = 2 * rng.integers(high=2) - 1
    x, y = rng.uniform(2, low=-1).T * ((1 - side).abs() + 0.03)
    cos, sin = side * angle.cos(), side * angle.sin()
    affine = torch.stack([mirror * cos, -sin, x, mirror * sin, cos, y], dim=1).view(-1, 2, 3)
    return lambda images: warp(images - 0.45, affine) + 0.45
