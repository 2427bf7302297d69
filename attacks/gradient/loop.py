"""The one loop behind the gradient attacks. Each attack is a choice of its parts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

import harness
from harness.core import progress
from harness.pixels import gradient, unit_mean_abs

from .balls import Ball, Norm

View = Callable[[Tensor, harness.Rng], Tensor]
"""A version of the images to differentiate through. Each image's draw is its own."""
Slope = Callable[[Tensor], Tensor]
"""The gradient at a point, averaged over the views."""
Estimator = Callable[[Slope, Tensor, Tensor], Tensor]
"""The direction to take, given the slope, the images so far and the momentum."""
Objective = Callable[[Tensor, harness.Batch], Tensor]


def ascend(
    batch: harness.Batch,
    surrogate: harness.Surrogate,
    *,
    epsilon: float,
    steps: int,
    norm: Norm = "linf",
    step_size: float | None = None,
    momentum: float = 1.0,
    random_start: bool = False,
    views: Sequence[View] = (lambda images, rng: images,),
    estimator: Estimator = lambda slope, x, velocity: slope(x),
    smooth: Callable[[Tensor], Tensor] = lambda direction: direction,
    normalise: Callable[[Tensor], Tensor] = unit_mean_abs,
    loss: Objective | None = None,
) -> Tensor:
    """Steepest steps up the loss, each projected into the ball and into [0, 1]. As it stands, MI-FGSM."""
    objective, step_size = loss or surrogate.loss, step_size or epsilon / steps

    def slope(point: Tensor) -> Tensor:
        if len(views) == 1:
            return gradient(lambda x: objective(views[0](x, batch.rng), batch), point)
        fold, total = max(batch.capacity // len(batch), 1), torch.zeros_like(point)
        for start in range(0, len(views), fold):
            # Added one by one, so that the sum is the same however many were folded.
            for part in _through(views[start : start + fold], objective, point, batch):
                total += part
        return total / len(views)

    ball = Ball(batch.images, norm, epsilon)
    x = ball.inside(batch.rng) if random_start else batch.images
    velocity = torch.zeros_like(x)
    for _ in progress.steps(range(steps), "Attacking"):
        velocity = momentum * velocity + normalise(smooth(estimator(slope, x, velocity)))
        x = ball.project(x + step_size * ball.steepest(velocity))
    # The sign of NaN is zero, so a broken gradient would otherwise pass for a robust model.
    return x.where(velocity.isfinite(), torch.nan)


def _through(views: Sequence[View], objective: Objective, point: Tensor, batch: harness.Batch) -> Tensor:
    """Views × N gradients, from one pass of the model."""
    folded = batch[list(range(len(batch))) * len(views)]
    # With a stream for each row, what a view draws does not depend on which others share its pass.
    folded = replace(folded, rng=folded.rng.spawn())

    def seen(points: Tensor) -> Tensor:
        parts, start = [], 0
        for view, copies in groupby(views):
            end = start + len(list(copies)) * len(batch)
            parts.append(view(points[start:end], folded.rng[range(start, end)]))
            start = end
        return objective(torch.cat(parts), folded)

    return gradient(seen, point.repeat(len(views), 1, 1, 1)).reshape(len(views), *point.shape)
