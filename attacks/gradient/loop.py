"""The one loop behind the gradient attacks. Each attack is a choice of its parts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import harness
from harness.pixels import gradient, linf_ball, unit_mean_abs

View = Callable[[Tensor, harness.Rng], Tensor]
"""A version of the images to differentiate through. Each image's draw is its own."""
Slope = Callable[[Tensor], Tensor]
"""The gradient at a point, averaged over the views."""
Estimator = Callable[[Slope, Tensor, Tensor], Tensor]
"""The direction to take, given the slope, the images so far and the momentum."""


def ascend(
    batch: harness.Batch,
    surrogate: harness.Surrogate,
    *,
    epsilon: float,
    steps: int,
    step_size: float | None = None,
    momentum: float = 1.0,
    random_start: bool = False,
    views: Sequence[View] = (lambda images, rng: images,),
    estimator: Estimator = lambda slope, x, velocity: slope(x),
    smooth: Callable[[Tensor], Tensor] = lambda direction: direction,
    normalise: Callable[[Tensor], Tensor] = unit_mean_abs,
    loss: Callable[[Tensor, harness.Batch], Tensor] | None = None,
) -> Tensor:
    """Signed steps up the loss, each projected into the L∞ ball and into [0, 1]. As it stands, MI-FGSM."""
    objective, step_size = loss or surrogate.loss, step_size or epsilon / steps

    def through(view: View, point: Tensor) -> Tensor:
        return gradient(lambda x: objective(view(x, batch.rng), batch), point)

    def slope(point: Tensor) -> Tensor:
        # One view at a time, so that memory does not grow with their number.
        return sum((through(view, point) for view in views[1:]), through(views[0], point)) / len(views)

    low, high = linf_ball(batch.images, epsilon)
    x = batch.images
    if random_start:
        x = (x + batch.rng.uniform_like(x, -epsilon, epsilon)).clamp(low, high)
    velocity = torch.zeros_like(x)
    for _ in range(steps):
        velocity = momentum * velocity + normalise(smooth(estimator(slope, x, velocity)))
        x = (x + step_size * velocity.sign()).clamp(low, high)
    # The sign of NaN is zero, so a broken gradient would otherwise pass for a robust model.
    return x.where(velocity.isfinite(), torch.nan)
